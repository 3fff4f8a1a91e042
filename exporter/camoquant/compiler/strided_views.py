"""Resolution of reshapes, permutes and slices to strided views, so that equivalent sequences match one pattern."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from camoquant.compiler.rewriter import GraphRewriter
from camoquant.ir.graph import call_node
from camoquant.ir.operands import get_input, get_node_arguments

aten = torch.ops.aten
RESHAPE_OPS = (aten.reshape.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default)
VIEW_OPS = (*RESHAPE_OPS, aten.permute.default, aten.slice.Tensor, aten.select.int, aten.expand.default)
NHWC_TO_NCHW, NCHW_TO_NHWC = [0, 3, 1, 2], [0, 2, 3, 1]


class StridedView(NamedTuple):
    """A tensor expressed as a strided view of the result of the node `base`."""

    base: fx.Node
    layout: Tensor
    """A meta tensor whose strides and storage offset locate the view's elements in a contiguous `base`."""
    base_element_count: int

    def is_reshape_of_base(self, *permutation: int) -> bool:
        """Return whether the view is a reshape of `base`, after applying `permutation` to its axes if provided."""
        layout = self.layout.permute(permutation) if permutation else self.layout
        return layout.is_contiguous() and layout.numel() == self.base_element_count

    def try_reshape(self, shape: Sequence[int]) -> "StridedView | None":
        """Return the view reshaped to `shape`, or None if that requires a copy."""
        try:
            return self._replace(layout=self.layout.view(shape))
        except RuntimeError:
            return None

    def transpose_axes(self, first_axis: int, second_axis: int) -> "StridedView":
        """Return the view with `first_axis` and `second_axis` swapped."""
        return self._replace(layout=self.layout.transpose(first_axis, second_axis))


def is_full_slice(node: fx.Node) -> bool:
    """Return whether `node` is a slice that keeps every element at any size, as the first index of `x[:, ::2]` is."""
    if node.target != aten.slice.Tensor:
        return False
    arguments = get_node_arguments(node)
    is_open_ended = arguments["end"] in (None, torch.iinfo(torch.int64).max)
    return is_open_ended and not arguments["start"] and arguments["step"] == 1


def resolve_view(rewriter: GraphRewriter, node: Any) -> StridedView:
    """Return `node` as a view of the earliest node in the graph of `rewriter` that it can alias without a copy."""
    meta_value = rewriter.get_meta_value(node)
    if node.target in VIEW_OPS:
        source_view = resolve_view(rewriter, get_input(node))
        if node.target not in RESHAPE_OPS:
            args, kwargs = fx.map_arg(
                (node.args, node.kwargs),
                lambda operand: source_view.layout if operand is get_input(node) else rewriter.get_meta_value(operand),
            )
            return source_view._replace(layout=call_node(node, args, kwargs))
        if view := source_view.try_reshape(meta_value.shape):
            return view
    return StridedView(node, meta_value.new_empty(meta_value.shape), meta_value.numel())
