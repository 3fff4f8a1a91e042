"""The schema of GroupNorm, which includes InstanceNorm."""

from camoquant.ir.schemas.attributes import Attribute
from camoquant.ir.schemas.building_blocks import CHANNEL_COUNT_RANGE, declare_float_output
from camoquant.ir.schemas.op_schema import Constraint, OpKind, OpSchema, TypeRule
from camoquant.ir.schemas.operators.float_ops import FLOAT16_FEATURE_MAP, NORM

GROUP_NORM = OpSchema(
    name="GroupNorm",
    kind=OpKind.TRANSFORM,
    description="Normalizes each group of consecutive channels over all pixels of an image.",
    operands=(FLOAT16_FEATURE_MAP, *NORM.operands[1:]),
    outputs=declare_float_output(FLOAT16_FEATURE_MAP.shape, type_rule=TypeRule.FLOAT16),
    attributes=(
        Attribute("groups", CHANNEL_COUNT_RANGE, "group_count", "The number of groups.", identifier="group_count"),
        *NORM.attributes,
    ),
    constraints=(
        Constraint("channel_count % groups == 0", "groups={groups} must divide the {channel_count} channels of x"),
    ),
    has_reduction_launch=True,
)
