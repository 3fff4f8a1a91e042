"""The schemas of the pointwise programs. Two operand counts have a name, so that a short program has a short body."""

from camoquant.ir.schemas.attributes import Attribute, Choice, FloatList, Integer, IntegerList
from camoquant.ir.schemas.building_blocks import CHANNEL_COUNT_RANGE, declare_activation, declare_float_output
from camoquant.ir.schemas.constants import MAX_CHANNEL_COUNT
from camoquant.ir.schemas.op_schema import Constraint, Operand, OpKind, OpSchema, TypeRule
from camoquant.ir.schemas.operators.activation import COEFFICIENT_COUNT, Gate

MAX_OPERAND_COUNT = 4
FUNCTION_COUNT = 2 * MAX_OPERAND_COUNT - 1
"""A program has a function for each operand and for each binary operation."""


def _declare_broadcast_operand(index: int) -> Operand:
    return Operand(
        f"x{index}",
        TypeRule.FLOAT16,
        f"batch_size_{index}, height_{index}, width_{index}, channel_count_{index}",
        f"Operand {index}. An axis of size 1 is broadcast.",
        identifier=f"program_input_{index}",
    )


def _declare_broadcast_constraints(index: int) -> list[Constraint]:
    offset, channel_count = f"channel_offsets[{index}]", f"channel_count_{index}"
    return [
        *(
            Constraint(
                f"{name}_{index} in (1, {name})",
                f"x{index} has {name}={{{name}_{index}}}, but must have 1 or {{{name}}}",
            )
            for name in ("batch_size", "height", "width")
        ),
        Constraint(
            f"{offset} + output_channels <= {channel_count} or ({channel_count} == 1 and {offset} == 0)",
            f"x{index} has {{{channel_count}}} channels, but must have 1 or output_channels={{output_channels}} from "
            f"the offset {{{offset}}}",
        ),
    ]


def _declare_program(max_operand_count: int, description: str) -> OpSchema:
    indices = range(1, max_operand_count)
    return OpSchema(
        name=f"Pointwise{max_operand_count}",
        kind=OpKind.TRANSFORM,
        description=description,
        operands=(
            declare_activation(
                "batch_size, height, width, channel_count_0", "Operand 0, which is not broadcast.", TypeRule.FLOAT16
            ),
            *map(_declare_broadcast_operand, indices),
        ),
        outputs=declare_float_output("batch_size, height, width, output_channels", type_rule=TypeRule.FLOAT16),
        attributes=(
            Attribute("output_channels", CHANNEL_COUNT_RANGE, "program.channel_count", "The result's channel count."),
            Attribute(
                "operand_count",
                Integer(1, max_operand_count),
                "program.operand_count",
                "The number of operands that are read. The exporter repeats `x` for the others.",
            ),
            Attribute(
                "channel_offsets",
                IntegerList(MAX_OPERAND_COUNT, 0, MAX_CHANNEL_COUNT),
                "program.channel_offsets",
                "The first channel that is read from each operand.",
            ),
            Attribute(
                "is_product",
                IntegerList(MAX_OPERAND_COUNT - 1, 0, 1),
                "program.is_product",
                "Whether each binary operation multiplies instead of adding.",
            ),
            Attribute("is_balanced", Choice((0, 1)), "program.is_balanced", "Whether four operands form two pairs."),
            Attribute(
                "gates",
                IntegerList(FUNCTION_COUNT, 0, max(Gate).value),
                "program.gates",
                "The gate of each of `f0` to `f6`: zero (0), a clamp (1), the sigmoid (2) or the normal CDF (3).",
            ),
            Attribute(
                "coefficients",
                FloatList(FUNCTION_COUNT * COEFFICIENT_COUNT),
                "program.coefficients",
                "The nine coefficients of each of `f0` to `f6`, as in `Activation`.",
            ),
        ),
        constraints=(
            Constraint(
                f"is_balanced == 0 or operand_count == {MAX_OPERAND_COUNT}",
                f"is_balanced=1 needs {MAX_OPERAND_COUNT} operands, but operand_count={{operand_count}}",
            ),
            Constraint(
                "channel_offsets[0] + output_channels <= channel_count_0",
                "x has {channel_count_0} channels, but must have output_channels={output_channels} from the offset "
                "{channel_offsets[0]}",
            ),
            *(constraint for index in indices for constraint in _declare_broadcast_constraints(index)),
        ),
    )


POINTWISE2 = _declare_program(
    2,
    "Computes `f0(x)`, or `f2(f0(x) ∘ f1(x1))` with two operands. Each `f` is a parametric function as in "
    "`Activation`, and `∘` is a sum or a product.",
)
POINTWISE4 = _declare_program(
    MAX_OPERAND_COUNT,
    "Continues `Pointwise2`, whose result is `r`: three operands give `f4(r ∘ f3(x2))`, and four give "
    "`f6(f4(r ∘ f3(x2)) ∘ f5(x3))`. With `is_balanced`, `r` and `f5(x3)` trade places.",
)
POINTWISE_SCHEMAS = (POINTWISE2, POINTWISE4)
