"""The function bodies of the ops in ir/ops/pointwise.py.

A body computes every variant and selects one by its attributes, which a native engine folds. Elsewhere, a function
without a gate evaluates the gates on one row of the image, so it costs about three passes over the tensor.
"""

from collections.abc import Sequence

from onnxscript import FLOAT, INT64
from onnxscript import opset20 as op

from camoquant.compiler.onnx.bodies.activation import (
    compute_clamp_or_sigmoid,
    compute_gate_argument,
    compute_gate_factor,
    compute_linear_addend,
)
from camoquant.compiler.onnx.bodies.opset import define_function_body
from camoquant.compiler.onnx.bodies.token_groups import select_tokens_if_enabled
from camoquant.ir.schemas.operators.activation import COEFFICIENT_COUNT, Gate

NO_GATE, NORMAL_CDF_GATE = Gate.NONE.value, Gate.NORMAL_CDF.value
COEFFICIENT_TABLE_SHAPE = [-1, COEFFICIENT_COUNT]
INVERSE_SQRT_2 = 0.5**0.5


@define_function_body
def apply_program_function(x: FLOAT, index: INT64, gates: INT64, coefficients: FLOAT) -> FLOAT:
    """Apply the function at `index` in a program's `gates` and `coefficients` to `x`."""
    gate = op.Gather(gates, index)
    function_coefficients = op.Gather(op.Reshape(coefficients, COEFFICIENT_TABLE_SHAPE), index)
    gate_input = select_tokens_if_enabled(x, gate > NO_GATE)
    argument = compute_gate_argument(gate_input, function_coefficients)
    gate_values = op.Where(
        gate == NORMAL_CDF_GATE,
        op.Erf(argument * INVERSE_SQRT_2) * 0.5 + 0.5,
        compute_clamp_or_sigmoid(argument, gate, function_coefficients),
    )
    addend = compute_linear_addend(x, function_coefficients)
    return op.Where(
        gate > NO_GATE, gate_values * compute_gate_factor(gate_input, function_coefficients) + addend, addend
    )


@define_function_body
def load_program_term(
    operand: FLOAT, index: INT64, output_channels: INT64, channel_offsets: INT64, gates: INT64, coefficients: FLOAT
) -> FLOAT:
    """Return the function of `operand`, which is at `index`. The other parameters are the program's attributes."""
    start = op.Reshape(op.Gather(channel_offsets, index), [1])
    values = op.Cast(op.Slice(operand, start, start + output_channels, [3]), to=FLOAT.dtype)
    return apply_program_function(values, op.Where(index > 0, 2 * index - 1, index), gates, coefficients)


@define_function_body
def combine_program_terms(
    left: FLOAT, right: FLOAT, index: INT64, operand_count: INT64, is_product: INT64, gates: INT64, coefficients: FLOAT
) -> FLOAT:
    """Return the operation at `index`, from 1, on `left` and `right`, or `left` if the program ends before it.

    The other parameters are the program's attributes.
    """
    values = op.Where(op.Gather(is_product, index - 1) > 0, left * right, left + right)
    return op.Where(index < operand_count, apply_program_function(values, 2 * index, gates, coefficients), left)


@define_function_body
def Pointwise2(
    x: FLOAT,
    x1: FLOAT,
    output_channels: int,
    operand_count: int,
    channel_offsets: Sequence[int],
    is_product: Sequence[int],
    is_balanced: int,
    gates: Sequence[int],
    coefficients: Sequence[float],
) -> FLOAT:
    """Compute `ir.ops.pointwise.pointwise2`, with the same parameters."""
    table = op.Constant(value_floats=coefficients)
    term0 = load_program_term(x, op.Constant(value_int=0), output_channels, channel_offsets, gates, table)
    term1 = load_program_term(x1, op.Constant(value_int=1), output_channels, channel_offsets, gates, table)
    return combine_program_terms(term0, term1, op.Constant(value_int=1), operand_count, is_product, gates, table)


@define_function_body
def Pointwise4(
    x: FLOAT,
    x1: FLOAT,
    x2: FLOAT,
    x3: FLOAT,
    output_channels: int,
    operand_count: int,
    channel_offsets: Sequence[int],
    is_product: Sequence[int],
    is_balanced: int,
    gates: Sequence[int],
    coefficients: Sequence[float],
) -> FLOAT:
    """Compute `ir.ops.pointwise.pointwise4`, with the same parameters."""
    table = op.Constant(value_floats=coefficients)
    term0 = load_program_term(x, op.Constant(value_int=0), output_channels, channel_offsets, gates, table)
    term1 = load_program_term(x1, op.Constant(value_int=1), output_channels, channel_offsets, gates, table)
    term2 = load_program_term(x2, op.Constant(value_int=2), output_channels, channel_offsets, gates, table)
    term3 = load_program_term(x3, op.Constant(value_int=3), output_channels, channel_offsets, gates, table)
    pair = combine_program_terms(term0, term1, op.Constant(value_int=1), operand_count, is_product, gates, table)
    inner = op.Where(is_balanced > 0, term3, pair)
    outer = op.Where(is_balanced > 0, pair, term3)
    result = combine_program_terms(inner, term2, op.Constant(value_int=2), operand_count, is_product, gates, table)
    return combine_program_terms(result, outer, op.Constant(value_int=3), operand_count, is_product, gates, table)
