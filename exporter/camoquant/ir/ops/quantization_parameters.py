"""The parameters of static uniform quantizers, with one quantizer per channel or band."""

from typing import NamedTuple

import torch
from torch import Tensor


class QuantizationParameters(NamedTuple):
    """The rows of a float32 table with one column per quantizer. The last three rows hold integers."""

    range_min: Tensor
    """The value at level 0."""
    inverse_step_size: Tensor
    quant_max: Tensor
    """The maximum level, 2^bits − 1."""
    multiplier: Tensor
    min_code: Tensor
    """The code of level 0. It encodes the zero point, which need not coincide with a level."""

    def build_table(self) -> Tensor:
        """Stack the fields into a table of shape [5, quantizers]."""
        return torch.stack(self)

    def compute_bit_widths(self) -> Tensor:
        """Return the number of bits that each quantizer's levels require."""
        return (self.quant_max + 1).log2().ceil()

    def compute_unrounded_levels(self, values: Tensor) -> Tensor:
        """Return the levels of `values`, before rounding and clamping."""
        return (values - self.range_min) * self.inverse_step_size

    def encode_levels(self, levels: Tensor) -> Tensor:
        """Convert `levels` to codes: `min_code` + `levels` · `multiplier`."""
        return torch.addcmul(self.min_code, levels, self.multiplier)

    def compute_codes(self, values: Tensor) -> Tensor:
        """Quantize `values` to integer codes, stored in float32."""
        return self.encode_levels(
            self.compute_unrounded_levels(values).round_().clamp_(min=0).clamp_(max=self.quant_max)
        )

    def compute_code_scale(self) -> Tensor:
        """Return the dequantized difference between consecutive integer codes."""
        return (self.inverse_step_size * self.multiplier).reciprocal()

    def fake_quantize(self, values: Tensor) -> Tensor:
        """Quantize and dequantize `values`."""
        return (self.compute_codes(values) - self.min_code) * self.compute_code_scale() + self.range_min
