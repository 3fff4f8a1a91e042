"""Execution of a TensorRT engine as one CUDA graph, with pinned host buffers. This module does not import torch."""

import ctypes
import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from camoquant._utils.errors import ArtifactError, UnavailableError
from camoquant._utils.progress import log

InputShapes = dict[str, tuple[int, ...]]


class _Buffer(NamedTuple):
    """A pinned host array, and the address of the device allocation of the same size."""

    host_array: NDArray
    device_address: int


class EngineExecutor:
    """The stream, buffers and CUDA graph that run an engine for one set of input shapes."""

    def __init__(
        self,
        context: Any,
        shapes: InputShapes,
        dtypes: Mapping[str, DTypeLike],
        *,
        context_bytes: int = 0,
        use_cuda_graph: bool = True,
    ) -> None:
        """Allocate the buffers and capture the graph.

        Args:
            context: The IExecutionContext. The executor sets its shapes and uses it exclusively until `close`.
            shapes: The shape of each input.
            dtypes: The data type of every input and output.
            context_bytes: The device memory that a user-managed context requires, or 0.
            use_cuda_graph: Whether to capture a graph. If false, or if capture fails, each launch enqueues the engine.
        """
        self.input_shapes = shapes
        self._context = context
        self._cuda = _import_cuda_runtime()
        with ExitStack() as self._exit_stack:
            self._stream = self._create_resource(
                "cudaStreamDestroy", "cudaStreamCreateWithFlags", self._cuda.cudaStreamNonBlocking
            )
            for name, shape in shapes.items():
                if not context.set_input_shape(name, shape):
                    raise ArtifactError(f"The engine does not accept an input {name!r} of shape {list(shape)}.")
            if context_bytes:
                context.set_device_memory(self._create_resource("cudaFree", "cudaMalloc", context_bytes), context_bytes)
            self._buffers = {name: self._bind_buffer(name, dtype) for name, dtype in dtypes.items()}
            self._graph = self._capture_graph() if use_cuda_graph else None
            self._exit_stack = self._exit_stack.pop_all()

    @property
    def uses_cuda_graph(self) -> bool:
        return self._graph is not None

    def run_inference(self, feed: Mapping[str, NDArray]) -> dict[str, NDArray]:
        """Copy `feed` to the device, run the engine, and return copies of the outputs by name."""
        output_buffers = {name: buffer for name, buffer in self._buffers.items() if name not in self.input_shapes}
        for name in self.input_shapes:
            host_array, device_address = self._buffers[name]
            host_array[...] = feed[name]
            self._copy_memory(device_address, host_array.ctypes.data, host_array.nbytes)
        self.launch_inference()
        for host_array, device_address in output_buffers.values():
            self._copy_memory(host_array.ctypes.data, device_address, host_array.nbytes)
        self.wait_for_completion()
        return {name: buffer.host_array.copy() for name, buffer in output_buffers.items()}

    def launch_inference(self) -> None:
        """Run the engine asynchronously on the previous input, without host copies."""
        if self._graph is None:
            self._enqueue_inference()
        else:
            self._call_cuda("cudaGraphLaunch", self._graph, self._stream)

    def wait_for_completion(self) -> None:
        """Block until the launched runs finish."""
        self._call_cuda("cudaStreamSynchronize", self._stream)

    def close(self) -> None:
        """Release the graph, the buffers and the stream."""
        self._exit_stack.close()

    def _capture_graph(self) -> Any:
        """Return the executable graph, or log a warning and return None if capture fails."""
        self._enqueue_inference()  # TensorRT applies a shape change during the next run, which cannot be captured.
        self.wait_for_completion()
        capture_mode = self._cuda.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        try:
            self._call_cuda("cudaStreamBeginCapture", self._stream, capture_mode)
            try:
                self._enqueue_inference()
            finally:
                graph = self._create_resource("cudaGraphDestroy", "cudaStreamEndCapture", self._stream)
            return self._create_resource("cudaGraphExecDestroy", "cudaGraphInstantiate", graph, 0)
        except ArtifactError as error:
            self._cuda.cudaGetLastError()
            log.warning("Running the engine without a CUDA graph, because stream capture failed. %s", error)
            return None

    def _enqueue_inference(self) -> None:
        if not self._context.execute_async_v3(int(self._stream)):
            raise ArtifactError("TensorRT could not run the engine.")

    def _bind_buffer(self, name: str, dtype: DTypeLike) -> _Buffer:
        shape = tuple(self._context.get_tensor_shape(name))
        byte_count = math.prod(shape) * np.dtype(dtype).itemsize
        host_address = self._create_resource("cudaFreeHost", "cudaMallocHost", byte_count)
        device_address = self._create_resource("cudaFree", "cudaMalloc", byte_count)
        self._call_cuda("cudaMemsetAsync", device_address, 0, byte_count, self._stream)
        self._context.set_tensor_address(name, device_address)
        return _Buffer(
            np.frombuffer((ctypes.c_byte * byte_count).from_address(host_address), dtype).reshape(shape), device_address
        )

    def _copy_memory(self, destination_address: int, source_address: int, byte_count: int) -> None:
        self._call_cuda(
            "cudaMemcpyAsync",
            destination_address,
            source_address,
            byte_count,
            self._cuda.cudaMemcpyKind.cudaMemcpyDefault,
            self._stream,
        )

    def _create_resource(self, destroy_function: str, create_function: str, *arguments: object) -> Any:
        """Return the handle that `create_function` creates, and register `destroy_function` to run on `close`."""
        [handle] = self._call_cuda(create_function, *arguments)
        self._exit_stack.callback(getattr(self._cuda, destroy_function), handle)
        return handle

    def _call_cuda(self, function_name: str, *arguments: object) -> list[Any]:
        status, *results = getattr(self._cuda, function_name)(*arguments)
        if status:
            raise ArtifactError(f"Cannot run the engine: {function_name} returned {status.name}.")
        return results


def _import_cuda_runtime() -> Any:
    try:
        from cuda.bindings import runtime
    except ImportError as error:
        raise UnavailableError("Running an engine needs NVIDIA's bindings. Run `pip install cuda-bindings`.") from error
    return runtime
