"""AdaRound (Nagel et al., 2020): learns whether each weight is rounded down or up.

A weight's level is floor + h, where h = clamp(1.2 · sigmoid(logit) − 0.1, 0, 1). The regularizer 1 − |2h − 1|^β drives
h to 0 or 1.
"""

from typing import Any

import torch
from torch import Tensor, nn

from camoquant.quantization.weight_rounding import WeightGrid

SIGMOID_SCALE, SIGMOID_OFFSET = 1.2, 0.1
REGULARIZATION_WEIGHT = 0.01
WARMUP_FRACTION = 0.2
INITIAL_EXPONENT, FINAL_EXPONENT = 20, 2


def compute_regularization_exponent(progress: float) -> float | None:
    """Return β at `progress`, the completed fraction of the iterations, or None during the unregularized warmup."""
    if progress < WARMUP_FRACTION:
        return None
    return INITIAL_EXPONENT + (FINAL_EXPONENT - INITIAL_EXPONENT) * (progress - WARMUP_FRACTION) / (1 - WARMUP_FRACTION)


class _SoftRounding(torch.autograd.Function):
    """Computes floor + h.

    The backward pass adds the regularizer's gradient, because a separate loss term would double the iteration time.
    """

    @staticmethod
    def forward(context: Any, logits: Tensor, floor: Tensor, exponent: float | None, dtype: torch.dtype) -> Tensor:
        context.sigmoid, context.exponent = logits.sigmoid(), exponent
        context.centered_offset = (context.sigmoid - 0.5).mul_(2 * SIGMOID_SCALE).clamp_(-1, 1)  # 2h − 1
        return torch.add(floor, context.centered_offset, alpha=0.5).add_(0.5).to(dtype)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        offset_gradient, magnitude = gradients[0].float(), context.centered_offset.abs()
        if context.exponent:
            power = magnitude.clamp(min=0.05).log_().mul_(context.exponent - 2).exp_()  # The clamp avoids denormals.
            offset_gradient = torch.addcmul(
                offset_gradient, context.centered_offset, power, value=-2 * REGULARIZATION_WEIGHT * context.exponent
            )
        sigmoid_gradient = magnitude.lt_(1).mul_(offset_gradient).mul_(SIGMOID_SCALE)
        return torch.ops.aten.sigmoid_backward(sigmoid_gradient, context.sigmoid), None, None, None


class AdaRound(nn.Module):
    """The trainable rounding decisions of one weight matrix."""

    floor: Tensor

    def __init__(self, weight: Tensor, grid: WeightGrid) -> None:
        """Initialize h to the fractional part of the unrounded levels of `weight` on `grid`."""
        super().__init__()
        quant_max = 2**grid.bit_width - 1
        unrounded_levels = (weight / grid.scale + grid.zero_point).clamp(0, quant_max)
        floor = unrounded_levels.floor().clamp(max=quant_max - 1)
        self.register_buffer("floor", floor - grid.zero_point)
        self.rounding_logits = nn.Parameter(((unrounded_levels - floor + SIGMOID_OFFSET) / SIGMOID_SCALE).logit())

    def compute_soft_levels(self, exponent: float | None, dtype: torch.dtype) -> Tensor:
        """Return the continuous level − zero_point in `dtype`. `exponent` is β, or None for no regularization."""
        return _SoftRounding.apply(self.rounding_logits, self.floor, exponent, dtype)

    def compute_hard_levels(self) -> Tensor:
        """Return the integer-valued level − zero_point."""
        return self.floor + (self.rounding_logits >= 0)
