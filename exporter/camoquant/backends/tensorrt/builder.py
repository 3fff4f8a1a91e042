"""Engine builds in a child process, so that an abort inside TensorRT raises BuildError in the parent process."""

import importlib.util
import os
import sys
from pathlib import Path

import onnx

from camoquant._utils import gpu
from camoquant._utils.errors import BuildError
from camoquant._utils.processes import run_supervised_command
from camoquant._utils.storage.temporary import create_scratch_directory
from camoquant.backends.tensorrt.builder_process import (
    ENGINE_FILENAME,
    JOB_FILENAME,
    MODEL_FILENAME,
    VERSION_FILENAME,
    BatchProfile,
    BuildJob,
)
from camoquant.backends.tensorrt.target import TENSORRT_RTX_BUILDER, BuildTarget
from camoquant.serialization.onnx_file import list_custom_nodes, write_model_proto

NO_DRIVER_ERROR_TEXT = "cudaError 35"
"""Without a GPU, TensorRT-RTX logs this repeatedly and still builds. With a GPU, it is the cause of a failure."""


def build_engine(
    model: onnx.ModelProto, target: BuildTarget, batch_profile: BatchProfile, *, embed_library: bool = True
) -> tuple[bytes, str]:
    """Build a TensorRT engine in a child process.

    Args:
        model: The ONNX model. For a native engine, its custom nodes are lowered to standard operators.
        target: The builder, the GPU architectures and the plugin library.
        batch_profile: The optimal and maximum batch sizes.
        embed_library: Whether to serialize the plugin library into the engine.

    Returns:
        The serialized engine, and the version of the builder.

    Raises:
        BuildError: The child process fails, or the library was not embedded.
    """
    job = BuildJob(
        builder=target.builder,
        architectures=target.architectures,
        library=target.library,
        embed_library=embed_library,
        plugin_nodes=[node.name for node in list_custom_nodes(model)] if target.library else [],
        batch_profile=batch_profile,
    )
    if not target.library and list_custom_nodes(model):
        from camoquant.backends.tensorrt.integer_matmul import lower_to_integer_matmuls

        model = lower_to_integer_matmuls(model)
    with create_scratch_directory() as directory:
        (directory / JOB_FILENAME).write_text(job.model_dump_json())
        write_model_proto(directory / MODEL_FILENAME, model)
        command = [sys.executable, "-P", "-m", "camoquant.backends.tensorrt.builder_process", str(directory)]
        result = run_supervised_command(command, prepare_builder_environment(target.builder, directory))
        if result.returncode:
            raise BuildError(describe_failure(result.returncode, result.stdout + result.stderr))
        engine, builder_version = (directory / ENGINE_FILENAME).read_bytes(), (directory / VERSION_FILENAME).read_text()
    if target.library and embed_library and target.library.read_bytes() not in engine:
        raise BuildError(f"{target.builder} {builder_version} did not embed the plugin library {target.library}.")
    return engine, builder_version


def describe_failure(exit_status: int, output: str) -> str:
    """Return an error message with the builder process's `exit_status` and the last distinct lines of `output`."""
    has_gpu = gpu.get_compute_capability() is not None
    lines = dict.fromkeys(
        line for line in output.splitlines() if line and (has_gpu or NO_DRIVER_ERROR_TEXT not in line)
    )
    return "\n".join([f"The engine was not built (exit status {exit_status}):", *list(lines)[-8:]])


def prepare_builder_environment(builder: str, scratch_directory: Path) -> dict[str, str]:
    """Return the environment variables for a child process that runs `builder`.

    TensorRT-RTX's parser opens its library by a name that the wheel lacks, and aborts on failure, so a symbolic link
    with that name is created in `scratch_directory`.
    """
    environment = dict(os.environ)
    package_spec = importlib.util.find_spec("tensorrt_rtx_libs") if builder == TENSORRT_RTX_BUILDER else None
    if package_spec and package_spec.origin:
        (scratch_directory / "libtensorrt_rtx.so").symlink_to(
            Path(package_spec.origin).with_name("libtensorrt_rtx.so.1")
        )
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(
            filter(None, [str(scratch_directory), os.getenv("LD_LIBRARY_PATH")])
        )
    return environment
