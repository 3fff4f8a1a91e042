"""The schema of the sampling step of a deformable convolution."""

from camoquant.ir.schemas.building_blocks import declare_float_output
from camoquant.ir.schemas.op_schema import CheckLevel, Constraint, Operand, OpKind, OpSchema, TypeRule
from camoquant.ir.schemas.operators.float_ops import FLOAT16_FEATURE_MAP
from camoquant.ir.schemas.windows import (
    WINDOW_ATTRIBUTES,
    WINDOW_FIT_CONSTRAINT,
    WINDOW_OUTPUT_HEIGHT,
    WINDOW_OUTPUT_WIDTH,
)

_TAP_COUNT = "kernel_shape[0] * kernel_shape[1]"

DEFORMABLE_PATCHES = OpSchema(
    name="DeformablePatches",
    kind=OpKind.TRANSFORM,
    description="Samples a feature map bilinearly at the displaced filter taps of each output pixel, and concatenates "
    "the taps in row-major order. Pixels outside the feature map are zero, and an offset that is not finite gives NaN. "
    "The geometry attributes mean what they do in ONNX's Conv.",
    operands=(
        FLOAT16_FEATURE_MAP,
        Operand(
            "tap_offsets",
            TypeRule.FLOAT16,
            f"batch_size, output_height, output_width, 2 * {_TAP_COUNT}",
            "The vertical and the horizontal displacement of each tap, in pixels.",
        ),
    ),
    outputs=declare_float_output(
        f"batch_size, output_height, output_width, channel_count * {_TAP_COUNT}", type_rule=TypeRule.FLOAT16
    ),
    attributes=WINDOW_ATTRIBUTES,
    constraints=(
        WINDOW_FIT_CONSTRAINT,
        *(
            Constraint(f"{name} == {extent}", f"tap_offsets has {name}={{{name}}}, but must have {{{extent}}}")
            for name, extent in (("output_height", WINDOW_OUTPUT_HEIGHT), ("output_width", WINDOW_OUTPUT_WIDTH))
        ),
        Constraint(
            f"{_TAP_COUNT} <= MAX_CHANNEL_COUNT // channel_count",
            "kernel_shape={kernel_shape} with {channel_count} channels must give at most {MAX_CHANNEL_COUNT} channels",
            CheckLevel.KERNELS,
        ),
        Constraint(
            "channel_count % VECTOR_SIZE == 0",
            "x has {channel_count} channels, but must have a multiple of {VECTOR_SIZE}",
            CheckLevel.CUDA,
        ),
    ),
)
