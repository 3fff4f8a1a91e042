"""TokenGroupQuantize: the integer form of COD-TDQ's token group quantization.

Each group of `group` consecutive channels of a token has a clip radius, and the token has one float scale. A group's
step size is its radius divided by the maximum level, rounded up to an integer multiple of that scale. A code is the
level times this multiplier, so the following matmul accumulates without float operations.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from camoquant.ir.ops.definition import (
    BoundInputs,
    OpDefinition,
    register_definition,
)
from camoquant.ir.ops.group_scales import (
    GroupScales,
    derive_group_scales,
    propagate_step_size_error,
    reshape_group_tolerance,
    split_into_groups,
)
from camoquant.ir.ops.packed_codes import pack_codes
from camoquant.ir.ops.packing import MAX_CODE_MAGNITUDE
from camoquant.ir.ops.rounding_ties import (
    FLOAT32_TOLERANCE,
    TieTolerance,
    count_rounding_thresholds,
)
from camoquant.ir.schemas.constants import ScaleScope
from camoquant.ir.schemas.expressions import pad_channel_count
from camoquant.ir.schemas.operators.token_groups import TOKEN_GROUP_QUANTIZER

DEGENERATE_RADIUS_FRACTION = 2.0**-10
"""A bound below this fraction of the radius comes from a constant or mostly zero group, and would zero the group.

Even the paper's unguarded rule treats such a bound as exactly zero, because its value is rounding noise.
"""


@dataclass(frozen=True)
class TokenGroupQuantizer:
    """The arithmetic of one TokenGroupQuantize node. The fields are the operator's stored attribute names."""

    channels: int
    bits: int
    group: int
    """The group size, in channels."""
    max_multiplier: int
    scope: int = ScaleScope.TOKEN.value
    fixed_scale: float = 0.0
    radius_rank: int = 0
    """The 1-based rank, in ascending order, of the magnitude that becomes the radius. 0 selects the maximum."""
    zero_rank: int = 0
    """The maximum number of a group's values that DCRP allows in the zero bin. 0 disables DCRP."""
    tau: float = 0.0
    floor: float = 0.0
    """The minimum fraction of the radius that DCRP retains. 0 selects the paper's unguarded rule."""

    @property
    def quant_max(self) -> int:
        return 2 ** (self.bits - 1) - 1

    def compute_group_scales(self, x: Tensor) -> GroupScales:
        """Split `x`, of shape [images, ..., channels], into groups, and compute the scales and multipliers."""
        values, is_valid = split_into_groups(x.float(), self.group)
        radius = self._compute_clip_radius(values, is_valid)
        return derive_group_scales(
            values, is_valid, radius, self.quant_max, self.max_multiplier, self.scope, self.fixed_scale
        )

    def compute_codes(self, group_scales: GroupScales) -> Tensor:
        """Return integer codes in float32, with the shape of `group_scales.values`."""
        levels = group_scales.compute_unrounded_levels().round_().clamp_(-self.quant_max, self.quant_max)
        return levels.mul_(group_scales.multiplier)

    def _compute_clip_radius(self, values: Tensor, is_valid: Tensor) -> Tensor:
        magnitudes = values.abs()
        radius = magnitudes.amax(-1, keepdim=True)
        if self.radius_rank:
            radius = _clamp_radius(radius, _select_kth_magnitude(magnitudes, is_valid, self.radius_rank), radius)
        if not self.zero_rank:
            return radius
        step_size_bound = self.quant_max * (self.tau * compute_group_std(values, is_valid))
        zero_bin_bound = 2 * self.quant_max * _select_kth_magnitude(magnitudes, is_valid, self.zero_rank)
        fallback_radius = radius if self.floor else 0.0
        projected_radius = _clamp_radius(radius, step_size_bound, fallback_radius).minimum(
            _clamp_radius(radius, zero_bin_bound, fallback_radius)
        )
        return projected_radius.maximum(self.floor * radius)


def compute_group_std(values: Tensor, is_valid: Tensor) -> Tensor:
    """Return the population standard deviation of each group in `values`, over the elements where `is_valid`."""
    valid_count = is_valid.sum(-1, keepdim=True).clamp(min=1)
    centered_values = (values - values.sum(-1, keepdim=True) / valid_count).mul_(is_valid)
    return (centered_values.square_().sum(-1, keepdim=True) / valid_count).sqrt()


def _clamp_radius(radius: Tensor, bound: Tensor, fallback_radius: Tensor | float) -> Tensor:
    return torch.where(bound > DEGENERATE_RADIUS_FRACTION * radius, radius.minimum(bound), fallback_radius)


def _select_kth_magnitude(magnitudes: Tensor, is_valid: Tensor, rank: int) -> Tensor:
    """Return each group's `rank`-th smallest magnitude. For a partial group, `rank` is scaled to the group's length."""
    group_size = is_valid.shape[-1]
    valid_count = is_valid.sum(-1, keepdim=True)
    scaled_rank = (rank * valid_count + group_size - 1) // group_size
    # Padding sorts to either end, split so that the same rank is correct for every group.
    is_sorted_first = torch.arange(group_size, device=is_valid.device) < valid_count + rank - scaled_rank
    padded_magnitudes = torch.where(is_valid, magnitudes, torch.where(is_sorted_first, 0.0, torch.inf))
    return padded_magnitudes.kthvalue(rank, -1, keepdim=True).values


def token_group_quantize(
    x: Tensor,
    *,
    channels: int,
    bits: int,
    group: int,
    max_multiplier: int,
    scope: int,
    fixed_scale: float,
    radius_rank: int,
    zero_rank: int,
    tau: float,
    floor: float,
    packing: int = 0,
) -> tuple[Tensor, Tensor]:
    """Quantize an activation with a dynamic clip radius per channel group.

    Args:
        x: Shape [..., channels].
        channels, bits, group, max_multiplier, scope, fixed_scale, radius_rank, zero_rank, tau, floor: The fields of
            `TokenGroupQuantizer`.
        packing: The `CodePacking` of the codes.

    Returns:
        The int8 codes, [..., `get_code_row_bytes`], and the float32 row scales, [..., 1].
    """
    quantizer = TokenGroupQuantizer(
        channels, bits, group, max_multiplier, scope, fixed_scale, radius_rank, zero_rank, tau, floor
    )
    group_scales = quantizer.compute_group_scales(x)
    codes = (
        quantizer.compute_codes(group_scales)
        .to(torch.int8)
        .reshape(*x.shape[:-1], -1)[..., : pad_channel_count(channels)]
    )
    stored_codes = pack_codes(codes.contiguous(), group_scales.multiplier, packing)
    return stored_codes, group_scales.scale.reshape(*x.shape[:-1], 1).contiguous()


def compute_token_group_tie_tolerance(x: Tensor, *, error: Tensor, packing: int = 0, **attributes: Any) -> TieTolerance:
    """Return the tie tolerance of TokenGroupQuantize.

    Args:
        x: The quantizer's input, with channels on the last axis.
        error: The bound on the absolute error of each element of `x`.
        packing: Ignored, because the tolerance applies to the unpacked codes.
        **attributes: The quantizer's other attributes.
    """
    quantizer = TokenGroupQuantizer(**attributes)
    group_scales = quantizer.compute_group_scales(x)
    quant_max = quantizer.quant_max
    error, _ = split_into_groups(error, quantizer.group)
    # DCRP's bounds are multiples of a magnitude and of a standard deviation.
    radius_error = error.amax(3, keepdim=True) * (quant_max * max(2, quantizer.tau) if quantizer.zero_rank else 1)
    scale_error, multiplier_tolerance = propagate_step_size_error(
        group_scales, radius_error / quant_max, quantizer.max_multiplier, quantizer.scope
    )
    levels = group_scales.compute_unrounded_levels().abs()
    level_error = levels * (FLOAT32_TOLERANCE + scale_error) + error / (group_scales.multiplier * group_scales.scale)
    code_tolerance = count_rounding_thresholds(levels, level_error, -quant_max, quant_max) * group_scales.multiplier
    return reshape_group_tolerance(
        code_tolerance + multiplier_tolerance * quant_max + multiplier_tolerance.sign() * group_scales.multiplier,
        scale_error,
        group_scales,
        x,
    )


def _compute_bound(inputs: BoundInputs) -> float:
    has_fixed_scale = inputs.attributes["scope"] == ScaleScope.FIXED
    return MAX_CODE_MAGNITUDE * inputs.attributes["fixed_scale"] if has_fixed_scale else math.inf


register_definition(
    TOKEN_GROUP_QUANTIZER,
    OpDefinition(token_group_quantize, _compute_bound, compute_tie_tolerance=compute_token_group_tie_tolerance),
)
