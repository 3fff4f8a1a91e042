"""Tests of an engine's buffers, CUDA graph and enqueue fallback, on a mock CUDA runtime backed by host memory."""

import ctypes
import enum
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import tensorrt_rtx as trt

from camoquant._utils import gpu
from camoquant._utils.errors import ArtifactError
from camoquant.backends.tensorrt import cuda_graph
from camoquant.backends.tensorrt.runner import EngineRunner

CudaStatus = enum.IntEnum("Status", {"cudaSuccess": 0, "cudaErrorStreamCaptureInvalidated": 901})
DTYPES = {"image": np.float32, "codes": np.int8, "prediction": np.float16}


class MockRuntime:
    """A mock CUDA runtime. As in CUDA, operations submitted during a capture are recorded instead of executed."""

    cudaStreamNonBlocking = 1
    cudaStreamCaptureMode = SimpleNamespace(cudaStreamCaptureModeThreadLocal=1)
    cudaMemcpyKind = SimpleNamespace(cudaMemcpyDefault=4)

    def __init__(self):
        self.resources = {}
        self.captured_operations = None
        self.is_capture_valid = True
        self.cudaMalloc = self.cudaMallocHost = lambda byte_count: self.create_resource(
            ctypes.create_string_buffer(byte_count)
        )
        self.cudaFree = self.cudaFreeHost = self.cudaStreamDestroy = self.resources.pop
        self.cudaGraphDestroy = self.cudaGraphExecDestroy = self.resources.pop
        self.cudaStreamCreateWithFlags = lambda flags: self.create_resource([])
        self.cudaGraphInstantiate = lambda graph, flags: self.create_resource(list(self.resources[graph]))
        self.cudaStreamSynchronize = self.cudaGetLastError = lambda *_: (CudaStatus.cudaSuccess,)

    def create_resource(self, resource):
        handle = id(resource) if isinstance(resource, list) else ctypes.addressof(resource)
        self.resources[handle] = resource
        return CudaStatus.cudaSuccess, handle

    def submit_operation(self, operation):
        operation() if self.captured_operations is None else self.captured_operations.append(operation)
        return (CudaStatus.cudaSuccess,)

    def cudaMemsetAsync(self, address, value, byte_count, stream):
        return self.submit_operation(lambda: ctypes.memset(address, value, byte_count))

    def cudaMemcpyAsync(self, destination, source, byte_count, kind, stream):
        return self.submit_operation(lambda: ctypes.memmove(destination, source, byte_count))

    def cudaStreamBeginCapture(self, stream, mode):
        self.captured_operations = []
        return (CudaStatus.cudaSuccess,)

    def cudaStreamEndCapture(self, stream):
        operations, self.captured_operations = self.captured_operations, None
        return (
            self.create_resource(operations)
            if self.is_capture_valid
            else (CudaStatus.cudaErrorStreamCaptureInvalidated, None)
        )

    def cudaGraphLaunch(self, graph, stream):
        return self.submit_operation(lambda: [operation() for operation in self.resources[graph]])


class MockContext:
    """A mock execution context that computes prediction = image * codes."""

    def __init__(self, runtime, *, is_capturable):
        self.runtime = runtime
        self.is_capturable = is_capturable
        self.addresses = {}
        self.enqueue_count = 0
        self.set_tensor_address = self.addresses.__setitem__

    def set_input_shape(self, name, shape):
        self.get_tensor_shape = lambda name: shape
        return shape[0] <= 4

    def execute_async_v3(self, stream):
        self.enqueue_count += 1
        if self.runtime.captured_operations is not None and not self.is_capturable:
            self.runtime.is_capture_valid = False
            return False
        image, codes, output = (
            np.frombuffer(self.runtime.resources[self.addresses[name]], DTYPES[name]) for name in DTYPES
        )
        self.runtime.submit_operation(lambda: np.copyto(output, image * codes))
        return True


@pytest.fixture
def runtime(monkeypatch):
    mock_runtime = MockRuntime()
    monkeypatch.setattr(cuda_graph, "_import_cuda_runtime", lambda: mock_runtime)
    return mock_runtime


@pytest.mark.parametrize(("is_capturable", "enqueue_count"), [(True, 2), (False, 5)])
def test_inference_replays_a_graph_or_falls_back_to_enqueue_with_a_warning(
    runtime, monkeypatch, is_capturable, enqueue_count
):
    warnings = []
    generator = np.random.default_rng(0)
    monkeypatch.setattr(cuda_graph.log, "warning", lambda message, *arguments: warnings.append(message % arguments))
    context = MockContext(runtime, is_capturable=is_capturable)
    executor = cuda_graph.EngineExecutor(context, {"image": (2, 5), "codes": (2, 5)}, DTYPES)
    feeds = [
        {name: generator.integers(-9, 9, (2, 5)).astype(DTYPES[name]) for name in ("image", "codes")} for _ in range(3)
    ]
    outputs = [executor.run_inference(feed) for feed in feeds]
    for feed, output in zip(feeds, outputs, strict=True):
        assert output.keys() == {"prediction"} and np.array_equal(output["prediction"], feed["image"] * feed["codes"])
    assert (executor.uses_cuda_graph, context.enqueue_count) == (is_capturable, enqueue_count)
    assert ["cudaErrorStreamCaptureInvalidated" in warning for warning in warnings] == [True] * (not is_capturable)
    executor.close()
    assert not runtime.resources


def test_tensorrt_rtx_context_memory_is_set_before_the_first_enqueue(runtime, monkeypatch):
    context = MockContext(runtime, is_capturable=True)
    engine = mock.create_autospec(trt.ICudaEngine, instance=True)
    allocations = []
    config = mock.create_autospec(trt.IRuntimeConfig, instance=True)
    context.set_device_memory = lambda address, byte_count: allocations.append(
        (len(runtime.resources[address]), byte_count, context.enqueue_count)
    )
    engine.configure_mock(num_io_tensors=3, device_memory_size_v2=4096)
    engine.create_runtime_config = lambda: config
    engine.create_execution_context = {config: context}.__getitem__
    engine.get_tensor_name = list(DTYPES).__getitem__
    engine.get_tensor_dtype = dict(zip(DTYPES, (trt.float32, trt.int8, trt.float16), strict=True)).__getitem__
    engine.get_tensor_mode = lambda name: trt.TensorIOMode.OUTPUT if name == "prediction" else trt.TensorIOMode.INPUT
    engine.get_tensor_shape = lambda name: (-1, 5)
    monkeypatch.setattr(
        trt, "Runtime", lambda logger: mock.Mock(deserialize_cuda_engine=lambda serialized_engine: engine)
    )
    monkeypatch.setattr(gpu, "get_driver_version", lambda: 13000)
    with EngineRunner(b"engine", "tensorrt_rtx", "engine") as runner:
        outputs = runner.infer({"image": np.full((2, 5), 3, np.float32), "codes": np.full((2, 5), 2, np.int8)})
    assert (outputs["prediction"] == 6).all() and allocations == [(4096, 4096, 0)] and not runtime.resources
    strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
    config.set_execution_context_allocation_strategy.assert_called_once_with(strategy)


def test_rejected_shape_is_reported_and_leaks_no_resources(runtime):
    with pytest.raises(ArtifactError, match=r"input 'image' of shape \[5, 2\]"):
        cuda_graph.EngineExecutor(MockContext(runtime, is_capturable=True), {"image": (5, 2)}, DTYPES)
    assert not runtime.resources
