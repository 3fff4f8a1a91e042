"""The reference definitions of the pointwise programs, which compute in float32.

The parameters have the stored operand and attribute names, which ir/schemas/operators/pointwise.py documents.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from camoquant.ir.ops.definition import BoundInputs, OpDefinition, register_definition
from camoquant.ir.parametric_function import ParametricFunction
from camoquant.ir.schemas.operators.activation import COEFFICIENT_COUNT
from camoquant.ir.schemas.operators.pointwise import POINTWISE2, POINTWISE4


def _interpret_program[Value](
    attributes: Mapping[str, Any],
    load_operand: Callable[[int], Value],
    apply_function: Callable[[ParametricFunction, Value], Value],
    combine_values: Callable[[int, Value, Value], Value],
) -> Value:
    """Run a program on tensors, or on their bounds or magnitudes.

    Args:
        attributes: The program.
        load_operand: Returns the operand at an index.
        apply_function: Applies a function to a value.
        combine_values: Takes `is_product` and two values, and returns their sum or product.
    """

    def apply_indexed_function(index: int, value: Value) -> Value:
        coefficients = attributes["coefficients"][index * COEFFICIENT_COUNT : (index + 1) * COEFFICIENT_COUNT]
        return apply_function(ParametricFunction.from_attributes(attributes["gates"][index], coefficients), value)

    terms = [
        apply_indexed_function(max(2 * index - 1, 0), load_operand(index))
        for index in range(attributes["operand_count"])
    ]
    result = terms[0]
    for index in range(1, len(terms)):
        if index == 2 and attributes["is_balanced"]:
            result, terms[3] = terms[3], result
        result = apply_indexed_function(
            2 * index, combine_values(attributes["is_product"][index - 1], result, terms[index])
        )
    return result


def _combine_values(is_product: int, left: Any, right: Any) -> Any:
    return left * right if is_product else left + right


def _slice_operand(operands: Sequence[Tensor], index: int, attributes: Mapping[str, Any]) -> Tensor:
    start = attributes["channel_offsets"][index]
    return operands[index][..., start : start + attributes["output_channels"]].float()


def _run_program(*operands: Tensor, **attributes: Any) -> Tensor:
    return _interpret_program(
        attributes,
        lambda index: _slice_operand(operands, index, attributes),
        ParametricFunction.compute_values,
        _combine_values,
    )


def pointwise2(
    x: Tensor,
    x1: Tensor,
    *,
    output_channels: int,
    operand_count: int,
    channel_offsets: Sequence[int],
    is_product: Sequence[int],
    is_balanced: int,
    gates: Sequence[int],
    coefficients: Sequence[float],
) -> Tensor:
    """Run a program on one or two operands."""
    return _run_program(
        x,
        x1,
        output_channels=output_channels,
        operand_count=operand_count,
        channel_offsets=channel_offsets,
        is_product=is_product,
        is_balanced=is_balanced,
        gates=gates,
        coefficients=coefficients,
    )


def pointwise4(
    x: Tensor,
    x1: Tensor,
    x2: Tensor,
    x3: Tensor,
    *,
    output_channels: int,
    operand_count: int,
    channel_offsets: Sequence[int],
    is_product: Sequence[int],
    is_balanced: int,
    gates: Sequence[int],
    coefficients: Sequence[float],
) -> Tensor:
    """Run a program on up to four operands."""
    return _run_program(
        x,
        x1,
        x2,
        x3,
        output_channels=output_channels,
        operand_count=operand_count,
        channel_offsets=channel_offsets,
        is_product=is_product,
        is_balanced=is_balanced,
        gates=gates,
        coefficients=coefficients,
    )


def _compute_bound(inputs: BoundInputs) -> float:
    return _interpret_program(
        inputs.attributes,
        lambda index: inputs.operand_bounds[POINTWISE4.operand_names[index]],
        ParametricFunction.compute_bound,
        _combine_values,
    )


def _propagate_magnitudes(_magnitude: Tensor, *operands: Tensor, **attributes: Any) -> Tensor:
    """A program is the first op of its node, so the magnitudes of its operands are their absolute values."""

    def load_operand(index: int) -> tuple[Tensor, Tensor]:
        values = _slice_operand(operands, index, attributes)
        return values, values.abs()

    def apply_function(function: ParametricFunction, operand: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        values, magnitude = operand
        return function.compute_values(values), function.propagate_magnitudes(magnitude, values)

    def combine_values(
        is_product: int, left: tuple[Tensor, Tensor], right: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        (left_values, left_magnitude), (right_values, right_magnitude) = left, right
        if is_product:
            return left_values * right_values, left_magnitude * right_values.abs() + left_values.abs() * right_magnitude
        return left_values + right_values, left_magnitude + right_magnitude

    return _interpret_program(attributes, load_operand, apply_function, combine_values)[1]


register_definition(POINTWISE2, OpDefinition(pointwise2, _compute_bound, _propagate_magnitudes))
register_definition(POINTWISE4, OpDefinition(pointwise4, _compute_bound, _propagate_magnitudes))
