"""The function body of Activation, and the parts of a `ParametricFunction`. `coefficients` always has shape [9]."""

from collections.abc import Sequence

from onnxscript import FLOAT, INT64
from onnxscript import opset20 as op

from camoquant.compiler.onnx.bodies.opset import define_function_body
from camoquant.ir.schemas.operators.activation import Gate

SIGMOID_GATE = Gate.SIGMOID.value


@define_function_body
def compute_gate_argument(x: FLOAT, coefficients: FLOAT) -> FLOAT:
    """Return the argument of the gate for `x` and `coefficients`."""
    return (op.Gather(coefficients, 2) * x * x + op.Gather(coefficients, 1)) * x + op.Gather(coefficients, 0)


@define_function_body
def compute_clamp_or_sigmoid(argument: FLOAT, gate: INT64, coefficients: FLOAT) -> FLOAT:
    """Return the sigmoid of `argument` if `gate` selects it, and otherwise its clamp to the range in `coefficients`."""
    clamped_argument = op.Clip(argument, op.Gather(coefficients, 3), op.Gather(coefficients, 4))
    return op.Where(gate == SIGMOID_GATE, op.Sigmoid(argument), clamped_argument)


@define_function_body
def compute_gate_factor(x: FLOAT, coefficients: FLOAT) -> FLOAT:
    """Return the factor of the gate for `x` and `coefficients`."""
    return x * op.Gather(coefficients, 6) + op.Gather(coefficients, 5)


@define_function_body
def compute_linear_addend(x: FLOAT, coefficients: FLOAT) -> FLOAT:
    """Return the addend for `x` and `coefficients`."""
    return x * op.Gather(coefficients, 8) + op.Gather(coefficients, 7)


@define_function_body
def Activation(x: FLOAT, gate: int, coefficients: Sequence[float]) -> FLOAT:
    """Compute `ir.ops.activation.activation`, with the same parameters."""
    table = op.Constant(value_floats=coefficients)
    gate_values = compute_clamp_or_sigmoid(compute_gate_argument(x, table), gate, table)
    return gate_values * compute_gate_factor(x, table) + compute_linear_addend(x, table)
