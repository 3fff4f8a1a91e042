"""The operands of a pointwise program, which absorb the expansions and channel slices before them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import fx

from camoquant.compiler.pointwise.expressions import Term
from camoquant.compiler.rewriter import GraphRewriter
from camoquant.compiler.strided_views import resolve_view
from camoquant.ir.schemas.constants import MAX_CHANNEL_COUNT, VECTOR_SIZE


class ProgramOperand(NamedTuple):
    """The channels `channel_range` of `node` reshaped to `shape`, in which -1 depends on the batch size."""

    node: fx.Node
    shape: list[int]
    channel_range: range

    @property
    def sliced_shape(self) -> list[int]:
        return [*self.shape[:-1], len(self.channel_range)]

    @property
    def is_aligned(self) -> bool:
        """Whether the channels are whole vectors in rows that the kernels support."""
        limits = (self.channel_range.start, self.channel_range.stop, self.shape[-1])
        return self.shape[-1] <= MAX_CHANNEL_COUNT and all(limit % VECTOR_SIZE == 0 for limit in limits)


def resolve_operands(rewriter: GraphRewriter, leaves: Sequence[Term]) -> dict[Term, ProgramOperand]:
    """Return the operand that each of `leaves`, in the graph of `rewriter`, reads.

    A slice is absorbed if it consists of aligned vectors, or if the slices of its source together cover that source.
    """
    views = {leaf: _resolve_strided_operand(rewriter, leaf) for leaf in leaves}
    operands = {}
    for leaf, view in views.items():
        sibling_views = [other for other in views.values() if view and other and other[:2] == view[:2]]
        read_channels = {channel for other in sibling_views for channel in other.channel_range}
        if view and (view.is_aligned or len(read_channels) == view.shape[-1]):
            operands[leaf] = view
        else:
            shape = rewriter.get_shape(leaf.shaped_node) or [1]
            operands[leaf] = ProgramOperand(leaf.source_node, shape, range(shape[-1]))
    return operands


def _resolve_strided_operand(rewriter: GraphRewriter, leaf: Term) -> ProgramOperand | None:
    """Return `leaf` as a broadcast channel slice of the tensor that it is a view of, or None if it is another view."""
    view = resolve_view(rewriter, leaf.source_node).try_reshape(rewriter.get_meta_value(leaf.shaped_node).shape or [1])
    if view is None:
        return None
    layout, shape = view.layout, rewriter.get_shape(leaf.shaped_node) or [1]
    *leading_sizes, channel_count = sizes = [
        size if stride else 1 for size, stride in zip(layout.shape, layout.stride(), strict=True)
    ]
    pitch, remainder = divmod(view.base_element_count, math.prod(leading_sizes))
    channel_range = range(layout.storage_offset(), layout.storage_offset() + channel_count)
    expected_strides = torch.empty([*leading_sizes, pitch], device="meta").stride()
    leading_shape = [extent if size > 1 else 1 for extent, size in zip(shape[:-1], leading_sizes, strict=True)]
    is_channel_slice = (
        not remainder
        and channel_range.stop <= pitch
        and all(
            size == 1 or actual == expected
            for size, actual, expected in zip(sizes, layout.stride(), expected_strides, strict=True)
        )
        and (-1 in leading_shape) == (-1 in rewriter.get_shape(view.base))
    )
    # A single channel is broadcast only if it is the whole last axis.
    return (
        ProgramOperand(view.base, [*leading_shape, pitch], channel_range)
        if is_channel_slice and (channel_count > 1 or pitch == 1)
        else None
    )
