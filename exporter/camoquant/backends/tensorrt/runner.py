"""The Polygraphy runner for TensorRT engines, and the compatibility checks that precede deserialization."""

import importlib
import time
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from polygraphy.backend.base import BaseRunner
from polygraphy.common import TensorMetadata

from camoquant._utils import gpu
from camoquant._utils.errors import ArtifactError, UnavailableError
from camoquant._utils.options import Builder
from camoquant.backends.tensorrt.cuda_graph import EngineExecutor
from camoquant.backends.tensorrt.target import TENSORRT_RTX_BUILDER, is_builder_installed
from camoquant.serialization.engine_file import EngineInfo


def require_runnable_engine(path: Path, engine_info: EngineInfo) -> None:
    """Raise UnavailableError unless the GPU and the TensorRT version match `engine_info`, the metadata of `path`."""
    capability = gpu.get_compute_capability()
    if capability is None:
        raise UnavailableError(f"{path} needs an NVIDIA GPU, and none was found. Its ONNX file runs on the CPU.")
    if capability not in engine_info.architectures:
        raise UnavailableError(
            f"{path} was built for {gpu.format_architectures(engine_info.architectures)}, "
            f"but this GPU is sm_{capability}. Rebuild the engine on this machine."
        )
    installed_version = (
        importlib.import_module(engine_info.builder).__version__
        if is_builder_installed(engine_info.builder)
        else "none"
    )
    if installed_version != engine_info.builder_version:
        raise UnavailableError(
            f"{path} was built with {engine_info.builder} {engine_info.builder_version}, but the installed version is "
            f"{installed_version}. Install that version, or rebuild the engine."
        )


class EngineRunner(BaseRunner):
    """Runs an engine as a CUDA graph. A context has one set of input shapes, so only the latest graph is kept.

    Polygraphy's TrtRunner captures no graph, and does not find the CUDA runtime in NVIDIA's CUDA 13 wheels.
    """

    def __init__(
        self, engine: bytes, builder: Builder, name: str, *, use_cuda_graph: bool = True, library: Path | None = None
    ) -> None:
        """Store the engine, which is deserialized on activation.

        Args:
            engine: The serialized engine.
            builder: The TensorRT module that built `engine`.
            name: The runner's name in reports.
            use_cuda_graph: Whether to capture each run as a CUDA graph.
            library: The plugin library, if `engine` does not embed it.
        """
        super().__init__(name)
        self._library = library
        self._serialized_engine = engine
        self._builder = builder
        self._use_cuda_graph = use_cuda_graph
        self._executor: EngineExecutor | None = None
        self.engine: Any = None

    @property
    def memory_bytes(self) -> int:
        """The size of the serialized engine plus the device memory of its context."""
        return len(self._serialized_engine) + self.engine.device_memory_size_v2

    def activate_impl(self) -> None:
        # The engine stays loaded between activations, because TensorRT-RTX compiles its kernels for each context.
        if self.engine is not None:
            return
        gpu.require_supported_driver()
        trt = importlib.import_module(self._builder)
        # A runtime loads an embedded plugin library only once, so each engine has a separate runtime.
        self._runtime = trt.Runtime(_get_logger(self._builder))
        self._runtime.engine_host_code_allowed = True
        if self._library:
            self._runtime.get_plugin_registry().load_library(str(self._library))
        engine = self._runtime.deserialize_cuda_engine(self._serialized_engine)
        self._context = None if engine is None else self._create_context(trt, engine)
        if self._context is None:
            raise ArtifactError(f"{self._builder} cannot load the engine. Its log message above states the cause.")
        tensor_names = list(map(engine.get_tensor_name, range(engine.num_io_tensors)))
        self._dtypes = {name: trt.nptype(engine.get_tensor_dtype(name)) for name in tensor_names}
        self._input_names = [name for name in tensor_names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.engine = engine

    def get_input_metadata_impl(self) -> TensorMetadata:
        metadata = TensorMetadata()
        for name in self._input_names:
            metadata.add(name, self._dtypes[name], tuple(self.engine.get_tensor_shape(name)))
        return metadata

    def get_executor(self, feed: Mapping[str, NDArray]) -> EngineExecutor:
        """Return the executor for the input shapes of `feed`, closing the previous executor if its shapes differ."""
        shapes = {name: feed[name].shape for name in self._input_names}
        if self._executor is None or self._executor.input_shapes != shapes:
            self.deactivate_impl()
            context_bytes = self.engine.device_memory_size_v2 if self._builder == TENSORRT_RTX_BUILDER else 0
            self._executor = EngineExecutor(
                self._context, shapes, self._dtypes, context_bytes=context_bytes, use_cuda_graph=self._use_cuda_graph
            )
        return self._executor

    def infer_impl(self, feed_dict: dict[str, Any]) -> dict[str, Any]:
        start_time = time.perf_counter()
        outputs = self.get_executor(feed_dict).run_inference(feed_dict)
        self.inference_time = time.perf_counter() - start_time
        return outputs

    def deactivate_impl(self) -> None:
        if self._executor:
            self._executor.close()
        self._executor = None

    def _create_context(self, trt: Any, engine: Any) -> Any:
        if self._builder != TENSORRT_RTX_BUILDER:
            return engine.create_execution_context()
        config = engine.create_runtime_config()
        # TensorRT-RTX must not allocate during stream capture, so EngineExecutor supplies the context's memory.
        config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        # By default, generic kernels run until the shape-specialized ones are compiled, and would be captured.
        config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        return engine.create_execution_context(config)


def create_engine_runner(engine: bytes, engine_info: EngineInfo, *, is_probe: bool = False) -> BaseRunner:
    """Create a runner whose name states the builder, the build mode and the GPU.

    Args:
        engine: The serialized engine.
        engine_info: The engine's metadata.
        is_probe: Whether the engine is a parity probe, which runs once and so needs no CUDA graph.
    """
    capability = gpu.get_compute_capability()
    name = f"{engine_info.builder} {engine_info.builder_version} ({engine_info.mode} engine on sm_{capability})"
    return EngineRunner(engine, engine_info.builder, name, use_cuda_graph=not is_probe)


@cache
def _get_logger(builder: Builder) -> Any:
    """Return the single logger of `builder`, because TensorRT keeps the first logger that a process passes to it."""
    trt = importlib.import_module(builder)
    return trt.Logger(trt.Logger.ERROR)
