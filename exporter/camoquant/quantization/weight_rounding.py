"""Weight quantization grids, with one scale and one zero point per output channel."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from camoquant.ir.ops.group_scales import MIN_SCALE

CLIP_RATIOS = [1 - index / 25 for index in range(18)]


class WeightGrid(NamedTuple):
    """A uniform grid per output channel: weight = (level · level_stride − zero_point) · scale.

    `scale` and `zero_point` have shape [output channels, 1].
    """

    scale: Tensor
    zero_point: Tensor
    bit_width: int
    level_stride: int = 1

    def quantize_weight(self, weight: Tensor) -> Tensor:
        """Round `weight`, with shape [output channels, input features], to the nearest unsigned levels."""
        return (
            (weight / self.scale)
            .add_(self.zero_point)
            .div_(self.level_stride)
            .round_()
            .clamp_(0, 2**self.bit_width - 1)
        )

    def dequantize_levels(self, levels: Tensor) -> Tensor:
        """Return the float weights that `levels` represent."""
        return torch.add(-self.zero_point, levels, alpha=self.level_stride).mul_(self.scale)


def compute_min_max_grid(weight: Tensor, bit_width: int, clip_ratio: Tensor | float = 1.0) -> WeightGrid:
    """Compute a grid from each output channel's minimum and maximum. The range always includes zero.

    Args:
        weight: Shape [output channels, input features].
        bit_width: The grid is symmetric at 8 bits and asymmetric below.
        clip_ratio: The fraction of the range that the grid covers: a scalar or shape [output channels, 1].
    """
    range_min = weight.amin(1, keepdim=True).clamp(max=0) * clip_ratio
    range_max = weight.amax(1, keepdim=True).clamp(min=0) * clip_ratio
    if bit_width == 8:  # Symmetric, because level − zero_point must fit in int8.
        scale = (range_max.maximum(-range_min) / 127).clamp(min=MIN_SCALE)
        return WeightGrid(scale, torch.full_like(scale, 128), bit_width)
    scale = ((range_max - range_min) / (2**bit_width - 1)).clamp(min=MIN_SCALE)
    return WeightGrid(scale, (-range_min / scale).round(), bit_width)


def compute_midrise_grid(weight: Tensor, bit_width: int, clip_ratio: Tensor | float = 1.0) -> WeightGrid:
    """Compute a symmetric grid without a level at zero, which suits rotated weights.

    Args:
        weight: Shape [output channels, input features].
        bit_width: At 8 bits the odd integers would overflow int8, so the result is the min-max grid.
        clip_ratio: The fraction of the maximum magnitude that the grid covers: a scalar or shape [output channels, 1].
    """
    if bit_width == 8:
        return compute_min_max_grid(weight, bit_width, clip_ratio)
    scale = (weight.abs().amax(1, keepdim=True) * clip_ratio / (2**bit_width - 1)).clamp(min=MIN_SCALE)
    return WeightGrid(scale, torch.full_like(scale, 2**bit_width - 1), bit_width, level_stride=2)


def search_clipped_grid(
    weight: Tensor, bit_width: int, input_energy: Tensor, compute_grid: Callable[..., WeightGrid] = compute_min_max_grid
) -> WeightGrid:
    """Return the grid whose clip ratio minimizes each output channel's weighted squared error.

    Args:
        weight: Shape [output channels, input features].
        bit_width: The number of bits per weight.
        input_energy: Weights the squared error of each input feature. Shape [input features].
        compute_grid: `compute_min_max_grid` or `compute_midrise_grid`.
    """
    # The offset penalizes clipping the weights of features that were inactive during calibration.
    importance = input_energy + 0.01 * input_energy.mean()

    def compute_error(clip_ratio: float) -> Tensor:
        grid = compute_grid(weight, bit_width, clip_ratio)
        return grid.dequantize_levels(grid.quantize_weight(weight)).sub_(weight).square_() @ importance

    best_indices = torch.stack([compute_error(clip_ratio) for clip_ratio in CLIP_RATIOS]).argmin(0)
    return compute_grid(weight, bit_width, weight.new_tensor(CLIP_RATIOS)[best_indices, None])
