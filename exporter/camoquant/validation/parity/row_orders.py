"""The correspondence between the rows of a matmul in a file and those of its layer in the calibrated graph.

The compiler can move a map of whole rows from after a per-token layer to before its quantizer. The comparison moves it
back: the quantizer is compared on the map's input, and the file's table is applied to the layer's surrogate. An
incorrect table then changes the next fingerprint.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from camoquant.ir.ops.row_maps import gather_rows
from camoquant.validation.parity.fingerprints import compute_fingerprint


class RowOrder(NamedTuple):
    """One interpretation of the input of a quantizer in the file."""

    fingerprint: Tensor
    """Of the tensor that corresponds to the quantizer's input in the calibrated graph."""
    row_count: int
    """Of that tensor."""
    row_indices: Tensor | None
    """The index in that tensor of each row that the file quantizes, or None if the file quantizes the tensor itself."""

    @classmethod
    def from_input(cls, tensor: Tensor, row_indices: Tensor | None = None) -> Self:
        """Return the interpretation in which the calibrated graph quantizes `tensor`, and the file `row_indices`."""
        return cls(compute_fingerprint(tensor), tensor.shape[:-1].numel(), row_indices)

    def count_directory_rows(self, shape: torch.Size) -> int:
        """Return the layer's output row count in the calibrated graph, given its output `shape` in the file."""
        return shape[:-1].numel() if self.row_indices is None else self.row_count

    def select_rows(self, rows: Tensor) -> Tensor:
        """Return the layer's output `rows` of the calibrated graph in the file's order."""
        return rows if self.row_indices is None else rows[self.row_indices]


def list_hoisted_row_orders(x: Tensor, row_map: Tensor, attributes: Mapping[str, Any]) -> list[RowOrder]:
    """Return the interpretation of a GatherRows op as a hoisted map, or nothing if it does not commute with a layer.

    Args:
        x: The op's input.
        row_map: Its table.
        attributes: Its attributes.
    """
    if attributes["segments"] > 1 or row_map.min() < 0:
        return []
    indices = torch.arange(x.shape[:-1].numel()).view(*x.shape[:-1], 1)
    return [RowOrder.from_input(x, gather_rows(indices, row_map, **attributes).flatten())]
