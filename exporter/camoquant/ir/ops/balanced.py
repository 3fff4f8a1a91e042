"""BalancedQuantize: token group quantization of centered, smoothed and rotated channels.

The rotation spreads each outlier over its group, so all groups have similar distributions that suit a grid without a
zero level. The layer's weights and bias invert the offsets, the smoothing scales and the rotation. As in
TokenGroupQuantize, a code is a level times the integer multiplier of its group.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from camoquant.ir.ops.definition import (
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
from camoquant.ir.ops.packing import pad_codes
from camoquant.ir.ops.rounding_ties import (
    FLOAT32_TOLERANCE,
    TieTolerance,
    count_rounding_thresholds,
)
from camoquant.ir.schemas.constants import BALANCED_GROUP_SIZE, MAX_CODE
from camoquant.ir.schemas.operators.balanced import BALANCED_QUANTIZER


def build_hadamard_matrix(matrix_size: int) -> Tensor:
    """Return Sylvester's ±1 Hadamard matrix H of order `matrix_size`. H is symmetric: H² = `matrix_size` · I."""
    matrix = torch.ones(1, 1)
    while len(matrix) < matrix_size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix


def rotate_channels(values: Tensor, rotation_size: int) -> Tensor:
    """Multiply each group of `rotation_size` consecutive channels of `values` by the Hadamard matrix."""
    return (
        (values.reshape(-1, rotation_size) @ build_hadamard_matrix(rotation_size).to(values)).view(values.shape)
        if rotation_size > 1
        else values
    )


@dataclass(frozen=True)
class BalancedQuantizer:
    """The arithmetic of one BalancedQuantize node. The fields are the operator's stored attribute names."""

    channels: int
    bits: int
    rotation: int
    """The Hadamard size: a power of two that divides `channels`, at most the group size. 1 disables the rotation."""
    is_unsigned: int
    scope: int
    reach: float
    """The clip ratio: the outermost level as a fraction of the group's radius, before the multiplier is rounded up."""

    @property
    def quant_max(self) -> int:
        """The maximum code before the multiplier is applied."""
        return min(2**self.bits - 1, MAX_CODE)

    @property
    def level_stride(self) -> int:
        """The distance between codes. Signed codes are odd, except at 8 bits, where odd codes would overflow int8."""
        return 1 if self.is_unsigned or self.bits == 8 else 2

    @property
    def quant_min(self) -> int:
        return 0 if self.is_unsigned else -self.quant_max

    @property
    def max_level(self) -> int:
        return (self.quant_max - self.quant_min) // self.level_stride

    @property
    def max_multiplier(self) -> int:
        return MAX_CODE // self.quant_max

    def smooth_and_rotate(self, x: Tensor, smoothing_table: Tensor) -> Tensor:
        """Center, scale and rotate `x`. The two rows of `smoothing_table` are the per-channel offsets and scales."""
        return rotate_channels((x.float() - smoothing_table[0]) * smoothing_table[1], self.rotation)

    def compute_group_scales(self, values: Tensor) -> GroupScales:
        """Split the smoothed and rotated `values` into groups, and compute the scales and multipliers."""
        groups, is_valid = split_into_groups(values, BALANCED_GROUP_SIZE)
        radius = groups.abs().amax(-1, keepdim=True).float() * self.reach
        return derive_group_scales(groups, is_valid, radius, self.quant_max, self.max_multiplier, self.scope)

    def compute_unrounded_levels(self, group_scales: GroupScales) -> Tensor:
        """Return the level of each value in `group_scales`, before rounding and clamping."""
        inverse_step_size = (self.level_stride * group_scales.multiplier * group_scales.scale).reciprocal()
        return (group_scales.values * inverse_step_size.to(group_scales.values.dtype)).sub_(
            self.quant_min / self.level_stride
        )

    def compute_levels(self, group_scales: GroupScales) -> Tensor:
        """Return the level of each value in `group_scales`, rounded and clamped to 0..`max_level`."""
        return self.compute_unrounded_levels(group_scales).round_().clamp_(0, self.max_level)

    def fake_quantize(self, values: Tensor) -> Tensor:
        """Quantize and dequantize `values`: return the codes times their row scale, in the dtype of `values`."""
        group_scales = self.compute_group_scales(values)
        step_size = (self.level_stride * group_scales.multiplier * group_scales.scale).to(values.dtype)
        return self.merge_groups(
            self.compute_levels(group_scales).add_(self.quant_min / self.level_stride).mul_(step_size), values
        )

    def merge_groups(self, groups: Tensor, reference: Tensor) -> Tensor:
        """Reshape `groups` to the leading axes of `reference`, and remove the channel padding."""
        return groups.reshape(*reference.shape[:-1], -1)[..., : self.channels]


def balanced_quantize(
    x: Tensor, balance: Tensor, *, channels: int, bits: int, rotation: int, is_unsigned: int, scope: int, reach: float,
    packing: int = 0,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Smooth, rotate and quantize an activation.

    Args:
        x: Shape [..., channels].
        balance: The smoothing table of offsets and scales, of shape [2, channels]. The name is stored in files.
        channels, bits, rotation, is_unsigned, scope, reach: The fields of `BalancedQuantizer`.
        packing: The `CodePacking` of the codes.

    Returns:
        The int8 codes, [..., `get_code_row_bytes`], and the float32 row scales, [..., 1].
    """
    quantizer = BalancedQuantizer(channels, bits, rotation, is_unsigned, scope, reach)
    group_scales = quantizer.compute_group_scales(quantizer.smooth_and_rotate(x, balance))
    codes = (
        quantizer.compute_levels(group_scales)
        .mul_(quantizer.level_stride)
        .add_(quantizer.quant_min)
        .mul_(group_scales.multiplier)
    )
    stored_codes = pack_codes(pad_codes(quantizer.merge_groups(codes, x)), group_scales.multiplier, packing)
    return stored_codes, group_scales.scale.reshape(*x.shape[:-1], 1).contiguous()


def _create_quantizer(packing: int = 0, **fields: Any) -> BalancedQuantizer:
    return BalancedQuantizer(**fields)


def compute_balanced_tie_tolerance(x: Tensor, smoothing: Tensor, *, error: Tensor, **attributes: Any) -> TieTolerance:
    """Return the tie tolerance of BalancedQuantize.

    A rotated value is a sum over a block of channels, so the errors of all those channels propagate to it.

    Args:
        x: The quantizer's input, with channels on the last axis.
        smoothing: The offset and the smoothing scale of each channel, of shape [2, channels].
        error: The bound on the absolute error of each element of `x`.
        **attributes: The quantizer's attributes.
    """
    quantizer = _create_quantizer(**attributes)
    group_scales = quantizer.compute_group_scales(quantizer.smooth_and_rotate(x, smoothing))
    quant_max = quantizer.quant_max
    error = (error + FLOAT32_TOLERANCE * (x.float() - smoothing[0]).abs()) * smoothing[1].abs()
    block_errors = error.unflatten(-1, (-1, quantizer.rotation))
    error, _ = split_into_groups(
        block_errors.norm(dim=-1, keepdim=True).expand_as(block_errors).flatten(-2), BALANCED_GROUP_SIZE
    )
    step_size_error = error.amax(3, keepdim=True) * quantizer.reach / quant_max
    scale_error, multiplier_tolerance = propagate_step_size_error(
        group_scales, step_size_error, quantizer.max_multiplier, quantizer.scope
    )
    code_stride = quantizer.level_stride * group_scales.multiplier
    level_error = (group_scales.values.abs() * (FLOAT32_TOLERANCE + scale_error) + error) / (
        code_stride * group_scales.scale
    )
    level_error += torch.finfo().eps * quant_max  # Adding the middle level rounds too.
    code_tolerance = (
        count_rounding_thresholds(quantizer.compute_unrounded_levels(group_scales), level_error, 0, quantizer.max_level)
        * code_stride
    )
    return reshape_group_tolerance(
        code_tolerance + multiplier_tolerance * quant_max + multiplier_tolerance.sign() * code_stride,
        scale_error,
        group_scales,
        x,
    )


register_definition(
    BALANCED_QUANTIZER,
    OpDefinition(
        balanced_quantize,
        compute_tie_tolerance=compute_balanced_tie_tolerance,
        transform_input=lambda x, table, **attributes: _create_quantizer(**attributes).smooth_and_rotate(x, table),
    ),
)
