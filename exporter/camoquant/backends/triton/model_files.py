"""Collection of the files in a model's version directory, for each Triton backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from camoquant._utils import gpu
from camoquant._utils.errors import UnavailableError
from camoquant._utils.files import read_artifact
from camoquant._utils.options import Device, TritonBackend
from camoquant._utils.progress import log
from camoquant.backends.native.plugin_library import ARCHITECTURES, build_gpu_library
from camoquant.backends.onnxruntime import onnx_session
from camoquant.backends.onnxruntime.runner import choose_kernels
from camoquant.backends.tensorrt.builder import build_engine
from camoquant.backends.tensorrt.builder_process import BatchProfile
from camoquant.backends.tensorrt.engine_check import ExpectedOutput
from camoquant.backends.tensorrt.engine_process import run_engine_in_subprocess
from camoquant.backends.tensorrt.target import TENSORRT_BUILDER, choose_builder, choose_target
from camoquant.serialization.engine_file import EngineInfo
from camoquant.serialization.onnx_file import OnnxFile, list_stored_files

FILE_PATTERNS = ("model.plan", "model.onnx", "*.onnx.data", "model.py", "onnx_session.py", "libcamoquant_*.so")
"""Glob patterns that match every possible key of `ModelFiles.contents`."""


@dataclass(frozen=True)
class ModelFiles:
    """The contents of a model's version directory, and the backend and device that serve them."""

    backend: TritonBackend | Literal["tensorrt"]
    device: Device
    contents: dict[str, bytes]
    """The content of each file, by file name."""
    library_name: str | None
    """The file name of the kernel library in `contents`, if there is one."""
    description: str


def collect_onnx_files(onnx_path: Path, backend: TritonBackend, device: Device, sm: Sequence[int]) -> ModelFiles:
    """Collect an ONNX model, its kernel library and, for the Python backend, the serving code.

    Args:
        onnx_path: The ONNX file.
        backend: The Triton backend that serves the model.
        device: The device that the model runs on.
        sm: The compute capabilities to compile for. If empty, the local GPU's, or else all supported ones.
    """
    library_path, kernel_description = _choose_library(device, sm)
    graph_path, *weight_paths = list_stored_files(onnx_path)
    paths_by_filename = {"model.onnx": graph_path} | {path.name: path for path in weight_paths}
    if library_path:
        paths_by_filename[library_path.name] = library_path
    description = f"ONNX Runtime with {kernel_description}"
    if backend == "python":
        paths_by_filename["model.py"] = Path(__file__).with_name("python_model.py")  # Only the server can import it.
        paths_by_filename["onnx_session.py"] = Path(onnx_session.__file__)
        description += ", in Triton's Python backend"
    contents = {name: read_artifact(path) for name, path in paths_by_filename.items()}
    return ModelFiles(backend, device, contents, library_path.name if library_path else None, description)


def _choose_library(device: Device, sm: Sequence[int]) -> tuple[Path | None, str]:
    """Return the kernel library and its description. If `sm` is empty, fall back to the function bodies."""
    if device == "cpu":
        cpu_kernels = choose_kernels("auto", "cpu")
        return (cpu_kernels.path, "the CPU kernels") if cpu_kernels else (None, "the function bodies")
    capability = gpu.get_compute_capability()
    architectures = sorted(set(sm)) or ([capability] if capability else list(ARCHITECTURES))
    try:
        return build_gpu_library(architectures, None), f"the CUDA kernels for {gpu.format_architectures(architectures)}"
    except UnavailableError as error:
        if sm:
            raise
        log.warning("Serving the function bodies, which are many times slower. %s", error)
        return None, "the function bodies"


def collect_engine_files(engine: bytes, engine_info: EngineInfo) -> ModelFiles:
    """Return the files that serve `engine` unchanged. `engine_info` is its metadata."""
    return ModelFiles("tensorrt", "cuda", {"model.plan": engine}, None, f"TensorRT {engine_info.builder_version}")


def rebuild_engine_files(source_onnx: OnnxFile, engine_info: EngineInfo) -> ModelFiles:
    """Rebuild and check the plugin engine of `engine_info` from `source_onnx`, with the library as a separate file."""
    _require_full_tensorrt(engine_info.architectures)
    log.info("Rebuilding the engine without its embedded plugin library")
    target = choose_target("plugin", engine_info.architectures)
    assert target.library
    batch_profile = BatchProfile(opt=engine_info.opt_batch, max=engine_info.max_batch)
    engine, builder_version = build_engine(source_onnx.model, target, batch_profile, embed_library=False)
    run_batches = partial(run_engine_in_subprocess, engine, target.builder, library=target.library)
    ExpectedOutput(source_onnx).check_engine(run_batches, batch_profile.list_batch_sizes())
    contents = {"model.plan": engine, target.library.name: read_artifact(target.library)}
    return ModelFiles("tensorrt", "cuda", contents, target.library.name, f"TensorRT {builder_version}")


def _require_full_tensorrt(architectures: Sequence[int]) -> None:
    try:
        if choose_builder(architectures)[0] == TENSORRT_BUILDER:
            return
    except UnavailableError:
        pass  # That error's message suggests TensorRT-RTX, whose engines Triton cannot load.
    raise UnavailableError(
        "With instances > 1 a plugin engine is rebuilt without its embedded library, which requires "
        f"TensorRT and a GPU of {gpu.format_architectures(architectures)}. "
        "Run this command where the engine was built, or use --instances 1."
    )
