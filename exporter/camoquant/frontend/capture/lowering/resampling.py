"""Lowering rules for pooling and resizing.

A separable linear operator becomes one constant matrix per axis, which is obtained by applying the operator to an
identity matrix.
"""

import math
import re
from typing import Any

import torch
from torch import Tensor

from camoquant.frontend.capture.lowering.indexing import gather_last_axis
from camoquant.frontend.capture.lowering.rules import OperatorCall, register_rule
from camoquant.ir.analysis.tensorrt_limits import MAX_POOL_WINDOW_SIZE

PROBE_EXTENT = 2
"""The extent of the probe tensor's other spatial axes while the matrix of one axis is measured."""

IDENTITY_ARGUMENTS = {"output_size": PROBE_EXTENT, "scale_factors": 1.0, "kernel_size": 1, "stride": 1, "padding": 0}
"""The values of the per-axis parameters that leave an axis of the probe unchanged."""


def apply_matrix(values: Tensor, matrix: Tensor, axis: int) -> Tensor:
    """Apply a constant linear map along one axis. A selection matrix becomes a gather.

    Args:
        values: The tensor to transform.
        matrix: The linear map, [input extent, output extent].
        axis: The negative index of the axis to transform.
    """
    if ((matrix != 0).sum(0) == 1).all() and (matrix.sum(0) == 1).all():
        return values.index_select(axis, matrix.argmax(0))
    matrix = matrix.to(values.dtype)
    return matrix.T @ values if axis == -2 else (values.transpose(axis, -1) @ matrix).transpose(axis, -1)


def _count_spatial_axes(call: OperatorCall) -> int:
    return int(re.findall(r"(\d)d", call.name)[0])


def _get_per_axis_argument(call: OperatorCall, name: str) -> list[Any]:
    """Return the argument `name` of `call` with one value per spatial axis. An empty stride is the kernel size."""
    values = call.arguments.get(name, [1]) or call["kernel_size"]
    return list(values) * (_count_spatial_axes(call) // len(values))


def _measure_matrix(call: OperatorCall, axis: int) -> Tensor:
    """Return the operator's [input extent, output extent] matrix along the negative `axis`."""
    axes, input_extent = range(-_count_spatial_axes(call), 0), call.input.shape[axis]
    overrides: dict[str, Any] = {
        name: [_get_per_axis_argument(call, name)[axis] if dim == axis else identity for dim in axes]
        for name, identity in IDENTITY_ARGUMENTS.items()
        if call.arguments.get(name) is not None
    }
    overrides |= {name: None for dim in axes if dim != axis and (name := f"scales_{'dhw'[dim]}") in call.arguments}
    if call.arguments.get("divisor_override") and axis != -1:
        overrides["divisor_override"] = 1
    identity = torch.eye(input_extent).view(1, input_extent, input_extent, *[1] * (len(axes) - 1))
    probe_input = identity.expand(1, input_extent, input_extent, *[PROBE_EXTENT] * (len(axes) - 1)).movedim(2, axis)
    probe_output = call.run_operator(probe_input.contiguous(), **overrides)[0].movedim(axis, 1)
    return probe_output.reshape(input_extent, probe_output.shape[1], -1)[..., 0]


def _compute_window_indices(call: OperatorCall, axis: int) -> Tensor:
    """Return a pooling op's input indices along `axis`, [output extent, taps]. Padding taps repeat a valid index."""
    input_extent = call.input.shape[axis]
    if "output_size" in call.arguments:
        window_count = _get_per_axis_argument(call, "output_size")[axis]
        starts, ends = (
            torch.arange(window_count) * input_extent // window_count,
            -(-torch.arange(1, window_count + 1) * input_extent // window_count),
        )
        return torch.minimum(starts[:, None] + torch.arange(int((ends - starts).max())), ends[:, None] - 1)
    kernel_size, stride, padding, dilation = _get_window_arguments(call, axis)
    window_count = _count_windows(call, axis)
    starts = torch.arange(window_count - _is_last_window_dropped(call, axis)) * stride - padding
    tap_indices = starts[:, None] + torch.arange(kernel_size) * dilation
    first_valid_index = torch.where(tap_indices < 0, input_extent - 1, tap_indices).amin(1, keepdim=True)
    return torch.where((tap_indices < 0) | (tap_indices >= input_extent), first_valid_index, tap_indices)


def _get_window_arguments(call: OperatorCall, axis: int) -> list[int]:
    return [_get_per_axis_argument(call, name)[axis] for name in ("kernel_size", "stride", "padding", "dilation")]


def _count_windows(call: OperatorCall, axis: int) -> int:
    """Return the output extent by ONNX's formula."""
    kernel_size, stride, padding, dilation = _get_window_arguments(call, axis)
    span = call.input.shape[axis] + 2 * padding - dilation * (kernel_size - 1) - 1
    return (math.ceil(span / stride) if call["ceil_mode"] else span // stride) + 1


def _is_last_window_dropped(call: OperatorCall, axis: int) -> bool:
    """Return whether the last window along `axis` starts in the padding. With ceil_mode, PyTorch omits that window."""
    _, stride, padding, _ = _get_window_arguments(call, axis)
    return (_count_windows(call, axis) - 1) * stride >= call.input.shape[axis] + padding


def _is_unsupported_pool(call: OperatorCall) -> bool:
    return (
        math.prod(_get_per_axis_argument(call, "kernel_size")) > MAX_POOL_WINDOW_SIZE
        or max(_get_per_axis_argument(call, "dilation")) > 1
        or call.arguments.get("divisor_override") is not None
        or any(_is_last_window_dropped(call, axis) for axis in (-2, -1))
    )


def _has_oversized_adaptive_window(call: OperatorCall) -> bool:
    """Return whether the window exceeds TensorRT's limit. A 1 × 1 output is exported as a mean, which has no limit."""
    output_count = math.prod(_get_per_axis_argument(call, "output_size"))
    return output_count > 1 and call.input.shape[-2:].numel() // output_count > MAX_POOL_WINDOW_SIZE


def _has_ambiguous_nearest_index(call: OperatorCall) -> bool:
    """Return whether the source index depends on rounding: ONNX divides by the scale, and PyTorch multiplies."""
    for axis in (-2, -1):
        expected_indices, input_extent = _measure_matrix(call, axis).argmax(0), call.input.shape[axis]
        scale = call["scale_factors"][axis] if call["scale_factors"] else len(expected_indices) / input_extent
        quotients = (
            torch.arange(len(expected_indices), dtype=dtype) / scale for dtype in (torch.float32, torch.float64)
        )
        if any(
            not torch.equal(quotient.long().clamp(max=input_extent - 1), expected_indices) for quotient in quotients
        ):
            return True
    return False


def _has_ambiguous_coordinates(call: OperatorCall) -> bool:
    """Return whether a scale factor gives a fractional extent for which ONNX maps coordinates unlike PyTorch."""
    extents_and_factors = zip(call.input.shape[-2:], call["scale_factors"] or (), strict=False)
    return any(
        input_extent * factor % 1 and (call["align_corners"] or int(input_extent * factor) == input_extent)
        for input_extent, factor in extents_and_factors
    )


@register_rule("avg_pool2d", condition=_is_unsupported_pool)
@register_rule("adaptive_avg_pool2d", condition=_has_oversized_adaptive_window)
@register_rule("upsample_nearest2d.vec", condition=_has_ambiguous_nearest_index)
@register_rule("upsample_bilinear2d.vec upsample_bicubic2d.vec", condition=_has_ambiguous_coordinates)
@register_rule("_adaptive_avg_pool2d _adaptive_avg_pool3d avg_pool3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa")
def lower_separable_resampling(call: OperatorCall) -> Tensor:
    values = call.input
    for axis in range(-_count_spatial_axes(call), 0):
        values = apply_matrix(values, _measure_matrix(call, axis), axis)
    return values


if hasattr(torch.ops.aten, "_upsample_lanczos2d_aa"):  # torch 2.11 lacks it.
    register_rule("_upsample_lanczos2d_aa")(lower_separable_resampling)


@register_rule("max_pool2d", condition=_is_unsupported_pool)
def lower_max_pool(call: OperatorCall) -> Tensor:
    values = call.input
    for axis in (-2, -1):
        window_indices = _compute_window_indices(call, axis)
        values = values.index_select(axis, window_indices.flatten()).unflatten(axis, window_indices.shape).amax(axis)
    return values


@register_rule("max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d")
def lower_max_pool_with_indices(call: OperatorCall) -> tuple[Tensor, Tensor]:
    axis_count = _count_spatial_axes(call)
    index_table, output_size = torch.zeros(1, 1, dtype=torch.long), []
    for axis in range(-axis_count, 0):
        window_indices = _compute_window_indices(call, axis)
        index_table = (
            (index_table[:, None, :, None] * call.input.shape[axis] + window_indices[:, None]).flatten(2).flatten(0, 1)
        )
        output_size.append(len(window_indices))
    values, tap_indices = gather_last_axis(call.input.flatten(-axis_count), index_table).max(-1)
    indices = gather_last_axis(
        index_table.flatten(), tap_indices + torch.arange(len(index_table)) * index_table.shape[1]
    )
    return values.unflatten(-1, output_size), indices.unflatten(-1, output_size)
