"""The operands and attributes that several schemas share."""

from camoquant.ir.schemas.attributes import Attribute, Choice, Integer
from camoquant.ir.schemas.constants import MAX_CHANNEL_COUNT, MAX_CODE
from camoquant.ir.schemas.op_schema import Operand, TypeRule

CHANNEL_COUNT_RANGE = Integer(1, MAX_CHANNEL_COUNT)

CHANNELS = Attribute("channels", CHANNEL_COUNT_RANGE, "channels", "The input channel count, without padding.")
GROUP = Attribute(
    "group",
    Choice((8, 16, 32, 64, 128, 256)),
    "quantizer.groups.group_size",
    "The number of consecutive channels that share a step size.",
    identifier="group_size",
)
MAX_MULTIPLIER = Attribute(
    "max_multiplier",
    Integer(1, MAX_CODE),
    "quantizer.groups.max_multiplier",
    "The maximum ratio of a group's step size to the shared scale.",
)
SCOPE = Attribute(
    "scope",
    Choice((0, 1, 2)),
    "quantizer.groups.scope",
    "What shares one scale: a token (0), an image (1), or all inputs (2), which then use `fixed_scale`.",
)
STATIC_QUANTIZER_ATTRIBUTES = {SCOPE: "ScaleScope.FIXED", GROUP: "MIN_GROUP_SIZE", MAX_MULTIPLIER: "1"}
"""The implied attributes of a quantizer that computes nothing from its input."""

SMOOTHING_TABLE = Operand(
    "balance",
    TypeRule.FLOAT32,
    "2, channels",
    "The offset that is subtracted from each channel, then the smoothing scale that multiplies it.",
    is_constant=True,
    identifier="smoothing_table",
)


def declare_activation(shape: str, description: str, type_rule: TypeRule = TypeRule.ANY_FLOAT) -> Operand:
    """Declare the float tensor that passes from one op to the next.

    Args:
        shape: Its shape pattern.
        description: Its entry in the operator reference.
        type_rule: The data types that it can have as the input of a node.
    """
    return Operand("x", type_rule, shape, description, identifier="input")


def declare_float_output(
    shape: str, description: str = "The result.", type_rule: TypeRule = TypeRule.RESULT
) -> tuple[Operand]:
    """Declare the outputs of an op that is no quantizer. The parameters are those of `declare_activation`."""
    return (declare_activation(shape, description, type_rule),)


def declare_quantized_rows(leading_shape: str, *, has_packing: bool = False) -> tuple[Operand, Operand]:
    """Declare the outputs of a quantizer, which a matmul reads.

    Args:
        leading_shape: The shape pattern without the channel axis.
        has_packing: Whether the op has the attribute `packing`.
    """
    row_size = "get_code_row_bytes(channels, packing)" if has_packing else "pad_channel_count(channels)"
    return (
        Operand(
            "codes",
            TypeRule.INT8,
            f"{leading_shape}, {row_size}",
            "The quantized activations. The padding is zero.",
        ),
        Operand("row_scale", TypeRule.FLOAT32, f"{leading_shape}, 1", "The scale of each row of codes."),
    )


def declare_quant_table(column_count: str, column_description: str) -> Operand:
    """Declare a table of static quantizers with `column_count` columns, one for each `column_description`."""
    return Operand(
        "levels",
        TypeRule.FLOAT32,
        f"QUANT_TABLE_ROWS, {column_count}",
        f"For each {column_description}: the value at level 0, the inverse step size, the maximum level, "
        "the multiplier, and the code of level 0.",
        is_constant=True,
        identifier="quant_table",
    )
