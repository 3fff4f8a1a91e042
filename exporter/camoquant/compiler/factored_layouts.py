"""Layouts whose axes consist of several strided factors, so that they also describe reshapes that copy.

Folding the heads into the batch axis is such a reshape: [batch · heads, tokens, head size] has no single stride on its
first axis, but the factors (batch, tokens · channels) and (heads, head size).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import fx

from camoquant.compiler.rewriter import GraphRewriter
from camoquant.compiler.strided_views import VIEW_OPS
from camoquant.ir.operands import get_input, get_node_arguments

aten = torch.ops.aten


class Factor(NamedTuple):
    """A strided range. A stride of 0 broadcasts."""

    extent: int
    stride: int


Axis = tuple[Factor, ...]
"""The factors of an axis, outermost first. No factor has the extent 1."""


class FactoredLayout(NamedTuple):
    """The offsets of a tensor's elements in a contiguous base tensor."""

    axes: tuple[Axis, ...]
    offset: int = 0

    @classmethod
    def from_shape(cls, shape: Sequence[int]) -> "FactoredLayout":
        """Return the layout of a contiguous tensor of `shape`."""
        return cls(tuple(_create_axis(extent, math.prod(shape[axis + 1 :])) for axis, extent in enumerate(shape)))

    def try_reshape(self, shape: Sequence[int]) -> "FactoredLayout | None":
        """Return the layout reshaped to `shape`, or None if an axis boundary does not divide a factor."""
        factors: list[Factor] = []
        for factor in (factor for axis in self.axes for factor in axis):
            is_continuation = factors and factors[-1].stride == factor.extent * factor.stride
            factors.append(Factor(factors.pop().extent * factor.extent, factor.stride) if is_continuation else factor)
        axes = []
        for remaining_extent in shape:
            axis: list[Factor] = []
            while remaining_extent > 1:
                extent, stride = factors.pop(0)
                outer_extent = min(extent, remaining_extent)
                if extent % outer_extent or remaining_extent % outer_extent:
                    return None
                axis.append(Factor(outer_extent, stride * extent // outer_extent))
                factors[:0] = _create_axis(extent // outer_extent, stride)
                remaining_extent //= outer_extent
            axes.append(tuple(axis))
        return self._replace(axes=tuple(axes))

    def permute_axes(self, permutation: Sequence[int]) -> "FactoredLayout":
        """Return the layout with its axes in the order of `permutation`."""
        return self._replace(axes=tuple(self.axes[axis] for axis in permutation))

    def expand_axes(self, shape: Sequence[int]) -> "FactoredLayout":
        """Return the layout broadcast to `shape`."""
        axes = ((),) * (len(shape) - len(self.axes)) + self.axes
        return self._replace(
            axes=tuple(axis or _create_axis(extent, 0) for axis, extent in zip(axes, shape, strict=True))
        )

    def try_slice(self, axis: int, indices: range) -> "FactoredLayout | None":
        """Return the layout of `indices` along `axis`, or None if that axis has several factors."""
        if len(self.axes[axis]) > 1:
            return None
        axes, stride = list(self.axes), sum(factor.stride for factor in self.axes[axis])
        axes[axis] = _create_axis(len(indices), stride * indices.step)
        return FactoredLayout(tuple(axes), self.offset + indices.start * stride)


def _create_axis(extent: int, stride: int) -> Axis:
    return (Factor(extent, stride),) if extent > 1 else ()


def iterate_source_layouts(
    rewriter: GraphRewriter, node: fx.Node, can_bypass: Callable[[fx.Node], bool]
) -> Iterator[tuple[list[fx.Node], FactoredLayout]]:
    """Yield the layout of `node` in each node that it is a view of, from the earliest one to `node` itself.

    Args:
        rewriter: Provides the shapes.
        node: A tensor with at least one element.
        can_bypass: Returns whether to continue at the input of a node. That node must be in `VIEW_OPS`, or elementwise.

    Yields:
        The nodes from the source to `node`, and the layout.
    """
    path = [node]
    while can_bypass(path[0]):
        path.insert(0, get_input(path[0]))
    for start, source in enumerate(path):
        layout: FactoredLayout | None = FactoredLayout.from_shape(rewriter.get_meta_value(source).shape)
        for view_node in path[start + 1 :]:
            if layout and view_node.target in VIEW_OPS:
                layout = _apply_view(rewriter, view_node, layout)
        if layout:
            yield path[start:], layout


def _apply_view(rewriter: GraphRewriter, node: fx.Node, layout: FactoredLayout) -> FactoredLayout | None:
    arguments, shape = get_node_arguments(node), rewriter.get_meta_value(node).shape
    if node.target == aten.permute.default:
        return layout.permute_axes(arguments["dims"])
    if node.target == aten.expand.default:
        return layout.expand_axes(shape)
    if node.target not in (aten.slice.Tensor, aten.select.int):
        return layout.try_reshape(shape)
    extent = rewriter.get_shape(get_input(node))[arguments["dim"]]
    if extent == -1 or len(node.all_input_nodes) > 1:
        return None
    if node.target == aten.slice.Tensor:
        return layout.try_slice(
            arguments["dim"], range(extent)[arguments["start"] : arguments["end"] : arguments["step"]]
        )
    sliced_layout = layout.try_slice(arguments["dim"], range(extent)[arguments["index"] :][:1])
    return sliced_layout.try_reshape(shape) if sliced_layout else None
