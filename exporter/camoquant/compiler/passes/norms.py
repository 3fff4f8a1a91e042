"""Conversion of LayerNorm to the Norm op, as the prologue of a quantizer or as a separate node."""

from typing import Any

import torch
from torch import fx

from camoquant.compiler.fusion_pass import define_fusion_pass
from camoquant.compiler.kernel_limits import is_supported_by_kernel
from camoquant.compiler.rewriter import (
    GraphRewriter,
    get_operands,
    get_ops,
    has_any_op,
    skip_reshapes,
)
from camoquant.ir.operands import get_input, get_node_arguments
from camoquant.ir.schemas.operators.depthwise_conv import DEPTHWISE_CONV
from camoquant.ir.schemas.operators.float_ops import DEPTHWISE, NORM
from camoquant.ir.schemas.registry import QUANTIZER_SCHEMAS

aten = torch.ops.aten


@define_fusion_pass()
def fuse_norms(rewriter: GraphRewriter) -> None:
    """Fuse each LayerNorm in the graph of `rewriter` into the quantizers that read it.

        Before: layer_norm -> [reshape] -> quantizer
        After:  Norm_<quantizer>

    Each quantizer recomputes the normalization, which costs less than reading the result from memory.
    """
    for node in rewriter.visit_nodes(*QUANTIZER_SCHEMAS):
        norm_node, shape = skip_reshapes(get_input(node)), rewriter.get_shape(get_input(node))
        if not has_any_op(node, DEPTHWISE, DEPTHWISE_CONV) and (
            norm_match := match_layer_norm(rewriter, norm_node, shape)
        ):
            operands, attributes = norm_match
            fused_node = rewriter.insert_fused_op(
                [NORM, *get_ops(node)], get_operands(node) | operands, {**node.kwargs, **attributes}
            )
            rewriter.replace_node(node, fused_node)


@define_fusion_pass(is_fp16_only=True)
def lower_remaining_norms(rewriter: GraphRewriter) -> None:
    """Lower each unfused LayerNorm in the graph of `rewriter` that follows a fused op.

        Before: fused op -> [reshape] -> layer_norm
        After:  fused op -> [reshape] -> Norm

    Other LayerNorms are unchanged, because the runtime can fuse them with the preceding standard operators.
    """
    for node in rewriter.visit_nodes(aten.layer_norm.default):
        if get_ops(skip_reshapes(get_input(node))) and (
            norm_match := match_layer_norm(rewriter, node, rewriter.get_shape(node))
        ):
            rewriter.replace_node(node, rewriter.insert_fused_op([NORM], *norm_match))


def match_layer_norm(
    rewriter: GraphRewriter, norm_node: fx.Node, shape: list[int]
) -> tuple[dict[str, Any], dict[str, float]] | None:
    """Return the operands and attributes of a Norm op that computes `norm_node` in `shape`, or None if unsupported."""
    if norm_node.target != aten.layer_norm.default or shape.count(-1) > 1 or len(shape) < 2:
        return None
    arguments = get_node_arguments(norm_node)
    attributes = {"epsilon": float(arguments["eps"])}
    weight, bias = (
        torch.full(arguments["normalized_shape"], default)
        if arguments[name] is None
        else rewriter.graph.get_constant(arguments[name])
        for name, default in (("weight", 1.0), ("bias", 0.0))
    )
    if (
        weight is None
        or bias is None
        or weight.shape != (shape[-1],)
        or not is_supported_by_kernel([NORM], attributes, shape)
    ):
        return None
    operands = {"x": rewriter.insert_reshape(arguments["input"], shape), "norm": torch.stack([weight, bias])}
    return operands, attributes
