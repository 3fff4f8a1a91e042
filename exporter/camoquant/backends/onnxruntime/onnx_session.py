"""ONNX Runtime sessions with camoquant's custom operators, and their execution as CUDA graphs.

`camoquant triton` copies this file into model repositories, so it imports only NumPy and ONNX Runtime.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime
from numpy.typing import NDArray

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
NO_CAPTURE_GRAPH_ID = -1
"""The `gpu_graph_id` of a run that is neither captured nor replayed."""
GRAPH_CAPTURE_ERROR_TEXT = "cannot use the graph capture feature"
"""Part of ONNX Runtime's error message when graph capture fails because an operator falls back to the CPU."""


def create_session(
    source: bytes | str | Path,
    library_path: str | None,
    device: str,
    thread_count: int = 0,
    *,
    device_id: int = 0,
    use_cuda_graph: bool = False,
    options: onnxruntime.SessionOptions | None = None,
    disabled_optimizers: Iterable[str] = (),
) -> onnxruntime.InferenceSession:
    """Create an inference session on the execution provider of `device`.

    Args:
        source: The serialized ONNX model, or its path.
        library_path: The custom-operator library. With None, the custom nodes run as their function bodies.
        device: "cpu" or "cuda".
        thread_count: The number of intra-op threads. 0 uses every core of the machine.
        device_id: The index of the GPU.
        use_cuda_graph: Whether to enable graph capture. Run such a session through `CudaGraphSession`.
        options: Session options to extend. They are modified in place.
        disabled_optimizers: The names of ONNX Runtime graph optimizers to disable.

    Raises:
        RuntimeError: ONNX Runtime cannot load the execution provider.
    """
    providers: list[Any] = [PROVIDERS["cpu"]]
    if device == "cuda":
        onnxruntime.preload_dlls()
        # TF32 would change the quantized codes wherever a function body multiplies before it rounds.
        provider_options = {"device_id": device_id, "use_tf32": 0, "enable_cuda_graph": int(use_cuda_graph)}
        providers.insert(0, (PROVIDERS["cuda"], provider_options))
    options = options or onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = thread_count
    # Spinning threads would compete for cores with the image processing between runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if library_path:
        options.register_custom_ops_library(library_path)
    session = onnxruntime.InferenceSession(
        source, options, providers, disabled_optimizers=set(disabled_optimizers), enable_fallback=0
    )
    if session.get_providers()[0] != PROVIDERS[device]:
        raise RuntimeError(
            f"ONNX Runtime could not load its {PROVIDERS[device]}. "
            "The provider requires the packages of `onnxruntime-gpu[cuda,cudnn]` "
            "and an NVIDIA driver for their CUDA version."
        )
    return session


def create_session_with_graph_fallback(
    session_factory: Callable[..., onnxruntime.InferenceSession], log_warning: Callable[[str], object]
) -> tuple[onnxruntime.InferenceSession, bool]:
    """Create a session with CUDA graph capture, or without it if the model cannot be captured.

    Args:
        session_factory: Creates the session, and accepts the keyword `use_cuda_graph`.
        log_warning: Receives a message if capture is unavailable.

    Returns:
        The session, and whether it uses a CUDA graph.
    """
    try:
        return session_factory(use_cuda_graph=True), True
    except Exception as error:  # ONNX Runtime's exceptions have no other common base class.
        if GRAPH_CAPTURE_ERROR_TEXT not in str(error):
            raise
    log_warning("Running without a CUDA graph: ONNX Runtime's CUDA provider falls back to the CPU for some operators.")
    return session_factory(), False


class CudaGraph:
    """One captured CUDA graph of a session, with its bound device buffers."""

    def __init__(
        self, session: onnxruntime.InferenceSession, feed: Mapping[str, NDArray], graph_id: int, device_id: int
    ) -> None:
        """Bind the device buffers and capture the graph.

        Args:
            session: A session that was created with `use_cuda_graph`.
            feed: Example inputs by name, which fix the input shapes.
            graph_id: The `gpu_graph_id`, unique within `session`.
            device_id: The index of the GPU.
        """
        self._session, self._binding = session, session.io_binding()
        self._run_options = _create_run_options(graph_id)
        copy_to_device = onnxruntime.OrtValue.ortvalue_from_numpy
        self._inputs = {name: copy_to_device(array, "cuda", device_id) for name, array in feed.items()}
        for name, value in self._inputs.items():
            self._binding.bind_ortvalue_input(name, value)
        # An uncaptured run determines the output shapes, and lets each kernel time its tactics.
        example_outputs = session.run(None, dict(feed), _create_run_options(NO_CAPTURE_GRAPH_ID))
        self._outputs = {
            output.name: copy_to_device(example_output, "cuda", device_id)
            for output, example_output in zip(session.get_outputs(), example_outputs, strict=True)
        }
        for name, value in self._outputs.items():
            self._binding.bind_ortvalue_output(name, value)
        self.launch_inference()  # The first run with a `gpu_graph_id` captures the graph.
        self._run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def run_inference(self, feed: Mapping[str, NDArray]) -> dict[str, NDArray]:
        """Copy `feed` to the device, replay the graph, and return the outputs by name."""
        for name, value in self._inputs.items():
            value.update_inplace(feed[name])
        self._binding.synchronize_inputs()
        self.launch_inference()
        self.wait_for_completion()
        return {name: value.numpy() for name, value in self._outputs.items()}

    def launch_inference(self) -> None:
        """Replay the graph asynchronously on the previous input, without host copies."""
        self._session.run_with_iobinding(self._binding, self._run_options)

    def wait_for_completion(self) -> None:
        """Block until the launched replays finish."""
        self._binding.synchronize_outputs()


class CudaGraphSession:
    """Runs a session created with `use_cuda_graph` through I/O binding, with one graph for each input shape."""

    def __init__(self, session: onnxruntime.InferenceSession, device_id: int = 0) -> None:
        self._session, self._device_id = session, device_id
        self._graphs: dict[tuple[tuple[int, ...], ...], CudaGraph] = {}

    def get_graph(self, feed: Mapping[str, NDArray]) -> CudaGraph:
        """Return the graph for the input shapes of `feed`, and capture it on first use."""
        shapes = tuple(feed[name].shape for name in sorted(feed))
        if shapes not in self._graphs:
            self._graphs[shapes] = CudaGraph(self._session, feed, len(self._graphs), self._device_id)
        return self._graphs[shapes]

    def run(self, output_names: Sequence[str] | None, feed: Mapping[str, NDArray]) -> list[NDArray]:
        """Run on `feed` and return the outputs in `output_names`, or all for None, like `InferenceSession.run`."""
        outputs = self.get_graph(feed).run_inference(feed)
        return [outputs[name] for name in output_names or outputs]


def _create_run_options(graph_id: int) -> onnxruntime.RunOptions:
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options
