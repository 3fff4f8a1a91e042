"""SymbolicFunction: algebra on functions of one tensor, which reduces every spelling of an activation to one form."""

import math
from dataclasses import dataclass, field, replace

from numpy.polynomial import Polynomial

from camoquant.ir.parametric_function import MAX_FLOAT32, ParametricFunction
from camoquant.ir.schemas.operators.activation import Gate


class UnsupportedFunctionError(Exception):
    """The function has no parametric form."""


def _create_zero_polynomial() -> Polynomial:
    return Polynomial([0.0])


@dataclass(frozen=True, eq=False)
class SymbolicFunction:
    """`gate(argument) * factor + addend`, of polynomials of any degree in x.

    An operation whose result would need two gates raises `UnsupportedFunctionError`.
    """

    addend: Polynomial
    gate: Gate = Gate.NONE
    argument: Polynomial = field(default_factory=_create_zero_polynomial)
    factor: Polynomial = field(default_factory=_create_zero_polynomial)
    clamp_range: tuple[float, float] = (0.0, 0.0)

    def __add__(self, other: "SymbolicFunction | float") -> "SymbolicFunction":
        gated_function, polynomial = self._split_operands(other)
        return replace(gated_function, addend=gated_function.addend + polynomial)

    def __mul__(self, other: "SymbolicFunction | float") -> "SymbolicFunction":
        gated_function, polynomial = self._split_operands(other)
        factor, addend = gated_function.factor * polynomial, gated_function.addend * polynomial
        return replace(gated_function, factor=factor, addend=addend)

    def apply_gate(self, gate: Gate) -> "SymbolicFunction":
        """Return `gate` of this function."""
        if self.gate != Gate.NONE:
            raise UnsupportedFunctionError
        return SymbolicFunction(_create_zero_polynomial(), gate, self.addend, Polynomial([1.0]))

    def apply_clamp(self, minimum: float | None, maximum: float | None) -> "SymbolicFunction":
        """Return this function clamped to the range from `minimum` to `maximum`. None is unbounded."""
        is_clamp = self.gate == Gate.CLAMP and self.factor == Polynomial([1.0]) and not self.addend.coef.any()
        clamp, (old_minimum, old_maximum) = (
            (self, self.clamp_range) if is_clamp else (self.apply_gate(Gate.CLAMP), (-MAX_FLOAT32, MAX_FLOAT32))
        )

        def clamp_limit(limit: float) -> float:
            return float(
                min(max(limit, -math.inf if minimum is None else minimum), math.inf if maximum is None else maximum)
            )

        return replace(clamp, clamp_range=(clamp_limit(old_minimum), clamp_limit(old_maximum)))

    def convert_to_parametric(self) -> ParametricFunction:
        """Return the stored form, or raise `UnsupportedFunctionError` if a polynomial has a term that it lacks."""
        coefficients = [
            *_get_coefficients(self.argument, (0, 1, 3)),
            *self.clamp_range,
            *_get_coefficients(self.factor, (0, 1)),
            *_get_coefficients(self.addend, (0, 1)),
        ]
        if not all(abs(coefficient) <= MAX_FLOAT32 for coefficient in coefficients):
            raise UnsupportedFunctionError
        return ParametricFunction.from_attributes(self.gate.value, coefficients)

    def _split_operands(self, other: "SymbolicFunction | float") -> tuple["SymbolicFunction", Polynomial | float]:
        """Return the operand of a commutative operation that may have a gate, and the other one as a polynomial."""
        if not isinstance(other, SymbolicFunction):
            return self, other
        if Gate.NONE not in (self.gate, other.gate):
            raise UnsupportedFunctionError
        return (self, other.addend) if other.gate == Gate.NONE else (other, self.addend)


IDENTITY = SymbolicFunction(Polynomial([0.0, 1.0]))


def _get_coefficients(polynomial: Polynomial, degrees: tuple[int, ...]) -> list[float]:
    coefficients_by_degree = {degree: float(value) for degree, value in enumerate(polynomial.coef) if value}
    if not coefficients_by_degree.keys() <= set(degrees):
        raise UnsupportedFunctionError
    return [coefficients_by_degree.get(degree, 0.0) for degree in degrees]
