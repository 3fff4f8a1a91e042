"""ParametricFunction, the one form in which fused ops store a pointwise function of one tensor."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from camoquant.ir.schemas.operators.activation import Gate

MAX_FLOAT32 = torch.finfo(torch.float32).max
SLOPE_SAMPLE_COUNT = 4097
SLOPE_MARGIN = 1.05
"""Covers the difference between the sampled and the true maximum of a derivative."""


class ParametricFunction(NamedTuple):
    """`gate(argument) * factor + addend`, of three polynomials in x. The fields after `gate` are the coefficients.

    The addend's linear term is computed even if it is zero, so a NaN or an infinity in x never gives a finite result.
    """

    gate: int = Gate.NONE.value
    argument_constant: float = 0.0
    argument_linear: float = 0.0
    argument_cubic: float = 0.0
    clamp_min: float = 0.0
    clamp_max: float = 0.0
    factor_constant: float = 0.0
    factor_linear: float = 0.0
    addend_constant: float = 0.0
    addend_linear: float = 1.0

    @classmethod
    def from_attributes(cls, gate: int, coefficients: Sequence[float]) -> Self:
        """Return the function with the stored `gate` and `coefficients`."""
        return cls(gate, *coefficients)

    @property
    def coefficients(self) -> list[float]:
        return list(self[1:])

    def compute_values(self, x: Tensor) -> Tensor:
        """Apply the function to each element of `x`."""
        if self == IDENTITY_FUNCTION:
            return x
        addend = self.addend_linear * x + self.addend_constant
        return addend if self.gate == Gate.NONE else self._compute_gated_term(x) + addend

    def compute_bound(self, input_bound: float) -> float:
        """Return an upper bound on the magnitude of the result for |x| <= `input_bound`, which may be infinite."""

        def bound_polynomial(*coefficients: float) -> float:
            bound = 0.0
            for coefficient in reversed(coefficients):
                bound = (bound and bound * input_bound) + abs(coefficient)
            return bound

        gate_bound = float(self.gate != Gate.NONE)
        if self.gate == Gate.CLAMP:
            limit = bound_polynomial(self.argument_constant, self.argument_linear, 0, self.argument_cubic)
            gate_bound = max(abs(min(max(value, self.clamp_min), self.clamp_max)) for value in (-limit, limit))
        gated_bound = gate_bound and gate_bound * bound_polynomial(self.factor_constant, self.factor_linear)
        return gated_bound + bound_polynomial(self.addend_constant, self.addend_linear)

    def propagate_magnitudes(self, magnitude: Tensor, x: Tensor) -> Tensor:
        """Return the magnitudes to which the result's rounding error is proportional, from those of the input `x`."""
        if self == IDENTITY_FUNCTION:
            return magnitude
        term_magnitudes = (self.addend_linear * x).abs() + abs(self.addend_constant)
        if self.gate == Gate.NONE:
            return abs(self.addend_linear) * magnitude + term_magnitudes
        return self._estimate_max_slope(x) * magnitude + self._compute_gated_term(x).abs() + term_magnitudes

    def _compute_gated_term(self, x: Tensor) -> Tensor:
        argument = (self.argument_cubic * x * x + self.argument_linear) * x + self.argument_constant
        gate_functions: dict[int, Callable[[Tensor], Tensor]] = {
            Gate.CLAMP: lambda values: values.clamp(self.clamp_min, self.clamp_max),
            Gate.SIGMOID: torch.sigmoid,
            Gate.NORMAL_CDF: torch.special.ndtr,
        }
        return gate_functions[self.gate](argument) * (self.factor_linear * x + self.factor_constant)

    def _estimate_max_slope(self, x: Tensor) -> float:
        """Return the maximum derivative over the range of `x`, or 1 if that is more. Samples are densest near 0."""
        limit = (x.double().nan_to_num(0, 0, 0).abs().max() + 1).asinh().item()
        samples = torch.linspace(-limit, limit, SLOPE_SAMPLE_COUNT, dtype=torch.float64).sinh()
        return max(SLOPE_MARGIN * (self.compute_values(samples).diff() / samples.diff()).abs().max().item(), 1.0)


IDENTITY_FUNCTION = ParametricFunction()
