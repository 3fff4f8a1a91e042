"""The reference definition of Activation."""

from collections.abc import Sequence

from torch import Tensor

from camoquant.ir.ops.definition import BoundInputs, OpDefinition, register_definition
from camoquant.ir.parametric_function import ParametricFunction
from camoquant.ir.schemas.operators.activation import ACTIVATION


def activation(x: Tensor, *, gate: int, coefficients: Sequence[float]) -> Tensor:
    """Apply the `ParametricFunction` with `gate` and `coefficients` to `x`."""
    return ParametricFunction.from_attributes(gate, coefficients).compute_values(x)


def _compute_bound(inputs: BoundInputs) -> float:
    function = ParametricFunction.from_attributes(inputs.attributes["gate"], inputs.attributes["coefficients"])
    return function.compute_bound(inputs.input_bound)


def _propagate_magnitudes(magnitude: Tensor, x: Tensor, *, gate: int, coefficients: Sequence[float]) -> Tensor:
    return ParametricFunction.from_attributes(gate, coefficients).propagate_magnitudes(magnitude, x)


register_definition(ACTIVATION, OpDefinition(activation, _compute_bound, _propagate_magnitudes))
