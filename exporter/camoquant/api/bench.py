"""The `bench` command: latency of a quantized model and of its baselines."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import nn

from camoquant._utils.errors import ArtifactError, ForwardError, SettingError, SeveralInputsError
from camoquant._utils.options import (
    CALIBRATED_DIRECTORY_NAME,
    Device,
    KernelChoice,
    ModelOptions,
    format_option_flag,
    require_choice,
)
from camoquant._utils.progress import log
from camoquant._utils.storage.temporary import create_scratch_directory
from camoquant.api.against import load_against_model
from camoquant.backends.factory import is_artifact
from camoquant.backends.onnxruntime.runner import choose_device
from camoquant.backends.tensorrt.runner import require_runnable_engine
from camoquant.backends.torch.kernel_graph import load_gpu_kernels
from camoquant.benchmark.report import BenchmarkReport
from camoquant.benchmark.session import BenchmarkSession, EngineFile, prepare_temporary_baseline_files
from camoquant.benchmark.timing_calibration import calibrate_for_timing
from camoquant.frontend.capture.capture import capture_graph
from camoquant.frontend.float_model import FloatModel
from camoquant.frontend.models import load_model
from camoquant.quantization.methods.tdq.config import TdqConfig
from camoquant.serialization.calibrated_directory import load_calibrated_directory
from camoquant.serialization.engine_file import is_engine, load_engine
from camoquant.serialization.onnx_file import OnnxFile, load_onnx

MAX_BENCHMARK_BATCH_SIZE = 256
OTHER_INPUTS_HINT = (
    "`bench MODEL` has no data, and passes one RGB image. For a model with other inputs, run `quantize` and then "
    "`bench DIRECTORY --model MODEL` on its calibrated directory."
)


def bench(
    source: str | Path | nn.Module,
    *,
    batch: int | Sequence[int] = 1,
    device: Device | None = None,
    folder: str | Path | None = None,
    model: str | Path | nn.Module | None = None,
    compile: bool = True,
    peers: bool = True,
    kernels: KernelChoice | None = None,
    **options: Unpack[ModelOptions],
) -> BenchmarkReport:
    """Measure the latency of `source` against FP32, FP16, the simulation and, on the CPU, other tools' INT8.

    Args:
        source: A float model, a calibrated directory, an `.onnx` file or an `.engine` file. A float model must take
            one RGB image, and is first quantized to W4A4 on a synthetic one.
        batch: One or more batch sizes, each from 1 to 256.
        device: `cpu` or `cuda`. Defaults to `cuda` if there is a GPU and, for an ONNX file, onnxruntime-gpu.
        folder: The calibrated directory that the file `source` was exported from. Defaults to the directory that
            `deploy` writes for that file.
        model: The float model of a calibrated or exported `source`. Defaults to a graph with the same shapes and random
            weights.
        compile: Whether to time `torch.compile` on the GPU. Compilation takes minutes.
        peers: Whether to time ONNX Runtime's and OpenVINO's float and INT8 baselines on the CPU.
        kernels: What executes an ONNX file's custom nodes: the `native` kernels or their function `bodies`. The
            default, `auto`, uses the kernels if they are available.
        **options: The options that load the float model, such as `weights` and `size`; see `ModelOptions`.

    Returns:
        The timings, speedups and per-layer profile for each batch size.

    Raises:
        SettingError: An option is invalid or does not apply to `source`.
        ArtifactError: An artifact is corrupt, or `source` was not exported from `folder`.
        ModelError: The float model cannot be loaded, or a benchmark run fails.
        UnavailableError: The GPU or the runtime that `source` or `device` requires is missing.
    """
    batch_sizes = [batch] if isinstance(batch, int) else list(batch)
    if not batch_sizes or not all(1 <= batch_size <= MAX_BENCHMARK_BATCH_SIZE for batch_size in batch_sizes):
        raise SettingError(f"batch: expected sizes from 1 to {MAX_BENCHMARK_BATCH_SIZE}, but got {batch_sizes}.")
    artifact_path = Path(str(source)) if is_artifact(source) else None
    artifact_file_path = artifact_path if artifact_path and not artifact_path.is_dir() else None
    if (folder and not artifact_file_path) or (model is not None and not artifact_path):
        raise SettingError(
            "--folder requires an .onnx or .engine source. --model requires such a file or a calibrated directory."
        )
    loaded_file = load_benchmark_file(artifact_file_path) if artifact_file_path else None
    device = _choose_benchmark_device(device, loaded_file, max(batch_sizes))
    require_choice("kernels", kernels or "auto", KernelChoice)
    if kernels and device == "cuda" and not (artifact_file_path and artifact_file_path.suffix == ".onnx"):
        raise SettingError(f"--kernels {kernels} applies only to ONNX Runtime. Pass an ONNX file, or --device cpu.")
    captured_graph, baseline_files = None, None
    with ExitStack() as exit_stack:
        float_model: FloatModel | None
        if artifact_path is None:
            float_model = _load_image_model(source, options)
            log.info("Capturing the float model")
            captured_graph = capture_graph(float_model)
            if peers and device == "cpu":  # The baselines' quantizers run concurrently with the calibration.
                baseline_files = exit_stack.enter_context(
                    prepare_temporary_baseline_files(captured_graph, float_model.signature)
                )
            log.info("Quantizing on one synthetic image; the result is valid only for timing")
            with create_scratch_directory() as scratch_directory:
                calibrate_for_timing(float_model, captured_graph, TdqConfig(rounding="nearest"), scratch_directory)
                calibrated_model = load_calibrated_directory(scratch_directory)
        else:
            calibrated_model = load_calibrated_directory(
                _find_calibrated_directory(artifact_file_path, folder) if artifact_file_path else artifact_path
            )
            specified_options: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
            if model is None and specified_options:
                flag = format_option_flag(next(iter(specified_options)))
                raise SettingError(f"{flag} applies only to the float model, so it requires --model.")
            if loaded_file and loaded_file.info.processing != calibrated_model.processing:
                raise ArtifactError(
                    f"{artifact_file_path} was not made from the calibrated directory: their preprocessing differs."
                )
            float_model = (
                None
                if model is None
                else load_against_model(model, calibrated_model.processing, needs_weights=False, **options)
            )
        session = BenchmarkSession(
            calibrated_model,
            [loaded_file] if loaded_file else [],
            float_model,
            device,
            compile,
            use_cpu_baselines=peers,
            kernels=kernels,
            captured_graph=captured_graph,
            baseline_files=baseline_files,
        )
        return session.run_benchmark(list(dict.fromkeys(batch_sizes)))


def load_benchmark_file(path: Path) -> OnnxFile | EngineFile:
    """Load the ONNX file or engine `path`. Raise `UnavailableError` for an engine that cannot run on this machine."""
    if not is_engine(path):
        return load_onnx(path)
    engine_file = EngineFile(*load_engine(path))
    require_runnable_engine(path, engine_file.info)
    return engine_file


def _choose_benchmark_device(
    requested_device: Device | None, artifact: OnnxFile | EngineFile | None, max_batch_size: int
) -> Device:
    """Return the benchmark device, after checking that `artifact` can run on that device at `max_batch_size`."""
    device = requested_device or ("cuda" if isinstance(artifact, EngineFile) or torch.cuda.is_available() else "cpu")
    require_choice("device", device, Device)
    if isinstance(artifact, OnnxFile) and device == "cuda":
        device = choose_device(requested_device)
    if isinstance(artifact, EngineFile) and (device != "cuda" or max_batch_size > artifact.info.max_batch):
        raise SettingError(
            f"The engine requires device=cuda and batch <= {artifact.info.max_batch}, "
            f"but got device={device} and batch={max_batch_size}."
        )
    if device == "cuda":
        load_gpu_kernels()
    return device


def _find_calibrated_directory(artifact_path: Path, requested_directory: str | Path | None) -> Path:
    """Return `requested_directory`, or else the calibrated directory that `deploy` writes for `artifact_path`."""
    directory = Path(
        requested_directory or artifact_path.resolve().parents[1] / CALIBRATED_DIRECTORY_NAME / artifact_path.stem
    )
    if not requested_directory and not directory.is_dir():
        raise SettingError(
            f"The simulation requires the calibrated directory of {artifact_path}. "
            "Specify that directory with --folder."
        )
    return directory


def _load_image_model(source: str | Path | nn.Module, options: ModelOptions) -> FloatModel:
    try:
        return load_model(source, **options)
    except SeveralInputsError as error:
        raise SettingError(f"The model's forward takes several inputs. {OTHER_INPUTS_HINT}") from error
    except ForwardError as error:
        raise ForwardError(f"{error}\n{OTHER_INPUTS_HINT}") from error
