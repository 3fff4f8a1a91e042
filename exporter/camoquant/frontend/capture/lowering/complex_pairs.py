"""Lowering of complex tensors to (real, imaginary) pairs, and of FFTs to matmuls with DFT matrices.

The recorder resolves `torch.complex`, `.real` and `.imag`, so the lowered graph contains no complex tensor.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from camoquant.frontend.capture.lowering.resampling import apply_matrix
from camoquant.frontend.capture.lowering.rules import OperatorCall, register_rule

aten = torch.ops.aten

LINEAR_OPERATORS = """
    alias cat clone cumsum detach expand flip gather index.Tensor index_select mean.dim neg permute repeat
    reshape roll select.int slice.Tensor split_with_sizes squeeze.dim squeeze.dims sum.dim_IntList unsqueeze
    add.Tensor sub.Tensor select_scatter slice_scatter where.self constant_pad_nd
"""
LINEAR_OPERAND_NAMES = ("self", "tensors", "other", "src", "value")
"""The parameters in which `LINEAR_OPERATORS` are linear."""


def _has_complex_operand(call: OperatorCall) -> bool:
    values = pytree.tree_leaves(call.arguments)
    return any(isinstance(value, complex) or (isinstance(value, Tensor) and value.is_complex()) for value in values)


def _get_real_part(value: Any) -> Any:
    return value.real


def _get_imaginary_part(value: Any) -> Any:
    return torch.zeros_like(value) if isinstance(value, Tensor) and not value.is_complex() else value.imag


def _is_real(value: Any) -> bool:
    return not value.is_complex() if isinstance(value, Tensor) else not isinstance(value, complex)


def _multiply_complex(multiply: Callable[[Any, Any], Tensor], left: Any, right: Any) -> Tensor:
    """Extend the real bilinear function `multiply` to `left` and `right`, of which at least one is complex."""
    if _is_real(left):
        return torch.complex(multiply(left, right.real), multiply(left, right.imag))
    if _is_real(right):
        return torch.complex(multiply(left.real, right), multiply(left.imag, right))
    return torch.complex(
        multiply(left.real, right.real) - multiply(left.imag, right.imag),
        multiply(left.real, right.imag) + multiply(left.imag, right.real),
    )


@register_rule(LINEAR_OPERATORS, condition=_has_complex_operand)
def lower_linear_operator(call: OperatorCall) -> Any:
    operands = {name: value for name, value in call.arguments.items() if name in LINEAR_OPERAND_NAMES}
    parts = []
    for get_part in (_get_real_part, _get_imaginary_part):
        arguments = call.arguments | pytree.tree_map(get_part, operands)
        parts.append(call.run_operator(next(iter(arguments.values())), **arguments))
    return pytree.tree_map(torch.complex, *parts)


@register_rule("mul.Tensor mul.Scalar matmul mm bmm", condition=_has_complex_operand)
def lower_multiplication(call: OperatorCall) -> Tensor:
    return _multiply_complex(torch.mul if call.name == "mul" else call.operator, *call.arguments.values())


@register_rule("div.Tensor div.Scalar", condition=_has_complex_operand)
def lower_division(call: OperatorCall) -> Tensor:
    return call.input * (1 / call["other"])


@register_rule("reciprocal", condition=_has_complex_operand)
def lower_reciprocal(call: OperatorCall) -> Tensor:
    real, imaginary = call.input.real, call.input.imag
    squared_magnitude = real * real + imaginary * imaginary
    return torch.complex(real / squared_magnitude, -imaginary / squared_magnitude)


@register_rule("abs", condition=_has_complex_operand)
def lower_magnitude(call: OperatorCall) -> Tensor:
    return (call.input.real**2 + call.input.imag**2).sqrt()


@register_rule("angle")
def lower_angle(call: OperatorCall) -> Tensor:
    return torch.atan2(_get_imaginary_part(call.input), call.input.real)


@register_rule("polar")
def lower_polar(call: OperatorCall) -> Tensor:
    return torch.complex(call["abs"] * call["angle"].cos(), call["abs"] * call["angle"].sin())


@register_rule("exp", condition=_has_complex_operand)
def lower_exponential(call: OperatorCall) -> Tensor:
    return torch.polar(call.input.real.exp(), call.input.imag)


@register_rule("_conj _conj_physical conj_physical", condition=_has_complex_operand)
def lower_conjugate(call: OperatorCall) -> Tensor:
    return torch.complex(call.input.real, -call.input.imag)


@register_rule("view_as_real")
def lower_view_as_real(call: OperatorCall) -> Tensor:
    return torch.stack([call.input.real, call.input.imag], -1)


@register_rule("view_as_complex")
def lower_view_as_complex(call: OperatorCall) -> Tensor:
    return torch.complex(call.input[..., 0], call.input[..., 1])


@register_rule("_to_copy", condition=lambda call: call.input.is_complex() or (call["dtype"] or torch.float).is_complex)
def lower_cast(call: OperatorCall) -> Tensor:
    dtype = call["dtype"] or call.input.dtype
    real, imaginary = (get_part(call.input).to(dtype.to_real()) for get_part in (_get_real_part, _get_imaginary_part))
    return torch.complex(real, imaginary) if dtype.is_complex else real


def _apply_dft(values: Tensor, axes: list[int], normalization: int, *, is_forward: bool) -> Tensor:
    """Apply the full DFT along each of `axes`."""
    for axis in axes:
        identity = torch.eye(values.shape[axis], dtype=torch.complex128)
        values = _apply_complex_matrix(values, aten._fft_c2c(identity, [1], normalization, is_forward), axis)
    return values


def _apply_complex_matrix(values: Tensor, matrix: Tensor, axis: int) -> Tensor:
    return _multiply_complex(
        lambda left, right: apply_matrix(left, right, axis % left.ndim - left.ndim), values, matrix
    )


@register_rule("_fft_c2c")
def lower_complex_fft(call: OperatorCall) -> Tensor:
    return _apply_dft(call.input, call["dim"], call["normalization"], is_forward=call["forward"])


@register_rule("_fft_r2c")
def lower_real_fft(call: OperatorCall) -> Tensor:
    *axes, last_axis = call["dim"]
    matrix = call.run_operator(torch.eye(call.input.shape[last_axis], dtype=torch.float64), dim=[1])
    return _apply_dft(
        _apply_complex_matrix(call.input, matrix, last_axis), axes, call["normalization"], is_forward=True
    )


@register_rule("_fft_c2r")
def lower_inverse_real_fft(call: OperatorCall) -> Tensor:
    *axes, last_axis = call["dim"]
    values = _apply_dft(call.input, axes, call["normalization"], is_forward=False)
    identity = torch.eye(values.shape[last_axis], dtype=torch.complex128)
    axis = last_axis % values.ndim - values.ndim
    real_matrix, imaginary_matrix = (call.run_operator(identity * unit, dim=[1]) for unit in (1, 1j))
    return apply_matrix(values.real, real_matrix, axis) + apply_matrix(values.imag, imaginary_matrix, axis)
