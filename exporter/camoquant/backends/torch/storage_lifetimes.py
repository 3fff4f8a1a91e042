"""The lifetimes of tensors that are allocated on one CUDA stream and read on another.

PyTorch's allocator reuses a freed block at once, for the stream that allocated it. `Tensor.record_stream` makes that
safe for readers on other streams, but during CUDA graph capture it withholds the block until the capture ends, so
memory grows with the network's depth. Instead, a reference keeps the block allocated until the allocating stream has
waited for the reader, directly or through other streams:

    stream 0   x ─┬─ kv(x) ─┬─ attention          x is released before attention,
    stream 1      └─ q(x) ──┘             next q  and q's result before the next node on stream 1.
"""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage
from torch.utils import _pytree as pytree


class _CrossStreamRead(NamedTuple):
    storage: UntypedStorage
    stream_index: int
    node_count: int
    """The number of nodes on the reading stream, up to and including the reader."""


class StorageRetainer:
    """Keeps each storage alive until its allocating stream is ordered after all of its readers."""

    def __init__(self, stream_count: int) -> None:
        # Vector clocks: `clock[index]` nodes of the stream `index` complete before the stream's next node starts.
        self._stream_clocks = [[0] * stream_count for _ in range(stream_count)]
        self._node_clocks: dict[Hashable, list[int]] = {}
        self._allocating_stream_indices: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        self._pending_reads: list[list[_CrossStreamRead]] = [[] for _ in range(stream_count)]

    def record_waits(self, stream_index: int, nodes: Iterable[Hashable]) -> None:
        """Record that the stream `stream_index` has waited for `nodes`, and release the storages that it may reuse."""
        clock = self._stream_clocks[stream_index]
        for node in nodes:
            clock[:] = map(max, clock, self._node_clocks.get(node, clock))
        self._pending_reads[stream_index] = [
            read for read in self._pending_reads[stream_index] if read.node_count > clock[read.stream_index]
        ]

    def record_node(self, node: Hashable, stream_index: int, operands: Any, result: Any) -> None:
        """Record a node that was enqueued. Storages that no node allocated must outlive this object.

        Args:
            node: The key for `record_waits`.
            stream_index: The stream that runs the node.
            operands: The tensors that the node reads, in any nested containers.
            result: The tensors that the node returns, which are new or are views.
        """
        clock = self._stream_clocks[stream_index]
        clock[stream_index] += 1
        self._node_clocks[node] = clock.copy()
        for storage in list_storages(operands):
            if (allocating_index := self._allocating_stream_indices.get(storage, stream_index)) != stream_index:
                self._pending_reads[allocating_index].append(
                    _CrossStreamRead(storage, stream_index, clock[stream_index])
                )
        for storage in list_storages(result):
            self._allocating_stream_indices.setdefault(storage, stream_index)


def list_storages(values: Any) -> list[UntypedStorage]:
    """Return the storage of each tensor in `values`, which may be nested containers."""
    return [leaf.untyped_storage() for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor)]
