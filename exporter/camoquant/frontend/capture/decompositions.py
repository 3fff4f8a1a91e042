"""Decomposition tables for torch.export, which express most ATen operators in terms of allow-listed operators."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from camoquant.frontend.capture.deformable import apply_deformable_conv2d
from camoquant.ir.allowlist import ATEN_OPERATORS, get_aten_operators

OPS_LOWERED_BY_RULES = get_aten_operators("adaptive_max_pool2d col2im max_unpool2d max_unpool3d")
"""With static shapes, the rules in `capture.lowering` are cheaper or more complete than these ops' decompositions."""


def get_dynamic_decompositions() -> Any:
    """Return the decomposition table for capture with a dynamic batch size, which preserves allow-listed ops."""
    decompositions = torch.export.default_decompositions()
    for operator in ATEN_OPERATORS:
        decompositions.pop(operator, None)
    decompositions[torch.ops.aten.adaptive_max_pool2d.default] = _decompose_adaptive_max_pool
    decompositions[torch.ops.aten._pad_circular.default] = _decompose_circular_pad
    if "torchvision" in sys.modules:
        decompositions[torch.ops.torchvision.deform_conv2d.default] = _decompose_deform_conv2d
    return decompositions


def get_static_decompositions() -> Any:
    """Return the decomposition table for capture at batch size 1, which also preserves `OPS_LOWERED_BY_RULES`."""
    decompositions = get_dynamic_decompositions()
    for operator in OPS_LOWERED_BY_RULES:
        decompositions.pop(operator, None)
    return decompositions


def _decompose_circular_pad(feature_map: Tensor, pads: list[int]) -> Tensor:
    """Pad by concatenation, because PyTorch's decomposition writes into an empty tensor. A negative pad crops."""
    for axis, pad_begin, pad_end in zip(range(-1, -feature_map.ndim, -1), pads[::2], pads[1::2], strict=False):
        cropped_map = feature_map.narrow(
            axis, max(-pad_begin, 0), feature_map.shape[axis] + min(pad_begin, 0) + min(pad_end, 0)
        )
        begin_padding = [cropped_map.narrow(axis, -pad_begin, pad_begin)] if pad_begin > 0 else []
        end_padding = [cropped_map.narrow(axis, 0, pad_end)] if pad_end > 0 else []
        feature_map = torch.cat([*begin_padding, cropped_map, *end_padding], axis)
    return feature_map


def _decompose_adaptive_max_pool(feature_map: Tensor, output_size: list[int]) -> tuple[Tensor, Tensor]:
    """Pool each spatial axis in turn. The indices are placeholders: reading them triggers static capture."""
    pooled_map = feature_map
    for axis, window_count in zip((-2, -1), output_size, strict=True):
        input_extent = feature_map.shape[axis]
        windows = (
            range(index * input_extent // window_count, -(-(index + 1) * input_extent // window_count))
            for index in range(window_count)
        )
        pooled_map = torch.cat(
            [pooled_map.narrow(axis, window.start, len(window)).amax(axis, True) for window in windows], axis
        )
    return pooled_map, functional.max_pool2d(pooled_map, 1, return_indices=True)[1]


def _decompose_deform_conv2d(
    feature_map: Tensor, weight: Tensor, offsets: Tensor, mask: Tensor, bias: Tensor, *arguments: Any
) -> Tensor:
    stride, padding, dilation, has_mask = arguments[0:2], arguments[2:4], arguments[4:6], arguments[8]
    return apply_deformable_conv2d(
        feature_map, offsets, weight, bias, stride, padding, dilation, mask if has_mask else None
    )
