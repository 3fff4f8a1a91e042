"""The activation quantizer of `auto`, and the folding of its smoothing and rotation into the weights."""

import math
from dataclasses import asdict, dataclass
from functools import cached_property

from torch import Tensor

from camoquant.ir.layers import Layer
from camoquant.ir.ops import BALANCED_QUANTIZE
from camoquant.ir.ops.balanced import BalancedQuantizer, rotate_channels
from camoquant.ir.schemas.constants import BALANCED_GROUP_SIZE, ScaleScope
from camoquant.quantization.lowering import QuantizerSpec
from camoquant.quantization.methods.auto.quantization_points import AutoQuantizationPoint

SIGNED_CLIP_RATIOS = {1: 0.328125, 2: 0.640625, 3: 0.828125, 4: 0.90625, 5: 0.9375}
"""By bit width. Slightly below the Gaussian optimum, since multipliers round up. Higher bit widths do not clip."""
UNSIGNED_CLIP_RATIOS = {1: 0.6875, 2: 0.875, 3: 0.9375}
"""Untuned estimates, which the cost measurement also uses. Both tables are exactly representable in float32."""


def build_quantizer_config(point: AutoQuantizationPoint, bit_width: int, *, is_unsigned: bool) -> BalancedQuantizer:
    """Build the attributes of a BalancedQuantize node.

    Args:
        point: The quantization point, which determines the channel count and the scale scope.
        bit_width: The number of bits per activation.
        is_unsigned: Whether to use unsigned levels without rotation, which preserves the exact zeros of a ReLU.
    """
    scope = ScaleScope.IMAGE if point.layers[0].geometry else ScaleScope.TOKEN
    rotation_size = 1 if is_unsigned else math.gcd(point.channel_count, BALANCED_GROUP_SIZE)
    clip_ratio = (UNSIGNED_CLIP_RATIOS if is_unsigned else SIGNED_CLIP_RATIOS).get(bit_width, 1.0)
    return BalancedQuantizer(point.channel_count, bit_width, rotation_size, int(is_unsigned), scope.value, clip_ratio)


@dataclass(frozen=True, eq=False)
class ActivationQuantizer:
    """The quantizer of one quantization point."""

    quantization_point: AutoQuantizationPoint
    config: BalancedQuantizer
    smoothing_table: Tensor
    """The channel offsets and smoothing scales, with shape [2, channels]."""

    def fake_quantize_input(self, layer_input: Tensor) -> Tensor:
        """Smooth, rotate and quantize `layer_input`, and return the codes times their scales, channels last."""
        return self.config.fake_quantize(
            self.config.smooth_and_rotate(self.quantization_point.convert_to_tokens(layer_input), self.smoothing_table)
        )

    def fold_into_weights(self, layer: Layer) -> tuple[Tensor, Tensor]:
        """Return the weight and bias that reproduce the float `layer` on smoothed and rotated inputs.

        The weight has shape [output channels, input features].
        """
        weight, (offset, smoothing_scale) = layer.weight, self.smoothing_table
        return self.rotate_channels(weight / smoothing_scale).flatten(1), layer.bias + weight.sum(1) @ offset

    def rotate_channels(self, tensor: Tensor) -> Tensor:
        """Rotate the last axis of `tensor`, normalized so that its dot products with rotated inputs are preserved."""
        return rotate_channels(tensor, self.config.rotation) / self.config.rotation

    @cached_property
    def quantizer_spec(self) -> QuantizerSpec:
        return QuantizerSpec(BALANCED_QUANTIZE, asdict(self.config), [self.smoothing_table])
