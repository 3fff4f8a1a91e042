"""The schemas of the attention ops. They read heads in place from [sequences, tokens, channels] tensors."""

from camoquant.ir.schemas.attributes import Attribute, Float, Integer, IntegerList
from camoquant.ir.schemas.building_blocks import CHANNEL_COUNT_RANGE, declare_activation, declare_float_output
from camoquant.ir.schemas.constants import MAX_CHANNEL_COUNT, MAX_TOKEN_HEAD_SIZE
from camoquant.ir.schemas.op_schema import CheckLevel, Constraint, Operand, OpKind, OpSchema, TypeRule

_HEAD_ATTRIBUTES = (
    Attribute("heads", CHANNEL_COUNT_RANGE, "head_count", "The head count.", identifier="head_count"),
    Attribute("head_size", CHANNEL_COUNT_RANGE, "head_size", "The channel count of a head."),
    Attribute(
        "starts",
        IntegerList(3, 0, MAX_CHANNEL_COUNT),
        "channel_offsets",
        "The first channel of the queries, keys and values in their tensors.",
        identifier="channel_offsets",
    ),
)
_SCALE = Attribute("scale", Float(), "scale", "The factor applied to the scores before the softmax.")
_OUTPUTS = declare_float_output("sequence_count, query_count, heads * head_size", type_rule=TypeRule.FLOAT16)


def _declare_head_operands(key_count: str) -> tuple[Operand, ...]:
    return (
        declare_activation("sequence_count, query_count, query_pitch", "Contains the queries.", TypeRule.FLOAT16),
        Operand("key", TypeRule.FLOAT16, f"sequence_count, {key_count}, key_pitch", "Contains the keys."),
        Operand("value", TypeRule.FLOAT16, f"sequence_count, {key_count}, value_pitch", "Contains the values."),
    )


def _declare_head_constraints(index: int, operand_name: str, pitch: str) -> tuple[Constraint, Constraint]:
    return (
        Constraint(
            f"starts[{index}] + heads * head_size <= {pitch}",
            f"heads={{heads}} of head_size={{head_size}} at starts={{starts}} must fit in the {{{pitch}}} channels of "
            f"{operand_name}",
        ),
        Constraint(
            f"starts[{index}] % VECTOR_SIZE == 0 and {pitch} % VECTOR_SIZE == 0",
            f"starts={{starts}} and the {{{pitch}}} channels of {operand_name} must be multiples of {{VECTOR_SIZE}}",
            CheckLevel.KERNELS,
        ),
    )


_HEAD_CONSTRAINTS = (
    *_declare_head_constraints(0, "x", "query_pitch"),
    *_declare_head_constraints(1, "key", "key_pitch"),
    *_declare_head_constraints(2, "value", "value_pitch"),
)
_TOKEN_CONSTRAINTS = (
    *_HEAD_CONSTRAINTS,
    Constraint("key_count > 0", "key has {key_count} tokens, but must have at least 1"),
    Constraint(
        "head_size % VECTOR_SIZE == 0 and head_size <= MAX_TOKEN_HEAD_SIZE",
        "head_size={head_size} must be a multiple of {VECTOR_SIZE} and at most {MAX_TOKEN_HEAD_SIZE}",
        CheckLevel.KERNELS,
    ),
)
_CHANNEL_CONSTRAINTS = (
    *_HEAD_CONSTRAINTS,
    Constraint(
        "head_size == CHANNEL_HEAD_SIZE", "head_size={head_size} must be {CHANNEL_HEAD_SIZE}", CheckLevel.KERNELS
    ),
)

TOKEN_ATTENTION = OpSchema(
    name="TokenAttention",
    kind=OpKind.ATTENTION,
    description="Computes scaled dot-product attention over tokens. The three operands can be the same tensor.",
    operands=_declare_head_operands("key_count"),
    outputs=_OUTPUTS,
    attributes=(*_HEAD_ATTRIBUTES, _SCALE),
    constraints=_TOKEN_CONSTRAINTS,
)

BIASED_TOKEN_ATTENTION = OpSchema(
    name="BiasedTokenAttention",
    kind=OpKind.ATTENTION,
    description="Computes `TokenAttention` with a bias and a mask added to the scaled scores, as in Swin.",
    operands=(
        *TOKEN_ATTENTION.operands,
        Operand(
            "score_bias", TypeRule.FLOAT16, "heads, query_count, key_count", "The bias of each head.", is_constant=True
        ),
        Operand(
            "score_mask",
            TypeRule.FLOAT16,
            "window_count, query_count, key_count",
            "The additive mask. Sequence `i` uses the mask at `i % window_count`.",
            is_constant=True,
        ),
    ),
    outputs=_OUTPUTS,
    attributes=TOKEN_ATTENTION.attributes,
    constraints=(
        *_TOKEN_CONSTRAINTS,
        Constraint("window_count > 0", "score_mask has {window_count} windows, but must have at least 1"),
    ),
)

MASKED_TOKEN_ATTENTION = OpSchema(
    name="MaskedTokenAttention",
    kind=OpKind.ATTENTION,
    description="Computes `TokenAttention` with a tensor that depends on the input added to the scaled scores, such as "
    "a key padding mask. A query whose addends are all -inf outputs zeros.",
    operands=(
        *TOKEN_ATTENTION.operands,
        Operand(
            "score_addend",
            TypeRule.FLOAT32,
            "sequence_count, addend_head_count, addend_query_count, key_count",
            "The additive mask or bias. It is broadcast over the heads and the queries where its extent is 1.",
        ),
    ),
    outputs=_OUTPUTS,
    attributes=TOKEN_ATTENTION.attributes,
    constraints=(
        *_TOKEN_CONSTRAINTS,
        Constraint(
            "addend_head_count == 1 or addend_head_count == heads",
            "score_addend has {addend_head_count} heads, but must have 1 or heads={heads}",
        ),
        Constraint(
            "addend_query_count == 1 or addend_query_count == query_count",
            "score_addend has {addend_query_count} queries, but must have 1 or {query_count}",
        ),
    ),
)

GRID_BIAS_TOKEN_ATTENTION = OpSchema(
    name="GridBiasTokenAttention",
    kind=OpKind.ATTENTION,
    description="Computes `MaskedTokenAttention` for keys on a row-major grid, whose addend is a term for the key's "
    "row plus a term for its column, as with decomposed relative positions.",
    operands=(
        *TOKEN_ATTENTION.operands,
        Operand(
            "row_bias", TypeRule.FLOAT16, "sequence_count, heads, query_count, key_row_count", "The term of each row."
        ),
        Operand(
            "column_bias",
            TypeRule.FLOAT16,
            "sequence_count, heads, query_count, key_column_count",
            "The term of each column.",
        ),
    ),
    outputs=_OUTPUTS,
    attributes=TOKEN_ATTENTION.attributes,
    constraints=(
        *_TOKEN_CONSTRAINTS,
        Constraint(
            "key_row_count * key_column_count == key_count",
            "the {key_row_count} rows of row_bias and the {key_column_count} columns of column_bias must give the "
            "{key_count} tokens of key",
        ),
    ),
)

ROTARY_TOKEN_ATTENTION = OpSchema(
    name="RotaryTokenAttention",
    kind=OpKind.ATTENTION,
    description="Computes `TokenAttention` with rotary positions. Each channel of a query or key becomes itself times "
    "`rotary_table[0]`, plus the other channel of its pair times `rotary_table[1]`.",
    operands=(
        *TOKEN_ATTENTION.operands,
        Operand(
            "rotary_table",
            TypeRule.FLOAT16,
            "2, key_count, head_size",
            "The cosines, then the signed sines. A token that is not rotated has ones and zeros.",
            is_constant=True,
        ),
    ),
    outputs=_OUTPUTS,
    attributes=(
        *TOKEN_ATTENTION.attributes,
        Attribute(
            "pair_distance",
            Integer(1, MAX_TOKEN_HEAD_SIZE // 2),
            "pair_distance",
            "The distance between the channels of a pair: 1 if interleaved, and half of `head_size` if half-split.",
        ),
    ),
    constraints=(
        *_TOKEN_CONSTRAINTS,
        Constraint("query_count == key_count", "x has {query_count} tokens, but must have the {key_count} of key"),
        Constraint(
            "head_size % (2 * pair_distance) == 0",
            "head_size={head_size} must be a multiple of twice pair_distance={pair_distance}",
        ),
        Constraint(
            "pair_distance == 1 or pair_distance % VECTOR_SIZE == 0",
            "pair_distance={pair_distance} must be 1 or a multiple of {VECTOR_SIZE}",
            CheckLevel.KERNELS,
        ),
    ),
)

CHANNEL_ATTENTION = OpSchema(
    name="ChannelAttention",
    kind=OpKind.ATTENTION,
    description="Computes attention over the channels of each head. A score is the cosine similarity of two channels "
    "along the token axis, times the head's temperature.",
    operands=(
        *_declare_head_operands("query_count"),
        Operand(
            "sharpness",
            TypeRule.FLOAT32,
            "heads",
            "The temperature of each head.",
            is_constant=True,
            identifier="temperature",
        ),
    ),
    outputs=_OUTPUTS,
    attributes=_HEAD_ATTRIBUTES,
    constraints=_CHANNEL_CONSTRAINTS,
    has_reduction_launch=True,
)

MASKED_CHANNEL_ATTENTION = OpSchema(
    name="MaskedChannelAttention",
    kind=OpKind.ATTENTION,
    description="Computes `ChannelAttention` with the queries and keys multiplied by a per-token mask.",
    operands=(
        *CHANNEL_ATTENTION.operands,
        Operand("token_mask", TypeRule.FLOAT16, "sequence_count, query_count, 1", "The factor of each token."),
    ),
    outputs=_OUTPUTS,
    attributes=_HEAD_ATTRIBUTES,
    constraints=_CHANNEL_CONSTRAINTS,
    has_reduction_launch=True,
)
