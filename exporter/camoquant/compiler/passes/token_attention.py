"""Fusion of attention over tokens into one node, from scaled_dot_product_attention or from matmuls and a softmax."""

import math

import torch
from torch import fx

from camoquant.compiler.attention.addends import AddendPlan, AddendPlanner, ScoreShape
from camoquant.compiler.attention.operands import (
    TOKEN_MAJOR,
    TRANSPOSED,
    HeadOperand,
    infer_head_count,
    insert_head_layout,
    insert_token_major_heads,
)
from camoquant.compiler.attention.rotary import match_rotary_positions
from camoquant.compiler.attention.scores import MATMUL_OPS, AttentionMatch, match_attention
from camoquant.compiler.attention.static_values import EXAMPLE_BATCH_SIZE, StaticValues
from camoquant.compiler.attention_heads import insert_attention_node
from camoquant.compiler.fusion_pass import define_fusion_pass
from camoquant.compiler.kernel_limits import is_supported_by_kernel
from camoquant.compiler.passes.float32_regions import IS_BARRIER_KEY
from camoquant.compiler.rewriter import GraphRewriter
from camoquant.ir.half_precision import KEEPS_FLOAT32_KEY
from camoquant.ir.schemas.operators.attention import ROTARY_TOKEN_ATTENTION, TOKEN_ATTENTION

aten = torch.ops.aten


@define_fusion_pass(is_fp16_only=True)
def fuse_token_attention(rewriter: GraphRewriter) -> None:
    """Fuse each token attention pattern in the graph of `rewriter`.

        Before: scaled_dot_product_attention(q, k, v, mask), or softmax(q @ kᵀ * scale + addends) @ v
        After:  permute(TokenAttention(q, k, v))

    The op is BiasedTokenAttention for constant addends, GridBiasTokenAttention or MaskedTokenAttention for those that
    depend on the input, and RotaryTokenAttention for rotary positions without addends.
    """
    static_values = StaticValues(rewriter)
    planner = AddendPlanner(rewriter, static_values)
    # Unlike visit_nodes, this includes the nodes that are kept in FP32, which may be only because of their mask.
    for node in rewriter.graph.find_calls(aten.scaled_dot_product_attention.default, *MATMUL_OPS):
        if node._erased or not (match := match_attention(rewriter, static_values, node)):
            continue
        if not (operands := _find_head_operands(rewriter, match)):
            continue
        query, key, _ = operands
        shape = ScoreShape(query.shape[0], query.shape[1], query.shape[2], key.shape[2])
        if plan := planner.plan_addends(match.transform.addends, shape, is_causal=match.is_causal):
            _replace_with_attention_node(rewriter, static_values, match, operands, plan)


def _find_head_operands(rewriter: GraphRewriter, match: AttentionMatch) -> list[HeadOperand] | None:
    """Return the query, key and value of `match`, or None if no kernel supports their shapes."""
    nodes = (match.query, match.key, match.value, match.output)
    if not all(_is_float32_batch(rewriter, node) for node in nodes):
        return None
    shapes = [list(rewriter.get_meta_value(node).shape) for node in nodes]
    if match.is_key_transposed:
        shapes[1][-2:] = reversed(shapes[1][-2:])
    # Equal counts exclude broadcasting. The probabilities may have been reshaped between the two matmuls.
    matrix_count, head_size = math.prod(shapes[0][:-2]), shapes[0][-1]
    if (
        shapes[0][:-2] != shapes[1][:-2]
        or shapes[2][:-2] != shapes[3][:-2]
        or any((math.prod(shape[:-2]), shape[-1]) != (matrix_count, head_size) for shape in shapes)
    ):
        return None
    head_factors = match.transform.head_factors
    head_count = infer_head_count(rewriter, match.value) if head_factors is None else len(head_factors)
    attributes = {"heads": head_count, "head_size": head_size, "starts": [0, 0, 0], "scale": match.transform.scale}
    if matrix_count % (head_count * EXAMPLE_BATCH_SIZE) or not is_supported_by_kernel(
        [TOKEN_ATTENTION], attributes, [-1, shapes[0][-2], head_count * head_size]
    ):
        return None
    query, key, value, _ = (
        HeadOperand(node, (matrix_count // head_count, head_count, *shape[-2:]))
        for node, shape in zip(nodes, shapes, strict=True)
    )
    return [query, key._replace(axis_order=TRANSPOSED) if match.is_key_transposed else key, value]


def _is_float32_batch(rewriter: GraphRewriter, node: fx.Node) -> bool:
    """Return whether `node` is a nonempty batch of float32 matrices, of which only the first axis is dynamic."""
    shape = rewriter.get_shape(node)
    is_batch = len(shape) > 2 and shape[0] == -1 and min(shape[1:]) > 0
    return is_batch and rewriter.get_meta_value(node).dtype == torch.float32


def _replace_with_attention_node(
    rewriter: GraphRewriter,
    static_values: StaticValues,
    match: AttentionMatch,
    operands: list[HeadOperand],
    plan: AddendPlan,
) -> None:
    rewriter.insertion_point = output = match.output
    output.meta[KEEPS_FLOAT32_KEY] = False  # The new nodes inherit the flag.
    (query, key, value), op, scale = operands, plan.op, match.transform.scale
    extra_operands, attributes = plan.insert_operands(), {}
    if op == TOKEN_ATTENTION and (rotary := match_rotary_positions(rewriter, static_values, query, key)):
        query, key, op, scale = rotary.query, rotary.key, ROTARY_TOKEN_ATTENTION, scale * rotary.query_factor
        extra_operands, attributes = {"rotary_table": rotary.table}, {"pair_distance": rotary.pair_distance}
    if (head_factors := match.transform.head_factors) is not None:
        scaled_query = rewriter.insert_call(
            aten.mul.Tensor, insert_token_major_heads(rewriter, query), head_factors[:, 0, :1]
        )
        query = HeadOperand(scaled_query, query.shape, TOKEN_MAJOR)
    layouts, factors = zip(
        *(
            insert_head_layout(rewriter, operand, can_fold_scale=can_fold_scale)
            for operand, can_fold_scale in ((query, head_factors is None), (key, True), (value, False))
        ),
        strict=True,
    )
    _, head_count, _, head_size = query.shape
    scale = float(scale * math.prod(factors))
    result = insert_attention_node(
        rewriter, op, layouts, extra_operands, head_count, head_size, scale=scale, **attributes
    )
    result = rewriter.insert_call(aten.permute.default, result, list(TOKEN_MAJOR))
    result = rewriter.insert_reshape(result, rewriter.get_shape(output))
    rewriter.replace_node(output, result)
    for barrier in [user for user in result.users if user.meta.get(IS_BARRIER_KEY)]:
        rewriter.replace_node(barrier, result)
