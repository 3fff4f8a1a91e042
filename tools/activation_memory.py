"""The GPU memory of a model's activations, computed without a GPU by running its graph on meta tensors.

The result counts the inputs, the outputs, each node's results, and camoquant's workspaces and operand copies. It omits
the weights, and the temporaries inside PyTorch's operators, such as cuDNN's workspaces.
"""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from caching_allocator import Block, CachingAllocator
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from camoquant.backends.torch import streams
from camoquant.backends.torch.kernel_graph import KernelGraph
from camoquant.backends.torch.kernels import KernelBindings, KernelCall
from camoquant.backends.torch.storage_lifetimes import list_storages
from camoquant.benchmark.inputs import convert_to_fp16
from camoquant.ir.example_inputs import create_zero_inputs
from camoquant.ir.graph import Graph, call_node


class ActivationMemory(NamedTuple):
    """The GPU memory of one run of a model, including its inputs."""

    peak_bytes: int
    """The maximum total size of the tensors that are live at the same time."""
    reserved_bytes: int
    """The size of the segments that PyTorch's allocator reserves for the CUDA graph."""


class MetaStream:
    """A CUDA stream that runs nothing."""

    def record_event(self) -> None: ...

    def wait_event(self, event: None) -> None: ...

    def wait_stream(self, stream: "MetaStream") -> None: ...


class MetaDevice:
    """Allocates a block for each meta storage that it is shown, until that storage is destroyed."""

    def __init__(self, constants: Mapping[str, Tensor], inputs: Sequence[Tensor]) -> None:
        """`constants` and `inputs` get no blocks, because they are allocated before the CUDA graph is captured."""
        self._allocator = CachingAllocator()
        self._input_bytes = self._live_bytes = self._peak_bytes = sum(tensor.nbytes for tensor in inputs)
        self._stream_stack = [MetaStream()]
        self._tracked_storages = weakref.WeakSet(list_storages((constants, inputs)))

    def track_tensors[Values](self, values: Values) -> Values:
        """Allocate a block on the current stream for each new storage in `values`, and return `values`."""
        for storage in list_storages(values):
            if storage not in self._tracked_storages and storage.nbytes():
                self._tracked_storages.add(storage)
                block = self._allocator.allocate_block(storage.nbytes(), self._stream_stack[-1])
                self._live_bytes += storage.nbytes()
                weakref.finalize(storage, self._free_block, block, storage.nbytes())
        self._peak_bytes = max(self._peak_bytes, self._live_bytes)
        return values

    def _free_block(self, block: Block, storage_bytes: int) -> None:
        self._allocator.free_block(block)
        self._live_bytes -= storage_bytes

    def reserve_segment(self, byte_count: int, device: torch.device) -> None:
        """Do what `large_activations.reserve_segment` does on a GPU."""
        self._allocator.free_block(self._allocator.allocate_block(byte_count, self._stream_stack[-1]))

    def get_memory_usage(self) -> ActivationMemory:
        return ActivationMemory(self._peak_bytes, self._input_bytes + self._allocator.reserved_bytes)

    @contextmanager
    def use_stream(self, stream: MetaStream) -> Iterator[None]:
        self._stream_stack.append(stream)
        yield
        self._stream_stack.pop()

    def replace_cuda_streams(self) -> Any:
        """Return a context in which `torch.cuda`'s stream functions use this device."""
        return mock.patch.multiple(
            torch.cuda, Stream=MetaStream, stream=self.use_stream, current_stream=lambda: self._stream_stack[-1]
        )


def compute_fp16_memory(float_graph: Graph, batch_size: int) -> ActivationMemory:
    """Return the memory of `float_graph` in FP16 on one stream, freeing each tensor after its last use."""
    constants = {
        name: tensor.to("meta", torch.half if tensor.is_floating_point() else None)
        for name, tensor in float_graph.constants.items()
    }
    signature = float_graph.signature
    named_inputs = dict(zip(signature.input_names, create_zero_inputs(signature, batch_size, "meta"), strict=True))
    inputs = list(convert_to_fp16(named_inputs).values())
    device = MetaDevice(constants, inputs)

    def execute_node(node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        kwargs = {name: torch.half if value is torch.float32 else value for name, value in kwargs.items()}
        return device.track_tensors(call_node(node, args, kwargs))

    with torch.device("meta"):
        Graph(signature, float_graph.fx_graph, constants).compute_outputs(inputs, execute_node)
    return device.get_memory_usage()


def create_meta_kernel_graph(calibrated_graph: Graph, library_path: Path) -> KernelGraph:
    """Compile `calibrated_graph` for meta tensors. The GPU or emulator library provides the workspace sizes."""
    return KernelGraph(calibrated_graph, KernelBindings(library_path, "meta"))


def compute_kernel_memory(kernel_graph: KernelGraph, batch_size: int) -> ActivationMemory:
    """Return the memory of a CUDA graph capture of `kernel_graph`, from `create_meta_kernel_graph`."""
    graph, kernels = kernel_graph.graph, kernel_graph.kernels
    inputs = create_zero_inputs(graph.signature, batch_size, "meta")
    device = MetaDevice(graph.constants, inputs)
    allocate_tensor, prepare_operands = kernels.allocate_tensor, kernel_graph.prepare_operands

    def prepare_and_track_operands(node: fx.Node, args: Sequence[Any]) -> Sequence[Any]:
        operands = prepare_operands(node, args)
        for source, operand in zip(pytree.tree_leaves(node.args), pytree.tree_leaves(operands), strict=False):
            if isinstance(source, fx.Node) and source.op != "get_attr":
                device.track_tensors(operand)
        return operands

    with (
        device.replace_cuda_streams(),
        mock.patch.object(streams, "reserve_segment", device.reserve_segment),
        mock.patch.object(KernelCall, "_call_library", lambda *_: None),
        mock.patch.object(kernels, "allocate_tensor", lambda *args: device.track_tensors(allocate_tensor(*args))),
        mock.patch.object(kernel_graph, "prepare_operands", prepare_and_track_operands),
    ):
        outputs = streams.run_graph_on_streams(
            graph, inputs, lambda *args: device.track_tensors(kernel_graph.execute_node(*args))
        )
        device.track_tensors([output.float() for output in outputs])
    return device.get_memory_usage()
