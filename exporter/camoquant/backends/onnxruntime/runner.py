"""The ONNX Runtime runner, which executes custom nodes on the native CPU or CUDA kernels or as function bodies."""

import math
import time
from collections.abc import Mapping
from functools import cache, partial
from os import cpu_count
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnxruntime
from numpy.typing import NDArray
from polygraphy.backend.onnxrt import OnnxrtRunner

from camoquant._utils import gpu
from camoquant._utils.errors import BuildError, CamoquantError, UnavailableError, wrap_model_errors
from camoquant._utils.options import Device, KernelChoice, require_choice
from camoquant._utils.progress import log
from camoquant._utils.threads import CORE_COUNT
from camoquant.backends.native.cpu_library import load_cpu_library
from camoquant.backends.native.plugin_library import build_gpu_library, match_architecture
from camoquant.backends.onnxruntime.onnx_session import (
    PROVIDERS,
    CudaGraph,
    CudaGraphSession,
    create_session,
    create_session_with_graph_fallback,
)
from camoquant.serialization.onnx_file import PACKED_WEIGHT_SUFFIXES, list_custom_nodes, serialize_model

MAX_UNPACKED_WEIGHT_COUNT = 40_000_000
"""Above this weight count, the function bodies unpack the weights in every run instead of at load time.

Constant folding at load time retains every intermediate result until it ends, which takes 90 bytes per weight.
"""


class KernelLibrary(NamedTuple):
    """A compiled custom-operator library for ONNX Runtime."""

    path: Path
    target: str
    """The instruction set or GPU architecture that the library uses on this machine, such as avx2 or sm_90."""


class NumpyRunner(OnnxrtRunner):
    """A runner for NumPy inputs. Polygraphy's `OnnxrtRunner` imports torch only to test the input types."""

    def __init__(self, session: onnxruntime.InferenceSession, name: str, *, use_cuda_graph: bool = False) -> None:
        super().__init__(session, name)
        self._graphs = CudaGraphSession(session) if use_cuda_graph else None

    def get_graph(self, feed: Mapping[str, NDArray]) -> CudaGraph | None:
        """Return the CUDA graph for the input shapes of `feed`, or None if this runner uses no CUDA graphs."""
        return self._graphs.get_graph(feed) if self._graphs else None

    def infer_impl(self, feed_dict: dict[str, Any]) -> dict[str, Any]:
        start_time = time.perf_counter()
        outputs = (self._graphs or self.sess).run(None, dict(feed_dict))
        self.inference_time = time.perf_counter() - start_time
        return {value.name: output for value, output in zip(self.sess.get_outputs(), outputs, strict=True)}


def has_cuda_provider() -> bool:
    """Return whether ONNX Runtime has its CUDA execution provider and a GPU is present."""
    return PROVIDERS["cuda"] in onnxruntime.get_available_providers() and gpu.get_compute_capability() is not None


def choose_device(requested_device: Device | None) -> Device:
    """Return the device for an ONNX file. Raises UnavailableError if `requested_device` is an unusable `cuda`.

    For None, the device is the GPU if onnxruntime-gpu is installed and the kernels support the GPU and its driver.
    """
    require_choice("device", requested_device or "cpu", Device)
    if requested_device == "cuda":
        if not has_cuda_provider():
            raise UnavailableError(
                "Running an ONNX file with --device cuda needs an NVIDIA GPU and onnxruntime-gpu. "
                "`camoquant doctor` reports which is missing."
            )
        gpu.require_supported_driver()
    if requested_device or not has_cuda_provider():
        return requested_device or "cpu"
    try:
        gpu.require_supported_driver()
        match_architecture(gpu.get_compute_capability() or 0)
    except UnavailableError as error:
        _warn_once(f"ONNX files run on the CPU. {error}")
        return "cpu"
    return "cuda"


def choose_kernels(choice: KernelChoice | None, device: Device) -> KernelLibrary | None:
    """Return the kernel library that `choice` selects on `device`, or None for the function bodies.

    If the library is unavailable, `native` raises the error, and `auto` logs a warning and returns None.
    """
    require_choice("kernels", choice or "auto", KernelChoice)
    if choice == "bodies":
        return None
    try:
        return _load_kernel_library(device)
    except CamoquantError as error:
        if choice == "native":
            raise
        is_cpu_build_error = isinstance(error, BuildError) and device == "cpu"
        build_hint = "The CPU kernels did not compile. Set CXX to g++ 11 or later; `camoquant doctor` shows the error."
        _warn_once(
            f"Running the function bodies, which are many times slower. {build_hint if is_cpu_build_error else error}"
        )
    return None


def create_onnx_runner(
    model: onnx.ModelProto,
    library: KernelLibrary | None = None,
    device: Device = "cpu",
    *,
    runs_once: bool = False,
    thread_count: int = CORE_COUNT,
) -> NumpyRunner:
    """Create a runner for an ONNX model.

    Args:
        model: The model to run.
        library: The kernel library for `device`, or None for the function bodies.
        device: The device to run on.
        runs_once: Whether to skip constant folding and CUDA graph capture, which benefit only repeated runs.
        thread_count: The number of intra-op threads, including the calling thread.
    """
    session_factory = partial(
        create_onnx_session, model, library, device=device, runs_once=runs_once, thread_count=thread_count
    )
    if device == "cuda" and library and not runs_once:
        session, use_cuda_graph = create_session_with_graph_fallback(session_factory, _warn_once)
    else:
        session, use_cuda_graph = session_factory(), False
    kernel_description = f"native kernels on {library.target}" if library else f"function bodies on {PROVIDERS[device]}"
    name = f"ONNX Runtime {onnxruntime.__version__} ({kernel_description}{', CUDA graph' if use_cuda_graph else ''})"
    return NumpyRunner(session, name, use_cuda_graph=use_cuda_graph)


def create_onnx_session(
    model: onnx.ModelProto,
    library: KernelLibrary | None = None,
    options: onnxruntime.SessionOptions | None = None,
    *,
    device: Device = "cpu",
    use_cuda_graph: bool = False,
    runs_once: bool = False,
    thread_count: int = CORE_COUNT,
) -> onnxruntime.InferenceSession:
    """Create an inference session that uses the cores available to this process.

    Args:
        model: The model to run.
        library: The kernel library for `device`, or None for the function bodies.
        options: Session options to extend. They are modified in place.
        device: The device to run on.
        use_cuda_graph: Whether to enable CUDA graph capture.
        runs_once: Whether to skip constant folding.
        thread_count: The number of intra-op threads, including the calling thread.

    Raises:
        ModelError: ONNX Runtime cannot load `model`.
    """
    is_too_large = not library and _count_packed_weights(model) > MAX_UNPACKED_WEIGHT_COUNT
    with serialize_model(model) as source, wrap_model_errors("ONNX Runtime cannot load the model"):
        return create_session(
            source,
            str(library.path) if library else None,
            device,
            0 if cpu_count() == thread_count else thread_count,
            use_cuda_graph=use_cuda_graph,
            options=options,
            disabled_optimizers=["ConstantFolding"] if runs_once or is_too_large else [],
        )


def _load_kernel_library(device: Device) -> KernelLibrary:
    if device == "cpu":
        return KernelLibrary(*load_cpu_library())
    architectures = [gpu.get_compute_capability() or 0]
    return KernelLibrary(build_gpu_library(architectures, None), gpu.format_architectures(architectures))


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _count_packed_weights(model: onnx.ModelProto) -> int:
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    packed_weight_names = [
        name for node in list_custom_nodes(model) for name in node.input if name.endswith(PACKED_WEIGHT_SUFFIXES)
    ]
    # The last axis has `bits` 32-bit words for each lane, which pack 32 weights.
    return sum(math.prod(shapes[name][:3]) * 32 for name in set(packed_weight_names))
