"""The schema of Activation, which computes every common activation function from nine coefficients."""

from enum import IntEnum

from camoquant.ir.schemas.attributes import Attribute, Choice, FloatList
from camoquant.ir.schemas.building_blocks import declare_activation, declare_float_output
from camoquant.ir.schemas.op_schema import OpKind, OpSchema

COEFFICIENT_COUNT = 9


class Gate(IntEnum):
    """The nonlinear part of a parametric function. The values are stored, and match `Gate` in C++."""

    NONE = 0
    CLAMP = 1
    SIGMOID = 2
    NORMAL_CDF = 3


EPILOGUE_GATES = (Gate.CLAMP, Gate.SIGMOID)
"""Each gate enlarges every matmul kernel, and the normal CDF occurs only in GELU, which has its own op."""

ACTIVATION = OpSchema(
    name="Activation",
    kind=OpKind.ACTIVATION,
    description="Applies the parametric function `gate(c[0] + c[1] * x + c[2] * x^3) * (c[5] + c[6] * x) + c[7] + "
    "c[8] * x`, where c is `coefficients`. It covers SiLU, hardswish, clamps, leaky ReLU, sigmoid, hardsigmoid, tanh "
    "and GELU's tanh and sigmoid approximations.",
    operands=(declare_activation("..., channel_count", "The result of the previous op."),),
    outputs=declare_float_output("..., channel_count"),
    attributes=(
        Attribute(
            "gate",
            Choice(tuple(map(int, EPILOGUE_GATES))),
            "activation.gate",
            "A clamp to the range from c[3] to c[4] (1), or the sigmoid (2).",
        ),
        Attribute("coefficients", FloatList(COEFFICIENT_COUNT), "activation.coefficients", "The values c[0] to c[8]."),
    ),
    native_settings={"activation.type": "Activation::kParametric"},
)
