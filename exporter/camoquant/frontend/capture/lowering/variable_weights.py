"""Lowering rules for layers whose parameters depend on the input image.

Such parameters differ between the images of a batch, so the layers become matmuls and elementwise multiplications.
"""

import itertools

import torch
from torch import Tensor
from torch.nn import functional

from camoquant.frontend.capture.lowering.rules import OperatorCall, UnsupportedCallError, register_rule


def _has_variable_parameters(call: OperatorCall) -> bool:
    return any(map(call.is_variable, call.tensors[1:]))


def _add_bias(values: Tensor, bias: Tensor | None) -> Tensor:
    return values if bias is None else values + bias


def _align_with_channels(parameter: Tensor | None, values: Tensor) -> Tensor | None:
    return None if parameter is None else parameter.reshape(-1, *[1] * (values.ndim - 2))


@register_rule("linear", condition=_has_variable_parameters, is_for_lifting=True)
def lower_linear(call: OperatorCall) -> Tensor:
    weight = call["weight"]
    output = call.input @ weight.t() if call.is_variable(weight) else call.run_operator(call.input, bias=None)
    return _add_bias(output, call["bias"])


def _needs_addmm_rule(call: OperatorCall) -> bool:
    return call.is_variable(call.input) or call.is_variable(call["mat2"]) or (call["alpha"], call["beta"]) != (1, 1)


@register_rule("addmm", condition=_needs_addmm_rule)
def lower_addmm(call: OperatorCall) -> Tensor:
    output = torch.mm(call["mat1"], call["mat2"]) * call["alpha"]
    return output + call.input * call["beta"] if call["beta"] else output


@register_rule("matmul", condition=lambda call: min(tensor.ndim for tensor in call.tensors) == 1, is_for_lifting=True)
def lower_vector_matmul(call: OperatorCall) -> Tensor:
    left, right = call.tensors
    return (left * right).sum(-1) if right.ndim == 1 else (left[None] @ right).squeeze(-2)


@register_rule("layer_norm group_norm instance_norm", condition=_has_variable_parameters, is_for_lifting=True)
def lower_affine_norm(call: OperatorCall) -> Tensor:
    if any(call.is_variable(call.arguments.get(name)) for name in ("running_mean", "running_var")):
        raise UnsupportedCallError("its running statistics depend on the image")
    values, weight, bias = call.run_operator(call.input, weight=None, bias=None), call["weight"], call["bias"]
    if call.name != "layer_norm":
        weight, bias = _align_with_channels(weight, values), _align_with_channels(bias, values)
    return _add_bias(values if weight is None else values * weight, bias)


@register_rule("_native_batch_norm_legit_no_training", condition=_has_variable_parameters)
def lower_batch_norm(call: OperatorCall) -> tuple[Tensor, ...]:
    return torch._decomp.decomposition_table[call.operator](*call.arguments.values())


@register_rule("prelu", condition=_has_variable_parameters, is_for_lifting=True)
def lower_prelu(call: OperatorCall) -> Tensor:
    return torch.where(call.input > 0, call.input, call.input * _align_with_channels(call["weight"], call.input))


@register_rule("convolution", condition=_has_variable_parameters)
def lower_convolution(call: OperatorCall) -> Tensor:
    """Compute im2col with one strided slice per filter tap, followed by one matmul per group."""
    feature_map, weight, group_count = call.input, call["weight"], call["groups"]
    bias = _align_with_channels(call["bias"], feature_map)
    if not call.is_variable(weight):
        return _add_bias(call.run_operator(feature_map, bias=None), bias)
    if call["transposed"]:
        raise UnsupportedCallError("the weights of a transposed convolution depend on the image")
    kernel_size = weight.shape[2:]
    strides, padding, dilations = (
        list(call[name]) * (len(kernel_size) // len(call[name])) for name in ("stride", "padding", "dilation")
    )
    padded_map = functional.pad(feature_map, [pad for pad in reversed(padding) for _ in range(2)])
    slices = (
        [
            slice(tap_index * dilation, extent - (tap_count - 1 - tap_index) * dilation, stride)
            for tap_index in range(tap_count)
        ]
        for extent, tap_count, stride, dilation in zip(
            padded_map.shape[2:], kernel_size, strides, dilations, strict=True
        )
    )
    taps = [padded_map[(slice(None), slice(None), *window)] for window in itertools.product(*slices)]
    patches = torch.stack(taps, 2).reshape(len(feature_map), group_count, weight[0].numel(), -1)
    output = weight.reshape(group_count, -1, patches.shape[2]) @ patches
    return _add_bias(output.reshape(len(feature_map), -1, *taps[0].shape[2:]), bias)
