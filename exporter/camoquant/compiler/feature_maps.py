"""Helpers for the passes that lower an operator on channels-first feature maps to a channels-last op."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from camoquant.compiler.kernel_limits import is_supported_by_kernel
from camoquant.compiler.rewriter import GraphRewriter, is_call_to
from camoquant.compiler.strided_views import NCHW_TO_NHWC, NHWC_TO_NCHW
from camoquant.ir.operands import get_node_arguments
from camoquant.ir.schemas.op_schema import OpSchema

aten = torch.ops.aten


def is_feature_map(rewriter: GraphRewriter, node: fx.Node) -> bool:
    """Return whether `node` is a float tensor of rank 4, of which only the first extent depends on the batch size."""
    meta_value = rewriter.get_meta_value(node)
    return meta_value.ndim == 4 and meta_value.dtype == torch.float32 and rewriter.is_batch_first(node)


def try_lower_feature_map_op(
    rewriter: GraphRewriter,
    node: fx.Node,
    source: fx.Node,
    op: OpSchema,
    attributes: Mapping[str, Any],
    **constants: Tensor,
) -> bool:
    """Replace a node with to_nchw(op(to_nhwc(source))) if a kernel supports it, and return whether one does.

    Args:
        rewriter: Provides the graph and the insertion point.
        node: The node to replace.
        source: The channels-first input.
        op: The channels-last op.
        attributes: The attributes of `op`.
        **constants: The constant operands of `op`.
    """
    shape = rewriter.get_shape(source)
    if not is_feature_map(rewriter, source) or not is_supported_by_kernel(
        [op], attributes, [shape[axis] for axis in NCHW_TO_NHWC]
    ):
        return False
    operands = {"x": rewriter.insert_call(aten.permute.default, source, NCHW_TO_NHWC), **constants}
    result = rewriter.insert_fused_op([op], operands, attributes)
    rewriter.replace_node(node, rewriter.insert_call(aten.permute.default, result, NHWC_TO_NCHW))
    return True


def expand_to_pair(values: Sequence[int]) -> list[int]:
    """Return (vertical, horizontal) for the argument `values` of an ATen operator, which may hold one for both."""
    return list(values) * (2 // len(values))


def absorb_padding(source: fx.Node, pads: Sequence[int], fill_value: float) -> tuple[fx.Node, list[int]]:
    """Return the input and the pads of a window op, merging an explicit padding of the height and width into them.

    Args:
        source: The channels-first input of the op.
        pads: The op's own padding, as (top, left, bottom, right).
        fill_value: The value that the op's own padding has.
    """
    if is_call_to(source, aten.constant_pad_nd.default):
        arguments = get_node_arguments(source)
        left, right, top, bottom, *other_pads = list(arguments["pad"]) + [0] * 4
        is_static = all(isinstance(pad, int) and pad >= 0 for pad in arguments["pad"])
        if is_static and not any(other_pads) and arguments["value"] == fill_value:
            return arguments["self"], [sum(pair) for pair in zip(pads, (top, left, bottom, right), strict=True)]
    return source, list(pads)
