"""The schema of ScatterRows."""

from camoquant.ir.schemas.building_blocks import declare_activation, declare_float_output
from camoquant.ir.schemas.op_schema import Constraint, Operand, OpKind, OpSchema, TypeRule

_FEATURE_MAP = "batch_size, height, width, channel_count"

SCATTER_ROWS = OpSchema(
    name="ScatterRows",
    kind=OpKind.TRANSFORM,
    description="Permutes the rows of each image of the result of `LowBitBandGemm`.",
    operands=(
        declare_activation(_FEATURE_MAP, "The result of the matmul."),
        Operand(
            "row_destinations",
            TypeRule.INT32,
            "row_count",
            "For each row of an image of `x`, its index in the result. It must be a permutation.",
            is_constant=True,
        ),
    ),
    outputs=declare_float_output(_FEATURE_MAP),
    constraints=(
        Constraint(
            "row_count == height * width",
            "row_destinations has {row_count} elements, but x is a {height} x {width} feature map",
        ),
    ),
)
