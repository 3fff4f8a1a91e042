"""The schemas of the pooling ops. Their names differ from ONNX's, so that no parser selects its standard importer."""

from dataclasses import replace

from camoquant.ir.schemas.building_blocks import declare_float_output
from camoquant.ir.schemas.op_schema import Constraint, OpKind, OpSchema, TypeRule
from camoquant.ir.schemas.operators.float_ops import FLOAT16_FEATURE_MAP, OUTPUT_SIZE, RESIZED_OUTPUTS
from camoquant.ir.schemas.windows import (
    KERNEL_SHAPE,
    PADS,
    STRIDES,
    WINDOW_ATTRIBUTES,
    WINDOW_FIT_CONSTRAINT,
    WINDOW_OUTPUT_SIZE,
)

WINDOW_MAX = OpSchema(
    name="WindowMax",
    kind=OpKind.TRANSFORM,
    description="Takes the maximum of each window of a feature map, ignoring the padding. A NaN propagates.",
    operands=(FLOAT16_FEATURE_MAP,),
    outputs=declare_float_output(f"batch_size, {WINDOW_OUTPUT_SIZE}, channel_count", type_rule=TypeRule.FLOAT16),
    attributes=WINDOW_ATTRIBUTES,
    constraints=(WINDOW_FIT_CONSTRAINT,),
)

# The output size at stride 1.
_VALID_HEIGHT = "height - (kernel_shape[0] - 1 - pads[0] - pads[2])"
_VALID_WIDTH = "width - (kernel_shape[1] - 1 - pads[1] - pads[3])"

WINDOW_MEAN = OpSchema(
    name="WindowMean",
    kind=OpKind.TRANSFORM,
    description="Takes the mean of each window of a feature map.",
    operands=(FLOAT16_FEATURE_MAP,),
    outputs=declare_float_output(
        f"batch_size, ceil_div({_VALID_HEIGHT}, strides[0]), ceil_div({_VALID_WIDTH}, strides[1]), channel_count",
        type_rule=TypeRule.FLOAT16,
    ),
    attributes=(
        KERNEL_SHAPE,
        STRIDES,
        PADS,
        replace(
            PADS,
            name="counted_pads",
            field="counted_pads",
            description="The part of `pads` that counts as zeros. The rest is excluded from the divisor.",
        ),
    ),
    constraints=(
        Constraint(
            f"{_VALID_HEIGHT} > 0 and {_VALID_WIDTH} > 0",
            "kernel_shape={kernel_shape} must fit in the {height} x {width} feature map with pads={pads}",
        ),
        Constraint(
            "max(pads[0], pads[2]) < kernel_shape[0] and max(pads[1], pads[3]) < kernel_shape[1]",
            "pads={pads} must be less than kernel_shape={kernel_shape}",
        ),
    ),
)

ADAPTIVE_MEAN = OpSchema(
    name="AdaptiveMean",
    kind=OpKind.TRANSFORM,
    description="Applies PyTorch's adaptive average pooling: output row i is the mean of the rows from "
    "`floor(i * height / size[0])` to before `ceil((i + 1) * height / size[0])`, and likewise for the columns.",
    operands=(FLOAT16_FEATURE_MAP,),
    outputs=RESIZED_OUTPUTS,
    attributes=(OUTPUT_SIZE,),
)
