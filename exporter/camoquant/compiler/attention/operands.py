"""Conversion of a query, key or value to the [sequences, tokens, channels] layout that the attention ops read."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from camoquant.compiler.attention.elementwise import find_scalar_factor, is_kept_in_float32
from camoquant.compiler.attention.static_values import EXAMPLE_BATCH_SIZE
from camoquant.compiler.attention_heads import HeadLayout, find_head_layout
from camoquant.compiler.factored_layouts import FactoredLayout, iterate_source_layouts
from camoquant.compiler.rewriter import GraphRewriter, is_call_to
from camoquant.compiler.strided_views import VIEW_OPS, StridedView
from camoquant.ir.allowlist import POINTWISE_OPS, get_aten_operators
from camoquant.ir.operands import get_input, get_node_arguments

aten = torch.ops.aten
HEAD_MAJOR, TOKEN_MAJOR, TRANSPOSED = (0, 1, 2, 3), (0, 2, 1, 3), (0, 1, 3, 2)
"""Orders of the axes [sequences, heads, tokens, head size]. Each is its own inverse."""
ELEMENTWISE_OPS = (POINTWISE_OPS - {aten.prelu.default}) | get_aten_operators("pow.Tensor_Scalar reciprocal rsqrt sqrt")
REDUCTION_OPS = get_aten_operators("linalg_vector_norm mean.dim sum.dim_IntList")


class HeadOperand(NamedTuple):
    """A query, key or value: the result of `node`, which is a reshape of the axes of `shape` in `axis_order`."""

    node: fx.Node
    shape: tuple[int, ...]
    """[sequences, heads, tokens, head size] at the example batch size."""
    axis_order: tuple[int, ...] = HEAD_MAJOR

    @property
    def stored_shape(self) -> list[int]:
        return [self.shape[axis] for axis in self.axis_order]


def infer_head_count(rewriter: GraphRewriter, value: fx.Node) -> int:
    """Return the head count of `value`, [..., tokens, head size], whose heads may be folded into the batch axis."""
    *leading_shape, _, head_size = rewriter.get_meta_value(value).shape
    if len(leading_shape) > 1:
        return leading_shape[-1]
    for _, layout in iterate_source_layouts(rewriter, value, lambda node: is_call_to(node, *VIEW_OPS)):
        if layout.axes[0][-1].stride == head_size:
            return math.gcd(layout.axes[0][-1].extent, leading_shape[0] // EXAMPLE_BATCH_SIZE)
    return 1


def insert_head_layout(
    rewriter: GraphRewriter, operand: HeadOperand, *, can_fold_scale: bool = False
) -> tuple[HeadLayout, float]:
    """Return a layout of `operand`. Nodes are inserted only if no tensor has the heads in consecutive channels.

    Args:
        rewriter: Provides the graph and the insertion point.
        operand: The tensor to locate.
        can_fold_scale: Whether the layout may precede multiplications by scalars.

    Returns:
        The layout, and the factor that `operand` is larger than the values in it.
    """

    def can_bypass(node: fx.Node) -> bool:
        factor = find_scalar_factor(rewriter, node)
        is_foldable = factor == 1 or (can_fold_scale and factor is not None)
        return (is_call_to(node, *VIEW_OPS) or is_foldable) and not is_kept_in_float32(node)

    head_major_sources = []
    for path, source_layout in iterate_source_layouts(rewriter, operand.node, can_bypass):
        if not (stored_layout := source_layout.try_reshape(operand.stored_shape)):
            continue
        layout = stored_layout.permute_axes(operand.axis_order)
        factor = math.prod(find_scalar_factor(rewriter, node) or 1.0 for node in path[1:])
        if head_layout := _insert_source_layout(rewriter, path[0], operand, layout):
            return head_layout, factor
        if (
            layout == FactoredLayout.from_shape(operand.shape)
            and rewriter.get_meta_value(path[0]).shape == operand.shape
        ):
            head_major_sources.append((HeadOperand(path[0], operand.shape), factor))
    source, factor = head_major_sources[0] if head_major_sources else (operand, 1.0)
    _, head_count, token_count, head_size = operand.shape
    return HeadLayout(
        _insert_transposed_operand(rewriter, source), [-1, token_count, head_count * head_size], 0
    ), factor


def insert_token_major_heads(rewriter: GraphRewriter, operand: HeadOperand) -> fx.Node:
    """Insert `operand` as a tensor of shape [sequences, tokens, heads, head size]."""
    (base, shape, start), _ = insert_head_layout(rewriter, operand)
    _, head_count, token_count, head_size = operand.shape
    if shape[2] > head_count * head_size:
        tokens = rewriter.insert_reshape(base, shape)
        base = rewriter.insert_call(aten.slice.Tensor, tokens, 2, start, start + head_count * head_size)
    return rewriter.insert_reshape(base, [-1, token_count, head_count, head_size])


def _insert_source_layout(
    rewriter: GraphRewriter, source: fx.Node, operand: HeadOperand, layout: FactoredLayout
) -> HeadLayout | None:
    """Return the head layout of `operand`, which has `layout` in `source`, or None if the kernels cannot read it.

    A source of shape [tokens, sequences, channels], as in nn.MultiheadAttention, is transposed.
    """
    if any(len(axis) > 1 for axis in layout.axes):
        return None
    sequence_count, _, token_count, _ = operand.shape
    element_count = rewriter.get_meta_value(source).numel()
    pitch = element_count // (sequence_count * token_count)
    strides = [axis[0].stride if axis else 0 for axis in layout.axes]
    if is_sequence_minor := token_count > 1 and (strides[0], strides[2]) == (pitch, sequence_count * pitch):
        strides[0], strides[2] = token_count * pitch, pitch
    meta_view = torch.empty(element_count, device="meta").as_strided(operand.shape, strides, layout.offset)
    head_layout = find_head_layout(StridedView(source, meta_view, element_count))
    if head_layout and is_sequence_minor:
        tokens = rewriter.insert_reshape(source, [token_count, -1, pitch])
        return head_layout._replace(base=rewriter.insert_call(aten.permute.default, tokens, [1, 0, 2]))
    return head_layout


def _insert_transposed_operand(rewriter: GraphRewriter, operand: HeadOperand) -> fx.Node:
    """Insert `operand` in token-major order.

    The operators that act within a head, such as a query's norm, are moved before the transpose that splits the heads,
    which then cancels.
    """
    node, axis_order = operand.node, operand.axis_order
    if axis_order != HEAD_MAJOR or not _is_head_local(rewriter, node, operand.shape):
        heads = rewriter.insert_reshape(node, [-1, *operand.stored_shape[1:]])
        return rewriter.insert_call(aten.permute.default, heads, [axis_order[axis] for axis in TOKEN_MAJOR])

    @cache
    def convert_node(source: Any) -> fx.Node:
        if (constant := rewriter.graph.get_constant(source)) is not None:
            if constant.ndim <= 1:
                return source
            return rewriter.insert_constant(constant[(None,) * (4 - constant.ndim)].permute(TOKEN_MAJOR))
        if not _is_head_local(rewriter, source, operand.shape):
            shape = tuple(rewriter.get_meta_value(source).shape)
            return insert_token_major_heads(rewriter, HeadOperand(source, shape))
        if source.target == aten.expand.default:
            return rewriter.insert_call(source.target, convert_node(get_input(source)), [-1, -1, -1, operand.shape[3]])
        args, kwargs = fx.map_arg((source.args, source.kwargs), convert_node)
        return rewriter.insert_call(source.target, *args, **kwargs)

    return convert_node(node)


def _is_head_local(rewriter: GraphRewriter, node: Any, shape: Sequence[int]) -> bool:
    """Return whether `node`, with the first three axes of `shape`, computes each head of each token independently."""
    if is_kept_in_float32(node) or not is_call_to(
        node, *ELEMENTWISE_OPS, *REDUCTION_OPS, aten.layer_norm.default, aten.expand.default
    ):
        return False
    arguments = get_node_arguments(node)
    activations = [get_input(node)] if node.target == aten.expand.default else node.all_input_nodes
    values = [rewriter.get_meta_value(source) for source in (node, *activations) if source.op != "get_attr"]
    if not all(
        isinstance(value, Tensor) and value.is_floating_point() and value.shape[:-1] == shape[:3] for value in values
    ):
        return False
    if node.target == aten.expand.default:
        return get_input(node).op != "get_attr" and values[0].shape == shape
    if node.target == aten.layer_norm.default:
        return len(arguments["normalized_shape"]) == 1
    return node.target in ELEMENTWISE_OPS or arguments["dim"] in ([-1], [3])
