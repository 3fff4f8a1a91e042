"""Matching of softmax(scale · q @ kᵀ + addends) @ v, as scaled_dot_product_attention or as separate operators."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from camoquant.compiler.attention.elementwise import MULTIPLY_OPS, find_scalar_factor, is_float_cast
from camoquant.compiler.attention.static_values import StaticValues
from camoquant.compiler.rewriter import GraphRewriter, is_call_to
from camoquant.compiler.strided_views import RESHAPE_OPS
from camoquant.ir.analysis.ranges import MAX_MAGNITUDE_KEY, MAX_SAFE_MAGNITUDE, MIN_SAFE_MAGNITUDE
from camoquant.ir.half_precision import KEEPS_FLOAT32_KEY
from camoquant.ir.operands import get_input, get_node_arguments

aten = torch.ops.aten
MATMUL_OPS = (aten.matmul.default, aten.bmm.default)
MAX_FILL_VALUE = -1e4
"""A score that is replaced with at most this value has the probability 0, as it is below `-MAX_SAFE_MAGNITUDE`."""
ABSORBING_ADDEND = -1e20
"""Adding this to a score replaces the score in FP32, as `masked_fill` does."""


class Addend(NamedTuple):
    """A term that is added to the scaled scores: `factor · node`, or `choices[node]` if `node` is boolean."""

    node: fx.Node
    score_shape: tuple[int, ...]
    """The shape that the scores have where `node` is broadcast to them, at the example batch size."""
    factor: float = 1.0
    choices: tuple[float, float] | None = None
    """The values for False and for True."""


@dataclass(frozen=True)
class ScoreTransform:
    """The function from the dot products to the softmax's input: products · scale · head_factors + sum(addends)."""

    scale: float = 1.0
    head_factors: Tensor | None = None
    """Broadcast to [heads, queries, keys]."""
    addends: tuple[Addend, ...] = ()

    def append_addend(self, addend: Addend) -> "ScoreTransform":
        """Return the transform with `addend` as a further term."""
        return replace(self, addends=(*self.addends, addend))


class AttentionMatch(NamedTuple):
    """An attention pattern. The operands and `output` have the shape [..., tokens, head size]."""

    output: fx.Node
    query: fx.Node
    key: fx.Node
    value: fx.Node
    transform: ScoreTransform
    is_key_transposed: bool = False
    """Whether the last two axes of `key` are swapped."""
    is_causal: bool = False


def match_attention(rewriter: GraphRewriter, static_values: StaticValues, node: fx.Node) -> AttentionMatch | None:
    """Return the attention pattern that ends at `node`, a matmul or scaled_dot_product_attention, or None.

    The scores and their addends may be kept in FP32, as a mask of -1e9 causes, because the kernels compute them in
    FP32. The operands, the dot products and the output must be safe in FP16.
    """
    if node.target in MATMUL_OPS:
        return _match_separate_operators(rewriter, static_values, node)
    arguments = get_node_arguments(node)
    operands = [arguments[name] for name in ("query", "key", "value")]
    if node.meta.get(KEEPS_FLOAT32_KEY) and (
        any(operand.meta.get(KEEPS_FLOAT32_KEY) for operand in operands)
        or node.meta.get(MAX_MAGNITUDE_KEY, 0.0) < MIN_SAFE_MAGNITUDE
    ):
        return None
    query_shape, key_shape = (rewriter.get_meta_value(operand).shape for operand in operands[:2])
    transform = ScoreTransform(max(query_shape[-1], 1) ** -0.5 if arguments["scale"] is None else arguments["scale"])
    output, mask = _match_empty_row_guard(static_values, node) or (node, arguments["attn_mask"])
    if mask is not None:
        choices = (-math.inf, 0.0) if rewriter.get_meta_value(mask).dtype == torch.bool else None
        transform = transform.append_addend(Addend(mask, (*query_shape[:-1], key_shape[-2]), choices=choices))
    return AttentionMatch(output, operands[0], operands[1], operands[2], transform, is_causal=arguments["is_causal"])


def _match_empty_row_guard(static_values: StaticValues, node: Any) -> tuple[fx.Node, fx.Node] | None:
    """Match the nodes that capture's `zero_masked_rows` adds around `node`. The ops for run-time masks need none.

    Returns:
        The guarded output and the original mask, or None.
    """
    guarded_mask, output = get_node_arguments(node)["attn_mask"], next(iter(node.users))
    if guarded_mask in static_values or len(node.users) > 1 or not is_call_to(output, aten.where.self):
        return None
    has_keys, selected_output, empty_row_value = output.args
    if selected_output is not node or static_values.find_scalar(empty_row_value) != 0:
        return None
    if not is_call_to(has_keys, aten.gt.Scalar) or has_keys.args[1] != 0:
        return None
    maximum = get_input(has_keys)
    if not is_call_to(maximum, aten.amax.default) or maximum.args[1:] != ([-1], True):
        return None
    if not is_call_to(get_input(maximum), aten._to_copy.default):
        return None
    is_unmasked = get_input(get_input(maximum))
    if is_call_to(guarded_mask, aten.where.self):
        condition, mask, _ = guarded_mask.args
        is_match = condition is has_keys and is_call_to(is_unmasked, aten.ne.Scalar)
        return (output, mask) if is_match and is_unmasked.args == (mask, -math.inf) else None
    if is_call_to(guarded_mask, aten.bitwise_or.Tensor, aten.logical_or.default):
        mask, is_empty = guarded_mask.args
        is_match = mask is is_unmasked and is_call_to(is_empty, aten.bitwise_not.default, aten.logical_not.default)
        return (output, mask) if is_match and get_input(is_empty) is has_keys else None
    return None


def _match_separate_operators(
    rewriter: GraphRewriter, static_values: StaticValues, output: Any
) -> AttentionMatch | None:
    probabilities, value = output.args
    score_shape, node = rewriter.get_shape(probabilities), probabilities
    while len(node.users) == 1 and (_is_reshape(rewriter, node) or is_float_cast(rewriter, node)):
        node = get_input(node)
    if (
        output.meta.get(KEEPS_FLOAT32_KEY)
        or not is_call_to(node, aten.softmax.int)
        or len(node.users) > 1
        or get_node_arguments(node)["dim"] not in (-1, len(rewriter.get_shape(node)) - 1)
        or rewriter.get_shape(node)[-1:] != score_shape[-1:]
        or not (scores := _match_scores(rewriter, static_values, get_input(node), ScoreTransform()))
    ):
        return None
    products, transform = scores
    if (
        products.meta.get(KEEPS_FLOAT32_KEY)
        or products.meta.get(MAX_MAGNITUDE_KEY, 0.0) * abs(transform.scale) > MAX_SAFE_MAGNITUDE
        or rewriter.get_shape(products)[-2:] != score_shape[-2:]
        or (transform.head_factors is not None and list(transform.head_factors.shape[1:]) != score_shape[-2:])
    ):
        return None
    return AttentionMatch(output, products.args[0], products.args[1], value, transform, is_key_transposed=True)


def _is_reshape(rewriter: GraphRewriter, node: fx.Node) -> bool:
    return is_call_to(node, *RESHAPE_OPS, aten.expand.default) and _has_equal_size(rewriter, node, get_input(node))


def _has_equal_size(rewriter: GraphRewriter, node: fx.Node, source: Any) -> bool:
    source_value = rewriter.get_meta_value(source) if isinstance(source, fx.Node) else None
    return isinstance(source_value, Tensor) and source_value.numel() == rewriter.get_meta_value(node).numel()


def _match_scores(
    rewriter: GraphRewriter, static_values: StaticValues, node: Any, transform: ScoreTransform
) -> tuple[Any, ScoreTransform] | None:
    """Return the matmul that `node` is computed from and the complete transform. `transform` applies to `node`."""
    if node.op != "call_function" or len(node.users) > 1 or not rewriter.is_batch_first(node):
        return None
    if node.target in MATMUL_OPS:
        return node, transform
    for source, source_transform in _list_score_sources(rewriter, static_values, node, transform):
        if _has_equal_size(rewriter, node, source) and (
            match := _match_scores(rewriter, static_values, source, source_transform)
        ):
            return match
    return None


def _list_score_sources(
    rewriter: GraphRewriter, static_values: StaticValues, node: Any, transform: ScoreTransform
) -> list[tuple[Any, ScoreTransform]]:
    """Return each operand of `node` that can be the scores, with the transform that then applies to that operand."""
    if _is_reshape(rewriter, node):
        return [(get_input(node), transform)]
    if factor := find_scalar_factor(rewriter, node):
        return [(get_input(node), replace(transform, scale=transform.scale * factor))]
    if transform.head_factors is not None or not is_call_to(node, *MULTIPLY_OPS, aten.add.Tensor, aten.where.self):
        return []
    shape, sources = tuple(rewriter.get_meta_value(node).shape), []
    for is_swapped, (source, other) in enumerate((node.args[-2:], node.args[:-3:-1])):
        if node.target == aten.where.self:
            fill_value = (static_values.find_scalar(other) or 0.0) * transform.scale
            if fill_value <= MAX_FILL_VALUE:
                fill_value = ABSORBING_ADDEND if math.isfinite(fill_value) else fill_value
                choices = (0.0, fill_value) if is_swapped else (fill_value, 0.0)
                sources.append((source, transform.append_addend(Addend(node.args[0], shape, choices=choices))))
        elif node.target == aten.add.Tensor:
            if not node.kwargs and isinstance(other, fx.Node) and rewriter.get_meta_value(other).is_floating_point():
                sources.append((source, transform.append_addend(Addend(other, shape, transform.scale))))
        elif (factors := rewriter.graph.get_constant(other)) is not None and len(shape) == 4:
            is_per_head = factors.numel() == shape[1] and factors.shape[-3:] == (shape[1], 1, 1)
            if is_per_head and 0 < (max_factor := float(factors.abs().max())) < math.inf:
                head_factors = (factors.view(-1, 1, 1) / max_factor).expand(shape[1:])
                sources.append(
                    (source, replace(transform, scale=transform.scale * max_factor, head_factors=head_factors))
                )
    return sources
