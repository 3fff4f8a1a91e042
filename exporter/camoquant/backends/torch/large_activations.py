"""The activations that PyTorch's CUDA allocator takes from its pool of large blocks, and one segment for all of them.

The allocator has a pool of small and a pool of large blocks for each stream. It grows a pool of large blocks by
segments of 20 MiB or of one tensor's size, and never merges free blocks of different segments. Large activations
therefore need the least memory if one stream allocates them all from one segment.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage, fx
from torch.utils import _pytree as pytree

from camoquant.backends.torch.storage_lifetimes import list_storages
from camoquant.ir.graph import Graph, call_node
from camoquant.ir.half_precision import cast_arguments

MAX_SMALL_BLOCK_BYTES = 2**20
MIN_DEDICATED_SEGMENT_BYTES = 10 * 2**20
"""The allocator reserves 20 MiB for a large block below this size."""
SEGMENT_TO_PEAK_RATIO, SEGMENT_MARGIN_BYTES = 1.3, 4 * 2**20
"""The margins are for fragmentation, workspaces and operand copies. If they do not suffice, segments are added."""


class LargeActivations(NamedTuple):
    """The use of activations above `MAX_SMALL_BLOCK_BYTES` in one run of a graph."""

    nodes: set[fx.Node]
    """The nodes that read or write one."""
    peak_bytes: int
    """The maximum total size of those that are live at the same time, excluding the graph's inputs."""

    @property
    def segment_bytes(self) -> int:
        """The size of the segment to reserve for them."""
        return max(int(SEGMENT_TO_PEAK_RATIO * self.peak_bytes) + SEGMENT_MARGIN_BYTES, MIN_DEDICATED_SEGMENT_BYTES)


def find_large_activations(graph: Graph, batch_size: int) -> LargeActivations:
    """Return the use of large activations by the FP16 `graph` at `batch_size`."""
    nodes, peak_bytes, live_storages = set(), 0, WeakSet[UntypedStorage]()

    def inspect_node(node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        nonlocal peak_bytes
        operands = cast_arguments(node, args)
        result = call_node(node, operands, kwargs)
        activations = [
            values
            for argument, *values in zip(*map(pytree.tree_leaves, (node.args, args, operands)), strict=False)
            if isinstance(argument, fx.Node) and argument.op != "get_attr"
        ]
        tensors = [leaf for leaf in pytree.tree_leaves((activations, result)) if isinstance(leaf, Tensor)]
        if any(tensor.nbytes > MAX_SMALL_BLOCK_BYTES for tensor in tensors):
            nodes.add(node)
            new_storages = {*list_storages(tensors)} - {*list_storages(args)}
            live_storages.update(storage for storage in new_storages if storage.nbytes() > MAX_SMALL_BLOCK_BYTES)
            peak_bytes = max(peak_bytes, sum(storage.nbytes() for storage in live_storages))
        return result

    graph.run_on_meta_tensors(batch_size, inspect_node)
    return LargeActivations(nodes, peak_bytes)


def reserve_segment(byte_count: int, device: torch.device) -> None:
    """Add one free segment of `byte_count` bytes to the current stream's pool on `device`."""
    torch.empty(byte_count, dtype=torch.uint8, device=device)
