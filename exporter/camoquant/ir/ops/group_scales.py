"""Dynamic quantization in groups of channels, whose step sizes are integer multiples of one shared scale."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from camoquant.ir.ops.rounding_ties import FLOAT32_TOLERANCE, TieTolerance, count_rounding_thresholds
from camoquant.ir.schemas.constants import CODE_ALIGNMENT, ScaleScope
from camoquant.ir.schemas.expressions import pad_channel_count

MIN_SCALE = 1e-20


class GroupScales(NamedTuple):
    """Grouped values and their quantization parameters.

    The tensors broadcast to [images, tokens, groups, group size], with size 1 on each axis along which they are
    constant.
    """

    values: Tensor
    is_valid: Tensor
    """False on padding."""
    radius: Tensor
    scale: Tensor
    unrounded_multiplier: Tensor
    multiplier: Tensor

    def compute_unrounded_levels(self) -> Tensor:
        """Return `values` divided by each group's step size."""
        return self.values * (self.multiplier * self.scale).reciprocal()


def split_into_groups(x: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    """Split the channels of `x` into groups of `group_size`.

    Returns:
        The zero-padded values, [images, tokens, groups, group_size], and a mask, [groups, group_size], that is False on
        padding.
    """
    channel_count = x.shape[-1]
    padding = -channel_count % max(group_size, CODE_ALIGNMENT)
    padded_values = functional.pad(x, (0, padding)) if padding else x
    is_valid = (torch.arange(channel_count + padding, device=x.device) < channel_count).reshape(-1, group_size)
    return padded_values.reshape(len(x), -1, *is_valid.shape), is_valid


def derive_group_scales(
    values: Tensor,
    is_valid: Tensor,
    radius: Tensor,
    quant_max: int,
    max_multiplier: int,
    scope: int,
    fixed_scale: float = 0.0,
) -> GroupScales:
    """Compute the scales, and for each group the minimum multiplier at which `quant_max` covers the radius.

    Args:
        values, is_valid: The results of `split_into_groups`.
        radius: The clip radius of each group, of shape [images, tokens, groups, 1].
        quant_max: The maximum code before the multiplier is applied.
        max_multiplier: The upper limit of the multipliers.
        scope: A `ScaleScope` value.
        fixed_scale: The scale to use if `scope` is `ScaleScope.FIXED`.
    """
    if scope == ScaleScope.FIXED:
        scale = radius.new_tensor(fixed_scale)
    else:
        max_radius = radius.amax((1, 2) if scope == ScaleScope.IMAGE else 2, keepdim=True)
        scale = max_radius / radius.new_tensor(quant_max * max_multiplier)
    scale = scale.clamp(min=MIN_SCALE).expand(*values.shape[:2], 1, 1)
    unrounded_multiplier = radius / (scale * quant_max)
    return GroupScales(
        values, is_valid, radius, scale, unrounded_multiplier, unrounded_multiplier.ceil().clamp_(1, max_multiplier)
    )


def propagate_step_size_error(
    group_scales: GroupScales, step_size_error: Tensor, max_multiplier: int, scope: int
) -> tuple[Tensor, Tensor]:
    """Return the relative error of the scales, and the maximum change of each multiplier.

    Args:
        group_scales: The result of `derive_group_scales`.
        step_size_error: The bound on the absolute error of each group's unrounded step size.
        max_multiplier, scope: As in `derive_group_scales`.
    """
    multiplier_error = step_size_error / group_scales.scale
    scale_error = multiplier_error.amax((1, 2) if scope == ScaleScope.IMAGE else 2, keepdim=True) / max_multiplier
    scale_error = (scale_error * (scope != ScaleScope.FIXED)).expand_as(group_scales.scale)
    # The group with a token's maximum radius always gets max_multiplier, by clamping and not by a tie.
    multiplier_error = multiplier_error + group_scales.unrounded_multiplier * (FLOAT32_TOLERANCE + scale_error)
    return scale_error, count_rounding_thresholds(
        group_scales.unrounded_multiplier + 0.5, multiplier_error, 1, max_multiplier
    )


def reshape_group_tolerance(
    code_tolerance: Tensor, scale_error: Tensor, group_scales: GroupScales, x: Tensor
) -> TieTolerance:
    """Reshape grouped tolerances to the shapes of a quantizer's outputs.

    Args:
        code_tolerance: The maximum difference of each code, in the shape of `group_scales.values`.
        scale_error: The relative error of each token's scale.
        group_scales: The result of `derive_group_scales`.
        x: The quantizer's input.
    """
    codes = (code_tolerance * group_scales.is_valid).reshape(*x.shape[:-1], -1)[..., : pad_channel_count(x.shape[-1])]
    return TieTolerance(codes, scale_error.reshape(*x.shape[:-1], 1))
