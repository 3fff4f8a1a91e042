"""The schemas of the float ops that a kernel runs before or after its quantizer or matmul."""

from camoquant.ir.schemas.attributes import Attribute, Float, IntegerList
from camoquant.ir.schemas.building_blocks import CHANNEL_COUNT_RANGE, declare_activation, declare_float_output
from camoquant.ir.schemas.constants import MAX_CHANNEL_COUNT, MAX_EXTENT
from camoquant.ir.schemas.op_schema import CheckLevel, Constraint, Operand, OpKind, OpSchema, TypeRule

_TOKENS = "..., channel_count"
_FEATURE_MAP = "batch_size, height, width, channel_count"
_VECTOR_CONSTRAINT = Constraint(
    "channel_count % VECTOR_SIZE == 0",
    "x has {channel_count} channels, which must be a multiple of {VECTOR_SIZE}",
    CheckLevel.CUDA,
)

NORM = OpSchema(
    name="Norm",
    kind=OpKind.TRANSFORM,
    description="Applies LayerNorm over the last axis.",
    operands=(
        declare_activation(_TOKENS, "The tokens."),
        Operand(
            "norm",
            TypeRule.FLOAT32,
            "2, channel_count",
            "The weight, then the bias.",
            is_constant=True,
            identifier="norm_table",
        ),
    ),
    outputs=declare_float_output(_TOKENS, type_rule=TypeRule.FLOAT16),
    attributes=(Attribute("epsilon", Float(minimum=0), "epsilon", "The term added to the variance."),),
    constraints=(
        _VECTOR_CONSTRAINT,
        Constraint(
            "channel_count <= MAX_WARP_CHANNEL_COUNT",
            "x has {channel_count} channels, which must be at most {MAX_WARP_CHANNEL_COUNT}",
            CheckLevel.CUDA,
        ),
    ),
)

PATCHES = OpSchema(
    name="Patches",
    kind=OpKind.TRANSFORM,
    description="Flattens each patch of a feature map into one token, in row-major order.",
    operands=(declare_activation(_FEATURE_MAP, "The feature map."),),
    outputs=declare_float_output(
        "batch_size, ceil_div(height, patch[0]), ceil_div(width, patch[1]), channel_count * patch[0] * patch[1]",
        type_rule=TypeRule.FLOAT32,
    ),
    attributes=(Attribute("patch", IntegerList(2, 1, MAX_EXTENT), "patch", "The height and width of a patch."),),
    constraints=(
        Constraint(
            "height % patch[0] == 0 and width % patch[1] == 0",
            "patch={patch} must divide the {height} x {width} feature map",
        ),
    ),
)

DEPTHWISE_INPUT = declare_activation("batch_size, height, width, maps", "The feature map.", TypeRule.FLOAT16)
FILTER_TABLE = Operand(
    "taps",
    TypeRule.FLOAT32,
    "FILTER_TABLE_ROWS, maps",
    "The nine filter taps, then the bias.",
    is_constant=True,
    identifier="filter_table",
)
DEPTHWISE_CHANNELS = Attribute(
    "maps", CHANNEL_COUNT_RANGE, "depthwise_channels", "The channel count.", identifier="channel_count"
)
DEPTHWISE_CHANNEL_CONSTRAINT = Constraint(
    "maps % VECTOR_SIZE == 0 and maps <= MAX_DEPTHWISE_CHANNEL_COUNT",
    "maps={maps} must be a multiple of {VECTOR_SIZE} that is at most {MAX_DEPTHWISE_CHANNEL_COUNT}",
    CheckLevel.CUDA,
)

DEPTHWISE = OpSchema(
    name="Depthwise",
    kind=OpKind.TRANSFORM,
    description="Applies a 3 × 3 depthwise convolution with stride 1 and padding 1. After a matmul, it first "
    "rounds that result to float16.",
    operands=(DEPTHWISE_INPUT, FILTER_TABLE),
    outputs=declare_float_output("batch_size, height, width, maps", type_rule=TypeRule.FLOAT16),
    attributes=(DEPTHWISE_CHANNELS,),
    constraints=(
        DEPTHWISE_CHANNEL_CONSTRAINT,
        Constraint(
            "height >= 2 and width >= 2",
            "x is a {height} x {width} feature map, but must be at least 2 x 2",
            CheckLevel.CUDA,
        ),
    ),
)

FLOAT16_FEATURE_MAP = declare_activation(_FEATURE_MAP, "The feature map.", TypeRule.FLOAT16)
OUTPUT_SIZE = Attribute(
    "size",
    IntegerList(2, 1, MAX_CHANNEL_COUNT),
    "output_size",
    "The height and width of the result.",
    identifier="output_size",
)
RESIZED_OUTPUTS = declare_float_output("batch_size, size[0], size[1], channel_count", type_rule=TypeRule.FLOAT16)
RESIZED_ROW_CONSTRAINT = Constraint(
    "size[1] * channel_count <= MAX_ROW_COUNT",
    "size={size} with {channel_count} channels must give at most {MAX_ROW_COUNT} elements per row",
    CheckLevel.CUDA,
)

BILINEAR = OpSchema(
    name="Bilinear",
    kind=OpKind.TRANSFORM,
    description="Resizes a feature map by bilinear interpolation, with half-pixel coordinates.",
    operands=(FLOAT16_FEATURE_MAP,),
    outputs=RESIZED_OUTPUTS,
    attributes=(OUTPUT_SIZE,),
    constraints=(RESIZED_ROW_CONSTRAINT,),
)

ADD = OpSchema(
    name="Add",
    kind=OpKind.TRANSFORM,
    description="Adds a residual to the result of a matmul.",
    operands=(
        declare_activation(_TOKENS, "The result of the matmul."),
        Operand("residual", TypeRule.RESULT, _TOKENS, "The tensor to add."),
    ),
    outputs=declare_float_output(_TOKENS),
    # The ops of a node are configured in order, so only an earlier activation function has set its type.
    native_settings={"activation.precedes_residual": "config.activation.type != Activation::kNone"},
)

GELU_GATE = OpSchema(
    name="GeluGate",
    kind=OpKind.TRANSFORM,
    description="Multiplies the exact GELU of the first half of the channels by the second half.",
    operands=(declare_activation(_TOKENS, "The gate's channels, then the values' channels."),),
    outputs=declare_float_output("..., ceil_div(channel_count, 2)", type_rule=TypeRule.FLOAT16),
    constraints=(
        Constraint("channel_count % 2 == 0", "x has {channel_count} channels, which must be even"),
        Constraint(
            "channel_count % (2 * VECTOR_SIZE) == 0",
            "x has {channel_count} channels, which must be a multiple of {2 * VECTOR_SIZE}",
            CheckLevel.CUDA,
        ),
    ),
    native_settings={"activation.type": "Activation::kGeluGate"},
)


def declare_activation_function(name: str, description: str, enumerator: str) -> OpSchema:
    """Declare a pointwise function that can follow a matmul or a depthwise convolution.

    Args:
        name: The stored name.
        description: Its entry in the operator reference.
        enumerator: Its value of `Activation` in plugins/common/activation_params.h.
    """
    return OpSchema(
        name=name,
        kind=OpKind.ACTIVATION,
        description=description,
        operands=(declare_activation(_TOKENS, "The result of the previous op."),),
        outputs=declare_float_output(_TOKENS),
        native_settings={"activation.type": enumerator},
    )


RELU = declare_activation_function("Relu", "Applies ReLU.", "Activation::kRelu")
GELU = declare_activation_function("Gelu", "Applies the exact (erf) GELU.", "Activation::kGelu")
