"""Matching of rotary position embeddings on the queries and keys.

Models spell the rotation with many combinations of slices, concatenations and products. All of them are polynomials of
the input, so the match evaluates the nodes on probe inputs to obtain the table, and on a random input to verify it.
"""

import operator
from typing import NamedTuple

import torch
from torch import Tensor, fx

from camoquant.compiler.attention.elementwise import is_float_cast, is_kept_in_float32
from camoquant.compiler.attention.operands import HEAD_MAJOR, TOKEN_MAJOR, HeadOperand
from camoquant.compiler.attention.static_values import EXAMPLE_BATCH_SIZE, StaticValues
from camoquant.compiler.rewriter import GraphRewriter
from camoquant.ir.allowlist import DATA_MOVEMENT_OPS, get_aten_operators
from camoquant.ir.ops.attention import rotate_heads
from camoquant.ir.schemas.constants import VECTOR_SIZE

POLYNOMIAL_OPS = {
    *DATA_MOVEMENT_OPS,
    *get_aten_operators("add.Tensor div.Scalar mul.Scalar mul.Tensor neg sub.Tensor"),
    operator.getitem,
}
TOLERANCE = 1e-5
"""The absolute error on inputs of unit variance, relative to the largest entry of the table."""
MIN_TABLE_MAGNITUDE, MAX_TABLE_MAGNITUDE = 2**-4, 2.0
"""The range of the largest entry, in which the table is accurate in FP16 and the rotated values keep their range."""


class Rotation(NamedTuple):
    """An operand that is `rotate_heads` of `source`."""

    source: HeadOperand
    table: Tensor
    pair_distance: int


class RotaryMatch(NamedTuple):
    """The operands before their rotation by the same table. The rotated query is also multiplied by `query_factor`."""

    query: HeadOperand
    key: HeadOperand
    table: Tensor
    pair_distance: int
    query_factor: float


def match_rotary_positions(
    rewriter: GraphRewriter, static_values: StaticValues, query: HeadOperand, key: HeadOperand
) -> RotaryMatch | None:
    """Return the match if `query` and `key` are rotated by the same constant table, and otherwise None."""
    if query.shape != key.shape or not (key_rotation := _match_rotation(rewriter, static_values, key)):
        return None
    query_rotation, table = _match_rotation(rewriter, static_values, query), key_rotation.table
    if not query_rotation or query_rotation.pair_distance != key_rotation.pair_distance:
        return None
    if not MIN_TABLE_MAGNITUDE <= table.abs().max() <= MAX_TABLE_MAGNITUDE:
        return None
    query_factor = float(query_rotation.table.abs().max() / table.abs().max())
    if not torch.allclose(query_rotation.table, table * query_factor, rtol=0, atol=TOLERANCE * query_factor):
        return None
    return RotaryMatch(query_rotation.source, key_rotation.source, table, key_rotation.pair_distance, query_factor)


def _find_branch_point(rewriter: GraphRewriter, static_values: StaticValues, node: fx.Node) -> fx.Node | None:
    """Return the last tensor of the size of `node` that all of several polynomial paths to `node` start from."""
    frontier, has_branched = {node}, False
    while frontier:
        frontier.remove(source := max(frontier))
        value = rewriter.get_meta_value(source)
        has_equal_size = isinstance(value, Tensor) and value.numel() == rewriter.get_meta_value(node).numel()
        if has_branched and not frontier and has_equal_size:
            return source
        if is_kept_in_float32(source) or not (source.target in POLYNOMIAL_OPS or is_float_cast(rewriter, source)):
            break
        frontier.update(operand for operand in source.all_input_nodes if operand not in static_values)
        has_branched |= len(frontier) > 1
    return None


def _match_rotation(rewriter: GraphRewriter, static_values: StaticValues, operand: HeadOperand) -> Rotation | None:
    source_node = _find_branch_point(rewriter, static_values, operand.node)
    if source_node is None or rewriter.get_meta_value(source_node).dtype != torch.float32:
        return None
    head_size, source_shape = operand.shape[3], rewriter.get_meta_value(source_node).shape
    pair_distances = [1, *(d for d in range(head_size // 2, 0, -1) if d % VECTOR_SIZE == 0 == head_size % (2 * d))]
    # The first two images hold 1 in the first and in the second channel of each pair. The others are random.
    probe = torch.randn(operand.shape, generator=torch.Generator().manual_seed(0))
    first_images, second_images, *_ = probe.chunk(EXAMPLE_BATCH_SIZE)
    for axis_order in (HEAD_MAJOR, TOKEN_MAJOR):
        for pair_distance in pair_distances:
            is_second = torch.arange(head_size) // pair_distance % 2 == 1
            first_images[:], second_images[:] = ~is_second, is_second
            source_values = {source_node: probe.permute(axis_order).reshape(source_shape)}
            result = static_values.evaluate_node(operand.node, source_values)
            result = result.reshape(operand.stored_shape).permute(operand.axis_order)
            first_response, second_response = result[0, 0], result[len(first_images), 0]
            table = torch.stack(
                [second_response.where(is_second, first_response), first_response.where(is_second, second_response)]
            )
            error = (rotate_heads(probe, table, pair_distance) - result).abs().max()
            if error < TOLERANCE * table.abs().max():
                return Rotation(HeadOperand(source_node, operand.shape, axis_order), table, pair_distance)
    return None
