"""Selection of `deploy`'s target runtime, and the report's notes on skipped TensorRT stages."""

from collections.abc import Iterator, Sequence

from camoquant._utils import gpu
from camoquant._utils.errors import SettingError, UnavailableError
from camoquant._utils.options import BuildMode, DeployTarget, require_choice
from camoquant._utils.progress import log
from camoquant.backends.tensorrt.target import choose_builder
from camoquant.serialization.engine_file import EngineInfo


def get_engine_skip_reason(target: DeployTarget, mode: BuildMode, sm: Sequence[int]) -> str | None:
    """Return the reason for deploying to ONNX Runtime, or None if an engine is to be built.

    Args:
        target: The requested runtime.
        mode: The engine's build mode. Any value but `auto` requests an engine.
        sm: The target compute capabilities. A nonempty sequence requests an engine.

    Raises:
        SettingError: `target` or `mode` is invalid, or `target` is `onnxruntime` and an engine is requested.
    """
    require_choice("target", target, DeployTarget)
    require_choice("mode", mode, BuildMode)
    is_engine_requested = mode != "auto" or bool(sm)
    if target == "onnxruntime":
        if is_engine_requested:
            raise SettingError("--mode and --sm apply only to an engine, and --target onnxruntime builds none.")
        return "The target is onnxruntime."
    if target == "auto" and not is_engine_requested:
        try:
            if gpu.get_compute_capability() in choose_builder(sm)[1]:
                gpu.require_supported_driver()
        except UnavailableError as error:
            log.info("Deploying to ONNX Runtime. %s", error)
            return str(error)
    return None


def list_engine_omissions(engine_info: EngineInfo | None, engine_skip_reason: str | None) -> Iterator[str]:
    """Yield a note for each skipped TensorRT stage. `engine_skip_reason` explains an `engine_info` of None."""
    if engine_info is None:
        yield f"TensorRT: no engine was built. {engine_skip_reason}"
        return
    if gpu.get_compute_capability() not in engine_info.architectures:
        architectures = gpu.format_architectures(engine_info.architectures)
        yield f"The engine: this machine has no target GPU ({architectures}). All measurements are of the ONNX file."
    if engine_info.why_native:
        yield f"The plugins: {engine_info.why_native}"
