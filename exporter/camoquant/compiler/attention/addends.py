"""Conversion of the addends of attention scores to the operands of an attention op."""

import math
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from camoquant.compiler.attention.elementwise import is_kept_in_float32
from camoquant.compiler.attention.scores import ABSORBING_ADDEND, MAX_FILL_VALUE, Addend
from camoquant.compiler.attention.static_values import EXAMPLE_BATCH_SIZE, StaticValues
from camoquant.compiler.factored_layouts import iterate_source_layouts
from camoquant.compiler.rewriter import EXAMPLE_BATCH_SIZES, GraphRewriter, is_call_to, skip_reshapes
from camoquant.compiler.strided_views import RESHAPE_OPS
from camoquant.ir.analysis.ranges import MAX_SAFE_MAGNITUDE
from camoquant.ir.schemas.op_schema import OpSchema
from camoquant.ir.schemas.operators.attention import (
    BIASED_TOKEN_ATTENTION,
    GRID_BIAS_TOKEN_ATTENTION,
    MASKED_TOKEN_ATTENTION,
    TOKEN_ATTENTION,
)

aten = torch.ops.aten
SEPARATION_TOLERANCE = 1e-5
"""The absolute and relative error of a bias plus a mask, which covers the FP32 rounding of their sum."""


class ScoreShape(NamedTuple):
    """The shape of the scores at the example batch size."""

    sequence_count: int
    head_count: int
    query_count: int
    key_count: int


class AddendPlan(NamedTuple):
    """An attention op that adds the addends, and a function that inserts and returns its operands for them."""

    op: OpSchema
    insert_operands: Callable[[], dict[str, Any]]


class AddendPlanner:
    """Selects the attention op for a list of addends. Planning does not change the graph."""

    def __init__(self, rewriter: GraphRewriter, static_values: StaticValues) -> None:
        self._rewriter, self._static_values = rewriter, static_values
        # With shared constants, the layers that share a mask also share its conversion.
        self._insert_scalar = cache(lambda value: rewriter.insert_constant(torch.tensor(value)))

    def plan_addends(self, addends: Sequence[Addend], shape: ScoreShape, *, is_causal: bool) -> AddendPlan | None:
        """Return the plan for `addends` on scores of `shape`, plus a causal mask if `is_causal`, or None."""
        table = torch.full((1, 1, *shape[2:]), -math.inf).triu(1) if is_causal else torch.zeros(1, 1, 1, 1)
        for addend in addends:
            if addend.node in self._static_values:
                if (values := self._evaluate_addend(addend, shape)) is None:
                    return None
                table = table + values
        dynamic_addends = [addend for addend in addends if addend.node not in self._static_values]
        if not dynamic_addends:
            return _plan_constant_tables(table, shape) if table.any() else AddendPlan(TOKEN_ATTENTION, dict)
        if not table.any() and (plan := self._plan_grid_bias(dynamic_addends, shape)):
            return plan
        if len(table) > 1 or not all(map(self._has_batch_axis, dynamic_addends)) or _has_ambiguous_fill(addends, table):
            return None

        def insert_operands() -> dict[str, Any]:
            terms: list[Any] = [self._insert_dynamic_addend(addend, shape) for addend in dynamic_addends]
            terms += [table] if table.any() else []
            return {"score_addend": reduce(lambda *pair: self._rewriter.insert_call(aten.add.Tensor, *pair), terms)}

        return AddendPlan(MASKED_TOKEN_ATTENTION, insert_operands)

    def _evaluate_addend(self, addend: Addend, shape: ScoreShape) -> Tensor | None:
        """Return a static `addend`, broadcastable to [windows, heads, queries, keys], or None if images differ."""

        def evaluate_images(batch_size: int) -> Tensor:
            values = self._static_values.evaluate_node(addend.node, batch_size=batch_size)
            values = values.expand(addend.score_shape[0] * batch_size // EXAMPLE_BATCH_SIZE, *addend.score_shape[1:])
            return _collapse_equal_axes(values.reshape(batch_size, -1, *shape[1:]))

        # In window-major order, a periodic mask can repeat for each image at one batch size, but not at both.
        values, other_values = map(evaluate_images, EXAMPLE_BATCH_SIZES)
        if len(values) > 1 or not torch.equal(values, other_values):
            return None
        return torch.tensor(addend.choices)[values[0].long()] if addend.choices else values[0].float() * addend.factor

    def _has_batch_axis(self, addend: Addend) -> bool:
        node_shape = self._rewriter.get_shape(addend.node)
        return len(node_shape) == len(addend.score_shape) and node_shape[0] == -1

    def _find_compact_source(self, addend: Addend, shape: Sequence[int]) -> tuple[fx.Node, list[int]] | None:
        """Return the node that `addend` broadcasts, and its extents if the scores are viewed in `shape`, or None."""
        for path, layout in iterate_source_layouts(
            self._rewriter, addend.node, lambda node: is_call_to(node, *RESHAPE_OPS, aten.expand.default)
        ):
            if score_layout := layout.expand_axes(addend.score_shape).try_reshape(shape):
                extents = [math.prod(extent for extent, stride in axis if stride) for axis in score_layout.axes]
                if extents[0] == shape[0] and all(extent in (1, shape[axis]) for axis, extent in enumerate(extents)):
                    return path[0], extents
        return None

    def _insert_dynamic_addend(self, addend: Addend, shape: ScoreShape) -> fx.Node:
        """Insert `addend` as float32 of shape [sequences, heads or 1, queries or 1, keys]."""
        rewriter, source = self._rewriter, self._find_compact_source(addend, shape)
        if source is None or source[1][-1] != shape.key_count:
            source = rewriter.insert_call(aten.expand.default, addend.node, [-1, *addend.score_shape[1:]]), list(shape)
        node = rewriter.insert_reshape(source[0], [-1, *source[1][1:]])
        if addend.choices:
            node = rewriter.insert_call(aten.where.self, node, *map(self._insert_scalar, reversed(addend.choices)))
        node = rewriter.insert_call(aten._to_copy.default, node, dtype=torch.float32)
        return node if addend.factor == 1 else rewriter.insert_call(aten.mul.Tensor, node, addend.factor)

    def _plan_grid_bias(self, addends: Sequence[Addend], shape: ScoreShape) -> AddendPlan | None:
        """Return the plan if `addends` are a term for each row of a grid of keys plus one for each column."""
        if any(addend.choices or addend.factor != 1 for addend in addends):
            return None
        if len(addends) == 1 and is_call_to(total := skip_reshapes(addends[0].node), aten.add.Tensor):
            total_shape = tuple(self._rewriter.get_meta_value(total).shape)
            if math.prod(total_shape) == math.prod(shape) and len(total.all_input_nodes) == 2 and not total.kwargs:
                addends = [Addend(term, total_shape) for term in total.all_input_nodes]
        if len(addends) != 2 or any(
            addend.node in self._static_values or is_kept_in_float32(addend.node) for addend in addends
        ):
            return None
        column_count = addends[0].score_shape[-1]
        row_count, remainder = divmod(shape.key_count, column_count)
        if remainder:
            return None
        sources = filter(
            None, (self._find_compact_source(addend, (*shape[:3], row_count, column_count)) for addend in addends)
        )
        nodes_by_shape = {tuple(extents): node for node, extents in sources}
        row_shape, column_shape = (*shape[:3], row_count, 1), (*shape[:3], 1, column_count)
        if len(nodes_by_shape) != 2 or nodes_by_shape.keys() != {row_shape, column_shape}:
            return None
        return AddendPlan(
            GRID_BIAS_TOKEN_ATTENTION,
            lambda: {
                name: self._rewriter.insert_reshape(nodes_by_shape[extents], [-1, *shape[1:3], math.prod(extents[3:])])
                for name, extents in (("row_bias", row_shape), ("column_bias", column_shape))
            },
        )


def _has_ambiguous_fill(addends: Sequence[Addend], table: Tensor) -> bool:
    """Return whether the sum of `addends` can differ from a finite fill among them, for a query with only masked keys.

    The sum is exact if the fill is the last operation, which is the first addend, and nothing else masks a key. `table`
    is the sum of the static addends.
    """
    if not any(ABSORBING_ADDEND in (addend.choices or ()) for addend in addends):
        return False
    has_other_mask = any(addend.choices or is_kept_in_float32(addend.node) for addend in addends[1:])
    return has_other_mask or bool(table.min() < -MAX_SAFE_MAGNITUDE)


def _collapse_equal_axes(tensor: Tensor) -> Tensor:
    """Return `tensor` with the extent 1 on each axis along which its values are equal."""
    for axis in range(tensor.ndim):
        first_slice = tensor.narrow(axis, 0, 1)
        if not tensor.stride(axis) or torch.equal(tensor, first_slice.expand_as(tensor)):
            tensor = first_slice
    return tensor


def _plan_constant_tables(table: Tensor, shape: ScoreShape) -> AddendPlan | None:
    """Split `table`, broadcastable to [windows, heads, queries, keys], into an FP16 bias per head and mask per window.

    The result is None if there is no such split, or if a query has only masked keys.
    """
    if not (table.amax(-1).abs() <= MAX_SAFE_MAGNITUDE).all():
        return None
    table = table.masked_fill(table <= 2 * MAX_FILL_VALUE, -math.inf)
    bias = table.amax(0)
    mask = (table - bias).masked_fill(table.isinf(), -math.inf).amax(1).masked_fill(bias.isinf().all(0), 0)
    if not torch.allclose(bias + mask[:, None], table, rtol=SEPARATION_TOLERANCE, atol=SEPARATION_TOLERANCE):
        return None
    operands = {"score_bias": bias.expand(shape[1:]), "score_mask": mask.expand(-1, *shape[2:])}
    return AddendPlan(BIASED_TOKEN_ATTENTION, lambda: operands)
