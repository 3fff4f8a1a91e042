"""Lowering rules for elementwise operators that ONNX Runtime or TensorRT lacks."""

import math
from typing import Any

import torch
from torch import Tensor

from camoquant.frontend.capture.lowering.rules import OperatorCall, register_rule

BITWISE_OPERATORS = " ".join(
    f"bitwise_{name}.{overload}" for name in ("and", "or", "xor") for overload in ("Scalar", "Tensor")
)


@register_rule("log2 log10")
def lower_logarithm(call: OperatorCall) -> Tensor:
    return call.input.log() / math.log(int(call.name.removeprefix("log")))


@register_rule("exp2")
def lower_exp2(call: OperatorCall) -> Tensor:
    return (call.input * math.log(2)).exp()


@register_rule("erfc")
def lower_erfc(call: OperatorCall) -> Tensor:
    return 1 - call.input.erf()


@register_rule("trunc")
def lower_trunc(call: OperatorCall) -> Tensor:
    values = call.input
    return torch.where(values < 0, values.ceil(), values.floor()) if values.is_floating_point() else values


@register_rule("isnan")
def lower_isnan(call: OperatorCall) -> Tensor:
    return call.input != call.input


@register_rule("isinf")
def lower_isinf(call: OperatorCall) -> Tensor:
    return call.input.abs() == math.inf


@register_rule("atan2")
def lower_atan2(call: OperatorCall) -> Tensor:
    """Compute atan2(y, x) from a quotient of at most 1. A zero is treated as positive, regardless of its sign bit."""
    y, x = call.input, call["other"]
    max_magnitude = torch.maximum(x.abs(), y.abs())
    angle = (torch.minimum(x.abs(), y.abs()) / torch.where(max_magnitude == 0, 1, max_magnitude)).atan()
    angle = torch.where(y.abs() > x.abs(), math.pi / 2 - angle, angle)
    angle = torch.where(x < 0, math.pi - angle, angle)
    return torch.where(y < 0, -angle, angle)


@register_rule("div.Scalar_mode")
def lower_scalar_division(call: OperatorCall) -> Tensor:
    return torch.div(call.input, torch.as_tensor(call["other"]), rounding_mode=call["rounding_mode"])


@register_rule("fmod.Scalar fmod.Tensor remainder.Scalar remainder.Tensor remainder.Scalar_Tensor")
def lower_remainder(call: OperatorCall) -> Tensor:
    dividend, divisor = torch.as_tensor(call.input), call["other"]
    return dividend - divisor * torch.div(dividend, divisor, rounding_mode="trunc" if call.name == "fmod" else "floor")


@register_rule("logical_xor")
def lower_logical_xor(call: OperatorCall) -> Tensor:
    return call.input.bool() != call["other"].bool()


@register_rule("bitwise_not", condition=lambda call: call.input.dtype != torch.bool)
def lower_integer_not(call: OperatorCall) -> Tensor:
    return -1 - call.input


def _needs_bitwise_rule(call: OperatorCall) -> bool:
    is_boolean = len(call.tensors) == 2 and all(tensor.dtype == torch.bool for tensor in call.tensors)
    return call.name == "bitwise_xor" or not is_boolean


@register_rule(BITWISE_OPERATORS, condition=_needs_bitwise_rule)
def lower_bitwise(call: OperatorCall) -> Tensor:
    """Apply a logical op to the operands' two's complement bits, because TensorRT has no bitwise operators."""
    logical_op = getattr(torch, call.name.replace("bitwise", "logical"))
    dtype = torch.promote_types(call.input.dtype, torch.result_type(call.input, call["other"]))
    left, right = (torch.as_tensor(operand).to(dtype) for operand in (call.input, call["other"]))
    if dtype == torch.bool:
        return logical_op(left, right)
    bit_weights = 2 ** torch.arange(torch.iinfo(dtype).max.bit_length(), dtype=dtype)

    def split_bits(values: Any) -> Tensor:
        magnitude = torch.where(values < 0, -1 - values, values)[..., None]
        return (torch.div(magnitude, bit_weights, rounding_mode="trunc").fmod(2) != 0) != (values < 0)[..., None]

    is_negative = logical_op(left < 0, right < 0)
    bits = logical_op(split_bits(left), split_bits(right)) != is_negative[..., None]
    magnitude = (bits.to(dtype) * bit_weights).sum(-1).to(dtype)
    return torch.where(is_negative, -1 - magnitude, magnitude)


@register_rule("copy", is_for_lifting=True)
def lower_copy(call: OperatorCall) -> Tensor:
    return torch.as_tensor(call["src"]).to(call.input.dtype).expand(call.input.shape)


@register_rule("full_like empty_like", is_for_lifting=True)
def lower_fill(call: OperatorCall) -> Tensor:
    return torch.full(call.input.shape, call.arguments.get("fill_value", 0), dtype=call["dtype"] or call.input.dtype)
