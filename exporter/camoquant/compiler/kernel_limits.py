"""Whether a node that a fusion pass would create is within the limits of the CUDA kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from camoquant.compiler.rewriter import GraphRewriter, get_ops
from camoquant.ir.operands import get_input
from camoquant.ir.schemas.constants import FAST_PATH_GROUP_LANES, MAX_VECTORS_PER_LANE, VECTOR_SIZE, WARP_SIZE
from camoquant.ir.schemas.fused_schema import FusedSchema
from camoquant.ir.schemas.op_schema import CheckLevel, OpSchema
from camoquant.ir.schemas.validation import find_violation

H100_SM_COUNT = 132
"""A pass fuses two launches if the kernel's heuristic then selects a single one on an H100 at batch size 1."""
FAST_PATH_CHANNEL_COUNTS = frozenset(
    lane_count * vector_count * VECTOR_SIZE
    for lane_count in range(FAST_PATH_GROUP_LANES, WARP_SIZE + 1)
    if lane_count.bit_count() == 1
    for vector_count in range(1, MAX_VECTORS_PER_LANE + 1)
)
"""The channel counts that fill the lanes of an input quantizer exactly."""


def is_supported_by_kernel(ops: Sequence[OpSchema], attributes: Mapping[str, Any], input_shape: Sequence[int]) -> bool:
    """Return whether a kernel runs a fused op, according to the schemas.

    Args:
        ops: The ops to fuse, in execution order.
        attributes: The attributes of all `ops`.
        input_shape: The shape of the first operand, with -1 for each extent that depends on the batch size.
    """
    schema = FusedSchema(tuple(ops))
    shapes = {schema.operand_names[0]: [None if extent == -1 else extent for extent in input_shape]}
    return find_violation(schema, attributes, shapes, CheckLevel.CUDA) is None


def can_merge_nodes(rewriter: GraphRewriter, producer: fx.Node, consumer: fx.Node) -> bool:
    """Return whether a kernel runs the result of `rewriter.merge_nodes(producer, consumer)`."""
    ops, attributes = get_ops(producer) + get_ops(consumer), {**producer.kwargs, **consumer.kwargs}
    return is_supported_by_kernel(ops, attributes, rewriter.get_shape(get_input(producer)))
