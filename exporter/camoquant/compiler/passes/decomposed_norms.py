"""Recognition of a LayerNorm that a model writes as means, squares and a root."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from camoquant.compiler.fusion_pass import define_fusion_pass
from camoquant.compiler.rewriter import GraphRewriter, is_call_to
from camoquant.compiler.strided_views import NCHW_TO_NHWC, NHWC_TO_NCHW
from camoquant.ir.half_precision import KEEPS_FLOAT32_KEY
from camoquant.ir.operands import get_input, get_node_arguments

aten = torch.ops.aten


class _Centering(NamedTuple):
    """The operand and the axis of `source - mean(source, axis, keepdim=True)`."""

    source: fx.Node
    axis: int


@define_fusion_pass()
def recompose_layer_norms(rewriter: GraphRewriter) -> None:
    """Replace each decomposed LayerNorm in the graph of `rewriter`, over the last axis or a feature map's channels.

    Before: (x - mean(x)) / sqrt(variance(x) + epsilon) [* weight] [+ bias]
    After:  layer_norm(x), or to_nchw(layer_norm(to_nhwc(x)))
    """
    for node in rewriter.visit_nodes(aten.div.Tensor, aten.mul.Tensor):
        if not (match := _match_normalization(rewriter, node)):
            continue
        (source, axis), epsilon = match
        shape = rewriter.get_shape(source)
        is_channels_first = (len(shape), axis) == (4, 1)
        if shape[axis] == -1 or not (is_channels_first or axis == len(shape) - 1):
            continue
        last_node, weight = _match_channel_constant(rewriter, node, aten.mul.Tensor, axis)
        last_node, bias = _match_channel_constant(rewriter, last_node, aten.add.Tensor, axis)
        if is_channels_first:
            source = rewriter.insert_call(aten.permute.default, source, NCHW_TO_NHWC)
        result = rewriter.insert_call(aten.layer_norm.default, source, [shape[axis]], weight, bias, epsilon)
        if is_channels_first:
            result = rewriter.insert_call(aten.permute.default, result, NHWC_TO_NCHW)
        rewriter.replace_node(last_node, result)


def _match_normalization(rewriter: GraphRewriter, node: Any) -> tuple[_Centering, float] | None:
    """Return the centering and the epsilon if `node` divides a centered tensor by its standard deviation."""
    is_product = node.target == aten.mul.Tensor
    centered, root = node.args[::-1] if is_product and is_call_to(node.args[0], aten.rsqrt.default) else node.args
    if not is_call_to(root, aten.rsqrt.default if is_product else aten.sqrt.default):
        return None
    radicand: Any = get_input(root)
    if not is_call_to(radicand, aten.add.Tensor, aten.add.Scalar) or get_node_arguments(radicand)["alpha"] != 1:
        return None
    variance, epsilon = radicand.args[:2]
    centering = _match_centering(rewriter, centered)
    if not centering or not isinstance(epsilon, int | float) or epsilon < 0:
        return None
    return (centering, float(epsilon)) if _match_variance(rewriter, variance) == centering else None


def _match_centering(rewriter: GraphRewriter, node: Any) -> _Centering | None:
    if not is_call_to(node, aten.sub.Tensor) or get_node_arguments(node)["alpha"] != 1:
        return None
    source, mean = node.args[:2]
    if not is_call_to(mean, aten.mean.dim) or get_input(mean) is not source:
        return None
    return _match_reduction(rewriter, mean)


def _match_variance(rewriter: GraphRewriter, node: Any) -> _Centering | None:
    """Return the centering of which `node` is the biased variance, or None."""
    if is_call_to(node, aten.var.correction, aten.var.dim):
        arguments = get_node_arguments(node)
        is_biased = arguments.get("correction", arguments.get("unbiased")) == 0
        return _match_reduction(rewriter, node) if is_biased else None
    if not is_call_to(node, aten.mean.dim) or not (reduction := _match_reduction(rewriter, node)):
        return None
    square = reduction.source
    is_square = (is_call_to(square, aten.pow.Tensor_Scalar) and square.args[1] == 2) or (
        is_call_to(square, aten.mul.Tensor) and square.args[0] is square.args[1]
    )
    centering = _match_centering(rewriter, get_input(square)) if is_square else None
    return centering if centering and centering.axis == reduction.axis else None


def _match_reduction(rewriter: GraphRewriter, node: fx.Node) -> _Centering | None:
    """Return the operand and the axis of the float reduction `node` if it has one axis, which it keeps."""
    arguments, meta_value = get_node_arguments(node), rewriter.get_meta_value(get_input(node))
    if len(arguments["dim"] or ()) != 1 or not arguments["keepdim"] or meta_value.ndim < 2:
        return None
    is_float32 = meta_value.dtype == rewriter.get_meta_value(node).dtype == torch.float32
    return _Centering(get_input(node), arguments["dim"][0] % meta_value.ndim) if is_float32 else None


def _match_channel_constant(
    rewriter: GraphRewriter, node: fx.Node, target: object, axis: int
) -> tuple[fx.Node, Tensor | None]:
    """Return the only user of `node` and its constant if it applies `target` with a vector along `axis`.

    Otherwise return `node` and None.
    """
    user, *other_users = node.users
    if other_users or user.target != target or user.kwargs or user.meta.get(KEEPS_FLOAT32_KEY):
        return node, None
    constant, shape = rewriter.graph.get_constant(user.args[user.args[0] is node]), rewriter.get_shape(node)
    expected_shape = [extent if index == axis else 1 for index, extent in enumerate(shape)]
    if constant is None or [1] * (len(shape) - constant.ndim) + list(constant.shape) != expected_shape:
        return node, None
    return (user, constant.flatten()) if constant.dtype == torch.float32 else (node, None)
