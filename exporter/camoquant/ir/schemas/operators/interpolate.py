"""The schema of the bilinear resize whose sampling coordinates do not follow from its input and output sizes."""

from camoquant.ir.schemas.attributes import Attribute, Choice, Float
from camoquant.ir.schemas.op_schema import OpKind, OpSchema
from camoquant.ir.schemas.operators.float_ops import (
    FLOAT16_FEATURE_MAP,
    OUTPUT_SIZE,
    RESIZED_OUTPUTS,
    RESIZED_ROW_CONSTRAINT,
)

INTERPOLATE = OpSchema(
    name="Interpolate",
    kind=OpKind.TRANSFORM,
    description="Resizes a feature map by bilinear interpolation. Output index i samples the input at `i * step` with "
    "`align_corners`, and otherwise at `(i + 0.5) * step - 0.5`. The coordinate is clamped to the feature map.",
    operands=(FLOAT16_FEATURE_MAP,),
    outputs=RESIZED_OUTPUTS,
    attributes=(
        OUTPUT_SIZE,
        Attribute("row_step", Float(minimum=0), "row_step", "The distance between output rows, in input pixels."),
        Attribute("column_step", Float(minimum=0), "column_step", "The same for the columns."),
        Attribute("align_corners", Choice((0, 1)), "align_corners", "Whether output index 0 samples coordinate 0."),
    ),
    constraints=(RESIZED_ROW_CONSTRAINT,),
)
