"""The schemas of LowBitGemm and LowBitConv."""

from camoquant.ir.schemas.attributes import Attribute, Choice
from camoquant.ir.schemas.building_blocks import CHANNELS, declare_float_output, declare_quantized_rows
from camoquant.ir.schemas.code_packing import PACKED_CHANNELS_CONSTRAINT, PACKING
from camoquant.ir.schemas.op_schema import CheckLevel, Constraint, Operand, OpKind, OpSchema, TypeRule
from camoquant.ir.schemas.windows import WINDOW_ATTRIBUTES, WINDOW_FIT_CONSTRAINT, WINDOW_OUTPUT_SIZE

LEVEL_STRIDE = Attribute(
    "spacing",
    Choice((1, 2)),
    "level_stride",
    "The factor applied to a weight's level. 2 with an odd zero point gives a grid without a zero level.",
    default=1,
    identifier="level_stride",
)
WEIGHT_BITS_CONSTRAINT = Constraint(
    "weight_bits in (2, 3, 4, 8)",
    "the bit width of weights, its last axis, is {weight_bits} but must be 2, 3, 4 or 8",
    CheckLevel.KERNELS,
)
_LEVEL_STRIDE_CONSTRAINT = Constraint(
    "spacing == 1 or weight_bits < 8", "spacing={spacing} must be 1 for {weight_bits}-bit weights"
)


def declare_weight_operands(reduction_size: str = "pad_channel_count(channels)") -> tuple[Operand, ...]:
    """Declare the constants of a matmul. `reduction_size` is an expression for the padded length of a weight row."""
    return (
        Operand(
            "weights",
            TypeRule.INT32,
            f"ceil_div(n, WEIGHT_TILE_N), ceil_div({reduction_size}, WEIGHT_TILE_K), 32, weight_bits",
            "The unsigned weight levels, packed in tiles.",
            is_constant=True,
        ),
        Operand(
            "zero",
            TypeRule.INT32,
            "n",
            "The weight zero point of each output channel.",
            is_constant=True,
            identifier="zero_points",
        ),
        Operand("col_scale", TypeRule.FLOAT32, "n", "The weight scale of each output channel.", is_constant=True),
        Operand("bias", TypeRule.RESULT, "n", "The bias of each output channel.", is_constant=True),
    )


PER_OUTPUT_OPERAND_NAMES = tuple(operand.name for operand in declare_weight_operands())
"""The operands of a matmul whose first axis indexes the output channels, or their tiles for `weights`."""

GEMM = OpSchema(
    name="LowBitGemm",
    torch_name="camoquant::low_bit_gemm",
    kind=OpKind.MATMUL,
    description="Computes `row_scale[m] * col_scale[n] * sum_k(codes[m, k] * (spacing * level[n, k] - zero[n])) + "
    "bias[n]`. The accumulation is exact in int32, and the scaling is in float32.",
    operands=(*declare_quantized_rows("...", has_packing=True), *declare_weight_operands()),
    outputs=declare_float_output("..., n"),
    attributes=(CHANNELS, LEVEL_STRIDE, PACKING),
    constraints=(_LEVEL_STRIDE_CONSTRAINT, PACKED_CHANNELS_CONSTRAINT, WEIGHT_BITS_CONSTRAINT),
)

_CONV_REDUCTION_SIZE = "kernel_shape[0] * kernel_shape[1] * pad_channel_count(channels)"

CONV = OpSchema(
    name="LowBitConv",
    torch_name="camoquant::low_bit_conv",
    kind=OpKind.MATMUL,
    description="Computes a 2-D convolution of a channels-last feature map, with the arithmetic of `LowBitGemm`. All "
    "pixels of an image must share one scale, because only the scale of its first pixel is read.",
    operands=(*declare_quantized_rows("batch_size, height, width"), *declare_weight_operands(_CONV_REDUCTION_SIZE)),
    outputs=declare_float_output(f"batch_size, {WINDOW_OUTPUT_SIZE}, n"),
    attributes=(CHANNELS, *WINDOW_ATTRIBUTES, LEVEL_STRIDE),
    constraints=(
        _LEVEL_STRIDE_CONSTRAINT,
        WINDOW_FIT_CONSTRAINT,
        WEIGHT_BITS_CONSTRAINT,
        Constraint(
            f"{_CONV_REDUCTION_SIZE} <= MAX_CHANNEL_COUNT",
            "kernel_shape={kernel_shape} times channels={channels}, padded, must be at most {MAX_CHANNEL_COUNT}",
            CheckLevel.CUDA,
        ),
    ),
)
