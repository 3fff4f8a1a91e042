"""The schema of the depthwise convolution of any geometry."""

from dataclasses import replace

from camoquant.ir.schemas.building_blocks import declare_float_output
from camoquant.ir.schemas.op_schema import CheckLevel, Constraint, OpKind, OpSchema, TypeRule
from camoquant.ir.schemas.operators.float_ops import (
    DEPTHWISE_CHANNEL_CONSTRAINT,
    DEPTHWISE_CHANNELS,
    DEPTHWISE_INPUT,
    FILTER_TABLE,
)
from camoquant.ir.schemas.windows import WINDOW_ATTRIBUTES, WINDOW_FIT_CONSTRAINT, WINDOW_OUTPUT_SIZE

DEPTHWISE_CONV = OpSchema(
    name="DepthwiseConv",
    kind=OpKind.TRANSFORM,
    description="Applies a depthwise convolution. The geometry attributes mean what they do in ONNX's Conv.",
    operands=(
        DEPTHWISE_INPUT,
        replace(
            FILTER_TABLE,
            shape="kernel_shape[0] * kernel_shape[1] + 1, maps",
            description="The filter taps in row-major order, then the bias.",
        ),
    ),
    outputs=declare_float_output(f"batch_size, {WINDOW_OUTPUT_SIZE}, maps", type_rule=TypeRule.FLOAT16),
    attributes=(DEPTHWISE_CHANNELS, *WINDOW_ATTRIBUTES),
    constraints=(
        WINDOW_FIT_CONSTRAINT,
        Constraint(
            "max(dilations[0] * (kernel_shape[0] - 1), dilations[1] * (kernel_shape[1] - 1)) < MAX_FILTER_EXTENT",
            "kernel_shape={kernel_shape} with dilations={dilations} must span at most {MAX_FILTER_EXTENT} pixels",
            CheckLevel.KERNELS,
        ),
        Constraint(
            "are_in_range(strides, 1, MAX_FILTER_EXTENT)",
            "strides={strides} must be at most {MAX_FILTER_EXTENT}",
            CheckLevel.KERNELS,
        ),
        DEPTHWISE_CHANNEL_CONSTRAINT,
    ),
)
