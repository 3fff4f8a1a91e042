"""Fusion of a GELU gate into the preceding depthwise convolution."""

from typing import Any

import torch
from torch import fx

from camoquant.compiler.fusion_pass import define_fusion_pass
from camoquant.compiler.kernel_limits import is_supported_by_kernel
from camoquant.compiler.rewriter import (
    GraphRewriter,
    get_operands,
    get_ops,
    is_call_to,
    skip_reshapes,
)
from camoquant.compiler.strided_views import resolve_view
from camoquant.ir.operands import get_input, get_node_arguments
from camoquant.ir.schemas.operators.float_ops import DEPTHWISE, GELU_GATE

aten = torch.ops.aten


@define_fusion_pass()
def fuse_gates(rewriter: GraphRewriter) -> None:
    """Fuse each GELU gate in the graph of `rewriter` into the preceding Depthwise node.

    Before: y = Depthwise(x); gelu(y[..., :channels // 2]) * y[..., channels // 2:]
    After:  Depthwise_GeluGate(x)
    """
    for node in rewriter.visit_nodes(aten.mul.Tensor):
        depthwise_node = _match_gelu_gate(rewriter, *node.args) or _match_gelu_gate(rewriter, *node.args[::-1])
        if depthwise_node:
            fused_node = rewriter.insert_fused_op(
                [DEPTHWISE, GELU_GATE], get_operands(depthwise_node), depthwise_node.kwargs, depthwise_node
            )
            rewriter.replace_node(node, rewriter.insert_reshape(fused_node, rewriter.get_shape(node)))


def _match_gelu_gate(rewriter: GraphRewriter, gate: Any, values: Any) -> fx.Node | None:
    """Return the Depthwise node if `gate` is the GELU of its first channel half and `values` is its second half."""
    if not is_call_to(gate, aten.gelu.default) or get_node_arguments(gate)["approximate"] != "none":
        return None
    slice_arguments = [
        get_node_arguments(slice_node)
        for slice_node in (get_input(gate), values)
        if is_call_to(slice_node, aten.slice.Tensor)
    ]
    if len(slice_arguments) < 2 or (slice_source := slice_arguments[0]["self"]) is not slice_arguments[1]["self"]:
        return None
    depthwise_node = skip_reshapes(slice_source)
    *leading_shape, channel_count = rewriter.get_shape(gate)
    if (
        get_ops(depthwise_node) != (DEPTHWISE,)
        or depthwise_node.kwargs["maps"] != 2 * channel_count
        or not is_supported_by_kernel([DEPTHWISE, GELU_GATE], depthwise_node.kwargs, rewriter.get_shape(depthwise_node))
    ):
        return None
    views = [resolve_view(rewriter, slice_node).layout for slice_node in (get_input(gate), values)]
    is_split_in_half = [(view.storage_offset(), view.stride(-1)) for view in views] == [(0, 1), (channel_count, 1)]
    actual_shapes = [rewriter.get_shape(slice_source), rewriter.get_shape(values)]
    has_matching_shapes = actual_shapes == [[*leading_shape, 2 * channel_count], [*leading_shape, channel_count]]
    return (
        depthwise_node if is_split_in_half and has_matching_shapes and rewriter.is_batch_first(slice_source) else None
    )
