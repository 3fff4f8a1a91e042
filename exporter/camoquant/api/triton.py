"""The `triton` command: a model repository for Triton Inference Server."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from camoquant._utils.errors import ArtifactError, SettingError
from camoquant._utils.files import prepare_output
from camoquant._utils.options import MAX_BATCH_SIZE, QUEUE_DELAY_MICROSECONDS, Device, TritonBackend, require_choice
from camoquant._utils.records import Record
from camoquant._utils.storage.journal import complete_commits
from camoquant._utils.storage.transaction import open_transaction
from camoquant.backends.onnxruntime.runner import choose_device
from camoquant.backends.tensorrt.target import TENSORRT_RTX_BUILDER
from camoquant.backends.triton.config import SchedulingConfig, format_config
from camoquant.backends.triton.model_files import collect_engine_files, collect_onnx_files, rebuild_engine_files
from camoquant.backends.triton.ownership import (
    CONFIG_FILENAME,
    list_model_files,
    prepend_checksums,
    require_unchanged_model,
)
from camoquant.serialization.engine_file import is_engine, load_engine, load_source_onnx
from camoquant.serialization.onnx_file import load_onnx
from camoquant.serialization.replacement import wrap_replacement_errors

MODEL_VERSION = "1"
SHELL_METACHARACTER_PATTERN = re.compile(r"""[\s"'`$&|;<>()*?\[\]{}\\]""")
"""Triton 2.51 passes a Python model's path to a shell unquoted, and hangs if the path contains a space."""


class Repository(Record):
    """The result of `triton`."""

    model: Path
    """The model's directory in the repository."""
    runs_on: str
    """A description of the runtime and the kernels that serve the model."""
    start: str
    """The shell command that starts the server."""
    rebuilt: bool = False
    """Whether the engine was rebuilt without its embedded plugin library, which `start` then loads."""

    def __str__(self) -> str:
        rebuild_note = (
            "The engine was rebuilt without its embedded plugin library, which only one instance could load.\n"
            if self.rebuilt
            else ""
        )
        return f"{rebuild_note}Wrote {self.model}, for {self.runs_on}. Serve it with:\n  {self.start}"


def triton(
    file: str | Path,
    output: str | Path,
    *,
    name: str | None = None,
    backend: TritonBackend | None = None,
    instances: int = 1,
    max_batch: int | None = None,
    queue_microseconds: int = QUEUE_DELAY_MICROSECONDS,
    device: Device | None = None,
    sm: Sequence[int] = (),
    mount: str | None = None,
    force: bool = False,
) -> Repository:
    """Add an engine or an ONNX file to a model repository for Triton Inference Server.

    Args:
        file: An `.engine` file that `build` wrote with TensorRT, or an `.onnx` file that `export` wrote.
        output: The model repository.
        name: The model's name. Defaults to the stem of `file`.
        backend: Triton's backend for an ONNX file: `onnxruntime`, the default, or `python`.
        instances: The number of model instances on each GPU, or in total on the CPU. Above 1, a plugin engine is
            rebuilt without its embedded plugin library, which requires TensorRT and a target GPU.
        max_batch: The maximum batch size. Defaults to the engine's maximum, or to 16 for an ONNX file.
        queue_microseconds: The maximum time that dynamic batching delays a request.
        device: Where an ONNX file runs, `cpu` or `cuda`. Defaults to `cuda` if `sm` is set or if there are a GPU and
            onnxruntime-gpu.
        sm: The compute capabilities to compile an ONNX file's CUDA kernels for. Defaults to the local GPU's, or without
            a GPU to every supported architecture.
        mount: The repository's path on the server. Defaults to the absolute path of `output`.
        force: Whether to replace a model that camoquant did not write or that was edited.

    Returns:
        The model's directory, and the command that starts the server.

    Raises:
        SettingError: An option is invalid or does not apply to `file`.
        ArtifactError: `file` is corrupt or was built by TensorRT-RTX, or the existing model is protected and `force` is
            false.
        UnavailableError: The toolchain for `sm`, or TensorRT and the GPU for a rebuild, are missing.
        BuildError: The compiler or TensorRT fails.
    """
    file = Path(file)
    name = name or file.stem
    model_directory = Path(output, name)
    server_root = Path(mount or Path(output).resolve())
    version_directory = model_directory / MODEL_VERSION
    server_directory = server_root / name / MODEL_VERSION
    _validate_options(backend, device, instances, queue_microseconds)
    _validate_model_name(name)
    _require_replaceable_model(version_directory, force)
    server_options, is_rebuilt = [], False
    if is_engine(file):
        _reject_onnx_options(file, backend, device, sm)
        engine, engine_info = load_engine(file)
        if engine_info.builder == TENSORRT_RTX_BUILDER:
            raise ArtifactError(
                f"{file} was built by TensorRT-RTX, which Triton cannot load. "
                "Build it with TensorRT, or serve its ONNX file."
            )
        source_onnx = load_source_onnx(file, engine_info)
        max_batch = _choose_max_batch(max_batch, engine_info.max_batch)
        # Triton deserializes a dynamic-batch engine once for each instance, in one TensorRT runtime for each GPU,
        # and a runtime cannot load the same embedded library twice.
        is_rebuilt = engine_info.mode == "plugin" and instances > 1
        if is_rebuilt and ";" in str(server_directory):
            raise SettingError(f"Triton splits plugins= at ';', so the path {server_directory} must not contain one.")
        _require_writable_repository(Path(output))
        model_files = (
            rebuild_engine_files(source_onnx, engine_info) if is_rebuilt else collect_engine_files(engine, engine_info)
        )
        if model_files.library_name:
            server_options.append(f"--backend-config=tensorrt,plugins={server_directory / model_files.library_name}")
        elif engine_info.mode == "plugin":  # This is Triton's only option that allows host code in an engine.
            server_options.append("--backend-config=tensorrt,version-compatible=true")
    else:
        source_onnx = load_onnx(file)
        max_batch = _choose_max_batch(max_batch, None)
        device = device or ("cuda" if sm else choose_device(None))
        if sm and device == "cpu":
            raise SettingError("sm selects GPU architectures, so it cannot be combined with device='cpu'.")
        if backend == "python" and (match := SHELL_METACHARACTER_PATTERN.search(str(server_root))):
            raise SettingError(
                f"backend='python' cannot load a model from {server_root}, because the path contains {match[0]!r}. "
                "Choose another output directory, or specify the repository's path on the server with --mount."
            )
        _require_writable_repository(Path(output))
        model_files = collect_onnx_files(file, backend or "onnxruntime", device, sm)

    config = format_config(
        name, source_onnx, model_files, SchedulingConfig(instances, max_batch, queue_microseconds), server_directory
    )
    model_file_paths = [version_directory / filename for filename in model_files.contents]
    config_path = model_directory / CONFIG_FILENAME
    with open_transaction([model_file_paths[0], config_path]) as transaction:
        _require_replaceable_model(version_directory, force)  # The directory may have changed during compilation.
        for path in model_file_paths:
            transaction.stage_bytes(path, model_files.contents[path.name])
        transaction.stage_bytes(config_path, prepend_checksums(config, model_files.contents))
        transaction.commit([*model_file_paths, *list_model_files(version_directory), config_path])
    start_command = shlex.join(["tritonserver", f"--model-repository={server_root}", *server_options])
    return Repository(model=model_directory, runs_on=model_files.description, start=start_command, rebuilt=is_rebuilt)


def _validate_options(
    backend: TritonBackend | None, device: Device | None, instance_count: int, queue_microseconds: int
) -> None:
    if backend is not None:
        require_choice("backend", backend, TritonBackend)
    if device is not None:
        require_choice("device", device, Device)
    if instance_count < 1:
        raise SettingError(f"instances: expected at least 1, but got {instance_count}.")
    if queue_microseconds < 0:
        raise SettingError(f"queue_microseconds: expected at least 0, but got {queue_microseconds}.")


def _validate_model_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise SettingError(
            f"name: expected letters, digits, '_', '.' and '-', because it is part of a URL, but got {name!r}. "
            "Specify another with --name."
        )


def _require_replaceable_model(version_directory: Path, force: bool) -> None:
    complete_commits(model_directory := version_directory.parent)
    if not force:
        with wrap_replacement_errors(model_directory):
            require_unchanged_model(version_directory)


def _require_writable_repository(repository_directory: Path) -> None:
    """Fail early if `repository_directory` is not writable. An empty model directory would stop the server."""
    prepare_output(repository_directory / CONFIG_FILENAME)  # This path creates no model directory.


def _reject_onnx_options(
    engine_file: Path, backend: TritonBackend | None, device: Device | None, sm: Sequence[int]
) -> None:
    if device == "cpu":
        raise SettingError(f"{engine_file} runs only on a GPU.")
    if backend or sm:
        raise SettingError(
            f"{'backend' if backend else 'sm'} applies only to ONNX files, but {engine_file} is an engine."
        )


def _choose_max_batch(requested_max_batch: int | None, engine_max_batch: int | None) -> int:
    if requested_max_batch is None:
        return engine_max_batch or MAX_BATCH_SIZE
    if requested_max_batch < 1 or (engine_max_batch and requested_max_batch > engine_max_batch):
        expected_range = f"1 to {engine_max_batch}" if engine_max_batch else "at least 1"
        raise SettingError(f"max_batch: expected {expected_range}, but got {requested_max_batch}.")
    return requested_max_batch
