"""The trainable channel and band quantizers of `axisq`. Their bit widths are fixed before reconstruction."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from camoquant.ir.ops import CHANNEL_QUANTIZE, DCT_BAND_QUANTIZE
from camoquant.ir.ops.dct import apply_dct, apply_inverse_dct, build_dct_basis
from camoquant.ir.ops.quantization_parameters import QuantizationParameters
from camoquant.ir.schemas.constants import MAX_CODE
from camoquant.quantization.lowering import QuantizerSpec
from camoquant.quantization.methods.axisq.quantization_points import AxisqQuantizationPoint
from camoquant.quantization.methods.axisq.ranges import MIN_CHANNEL_MAGNITUDE_RATIO, ChannelRanges
from camoquant.quantization.reconstruction.qdrop import RoundingFunction
from camoquant.quantization.reconstruction.student import TrainableQuantizer

SMOOTHING_ALPHA = 0.75
"""The migration strength: how much of the variation in channel magnitude moves from the inputs to the weights."""

TIE_BREAK_OFFSET = 2.0**-8
"""The shift of each band's rounding thresholds, in step sizes.

Without a level at zero, the zero coefficients of a constant tile lie on a threshold, and their rounding would depend on
each runtime's floating-point error. The sign of the shift is random per band: with equal signs, the bands' errors
would sum to an impulse in the tile's corner.
"""


def compute_smoothing_factors(point: AxisqQuantizationPoint, ranges: ChannelRanges) -> Tensor:
    """Return the per-channel factors that divide the input of `point` and multiply the weights.

    The factors reduce the differences between the channels' standard deviations in `ranges`.
    """
    weight_norms = torch.stack([layer.weight.square().sum((0, 1)) for layer in point.layers]).sum(0).sqrt()
    weight_norms = (
        weight_norms.clamp(min=MIN_CHANNEL_MAGNITUDE_RATIO * weight_norms.mean())
        .clamp(min=1e-12)
        .to(ranges.standard_deviation.device)
    )
    smoothing_factors = ranges.standard_deviation**SMOOTHING_ALPHA / weight_norms ** (1 - SMOOTHING_ALPHA)
    return smoothing_factors * (ranges.standard_deviation / smoothing_factors).mean()


def build_band_smoothing_table(point: AxisqQuantizationPoint, ranges: ChannelRanges) -> Tensor:
    """Build DctBandQuantize's channel offsets and smoothing scales, shape [2, channels], for `point` from `ranges`."""
    return torch.stack([ranges.mean, compute_smoothing_factors(point, ranges).reciprocal()])


def build_symmetric_parameters(ranges: ChannelRanges) -> QuantizationParameters:
    """Build 8-bit parameters that cover `ranges` without clipping. They are symmetric so that the codes fit in int8."""
    clip_radius = ranges.max_abs_value.maximum(ranges.standard_deviation)
    max_code = torch.full_like(clip_radius, MAX_CODE)
    return QuantizationParameters(-clip_radius, max_code / clip_radius, 2 * max_code, max_code / max_code, -max_code)


def build_integer_parameters(
    point: AxisqQuantizationPoint, ranges: ChannelRanges, parameters: QuantizationParameters
) -> QuantizationParameters:
    """Assign each channel an integer multiplier and a minimum code, such that its codes fit in int8.

    The multiplier brings the channel's code scale as close as possible to a common multiple of its smoothing factor.

    Args:
        point: The quantization point.
        ranges: The point's channel statistics.
        parameters: The fitted quantizers, whose codes equal their levels.
    """
    step_size, quant_max = parameters.inverse_step_size.reciprocal(), parameters.quant_max
    if point.is_padded:  # Code 0 must represent the value 0, so every level must be within int8 range of that value.
        step_size = step_size.maximum(parameters.range_min.abs() / (MAX_CODE - quant_max).clamp(min=MAX_CODE // 2))
    zero_point = ((0 if point.is_padded else ranges.mean) - parameters.range_min) / step_size
    zero_point = zero_point.clamp(quant_max - MAX_CODE, torch.full_like(quant_max, MAX_CODE))
    max_multiplier = (MAX_CODE / zero_point.abs().maximum((quant_max - zero_point).abs())).floor().clamp(min=1)
    smoothed_step_size = step_size / compute_smoothing_factors(point, ranges)
    base_step_size = (smoothed_step_size / max_multiplier).quantile(0.99)
    multiplier = (smoothed_step_size / base_step_size).round().clamp(min=1).minimum(max_multiplier)
    min_code = -(zero_point * multiplier).round()
    range_min = min_code * step_size / multiplier if point.is_padded else parameters.range_min
    return QuantizationParameters(range_min, step_size.reciprocal(), quant_max, multiplier, min_code)


def _quantize_to_levels(values: Tensor, parameters: QuantizationParameters, round_levels: RoundingFunction) -> Tensor:
    return round_levels(
        torch.addcmul(-parameters.range_min * parameters.inverse_step_size, values, parameters.inverse_step_size),
        parameters.quant_max,
    )


class ChannelQuantizer(TrainableQuantizer):
    """A per-channel quantizer with trainable thresholds. The code scales are folded into the weights and stay fixed."""

    initial_parameter_table: Tensor

    def __init__(
        self, point: AxisqQuantizationPoint, ranges: ChannelRanges, parameters: QuantizationParameters
    ) -> None:
        """Initialize the quantizer.

        Args:
            point: The quantization point. If a consumer layer pads its input, the channel offsets are 0.
            ranges: The point's channel statistics.
            parameters: The initial quantization parameters of each channel.
        """
        folded_scale = parameters.compute_code_scale()
        offset = 0 * folded_scale if point.is_padded else parameters.range_min - folded_scale * parameters.min_code
        super().__init__(point.layers, offset, folded_scale, ranges.mean, ranges.standard_deviation)
        self.register_buffer("initial_parameter_table", parameters.build_table())
        self.log_step_scale, self.origin_offset = (nn.Parameter(torch.zeros_like(folded_scale)) for _ in range(2))

    def forward(self, layer_input: Tensor, round_levels: RoundingFunction, dtype: torch.dtype) -> Tensor:
        parameters = self._compute_quantization_parameters()
        levels = _quantize_to_levels(self.layers[0].convert_to_channels_last(layer_input), parameters, round_levels)
        return parameters.encode_levels(levels).to(dtype)

    def export_constants(self) -> list[Tensor]:
        return [self._compute_quantization_parameters().build_table()]

    def build_quantizer_spec(self, constants: Sequence[Tensor]) -> QuantizerSpec:
        return QuantizerSpec(CHANNEL_QUANTIZE, {"channels": len(self.folded_scale)}, constants)

    def _compute_quantization_parameters(self) -> QuantizationParameters:
        initial_parameters = QuantizationParameters(*self.initial_parameter_table)
        step_scale = self.log_step_scale.exp()
        range_size = initial_parameters.quant_max / initial_parameters.inverse_step_size
        range_min = initial_parameters.range_min + range_size * (self.origin_offset + 1 - step_scale) / 2
        return initial_parameters._replace(
            range_min=range_min, inverse_step_size=initial_parameters.inverse_step_size / step_scale
        )


class BandQuantizer(TrainableQuantizer):
    """A DCT band quantizer with a trainable step size per band, and a trainable offset and scale per channel."""

    initial_parameter_table: Tensor
    band_indices: Tensor
    basis: Tensor

    def __init__(
        self,
        point: AxisqQuantizationPoint,
        ranges: ChannelRanges,
        band_indices: Tensor,
        parameters: QuantizationParameters,
    ) -> None:
        """Initialize the quantizer.

        Args:
            point: The quantization point, which must have a tiling.
            ranges: The point's channel statistics.
            band_indices: The row-major indices of the bands with a nonzero bit width.
            parameters: The initial quantization parameters of the bands in `band_indices`.
        """
        assert point.tiling
        folded_scale = compute_smoothing_factors(point, ranges)
        super().__init__(point.layers, ranges.mean, folded_scale, ranges.mean, ranges.standard_deviation)
        self._convert_to_feature_map, self._tiling = point.convert_to_tokens, point.tiling
        generator = torch.Generator().manual_seed(0)
        signs = torch.randint(2, band_indices.shape, generator=generator).to(band_indices.device) * 2 - 1
        parameters = parameters._replace(
            range_min=parameters.range_min + TIE_BREAK_OFFSET * signs / parameters.inverse_step_size
        )
        self.register_buffer("initial_parameter_table", parameters.build_table())
        self.register_buffer("band_indices", band_indices.int())
        self.register_buffer("basis", build_dct_basis(point.tiling.tile_size, band_indices))
        self.log_step_scale = nn.Parameter(torch.zeros_like(parameters.quant_max))
        self.log_smoothing_scale, self.mean_offset = (nn.Parameter(torch.zeros_like(folded_scale)) for _ in range(2))

    def forward(self, layer_input: Tensor, round_levels: RoundingFunction, dtype: torch.dtype) -> Tensor:
        offset, smoothing_scale = self._compute_smoothing_table()
        parameters = QuantizationParameters(*self._compute_quantization_parameters().build_table()[..., None])
        smoothed_input = torch.addcmul(
            -offset * smoothing_scale, self._convert_to_feature_map(layer_input), smoothing_scale
        )
        coefficients = apply_dct(smoothed_input.to(dtype), self.basis.to(dtype), self._tiling.tile_size)
        code_scale = parameters.compute_code_scale()
        return torch.addcmul(
            parameters.min_code * code_scale,
            _quantize_to_levels(coefficients, parameters, round_levels),
            parameters.multiplier * code_scale,
        ).to(dtype)

    def convert_to_tokens(self, rows: Tensor) -> Tensor:
        feature_map = apply_inverse_dct(rows, self.basis.to(rows.dtype), self._tiling.tile_size)
        return feature_map.reshape(-1, *self._tiling.token_layout.token_shape, feature_map.shape[-1])

    def export_constants(self) -> list[Tensor]:
        return [
            self._compute_smoothing_table(),
            self.band_indices,
            self._compute_quantization_parameters().build_table(),
        ]

    def build_quantizer_spec(self, constants: Sequence[Tensor]) -> QuantizerSpec:
        attributes = {"channels": len(self.folded_scale), "tile": list(self._tiling.tile_size)}
        return QuantizerSpec(DCT_BAND_QUANTIZE, attributes, constants, self._tiling.token_layout)

    def _compute_smoothing_table(self) -> Tensor:
        return torch.stack(
            [
                self.offset + self.mean_offset * self.standard_deviation,
                self.log_smoothing_scale.exp() / self.folded_scale,
            ]
        )

    def _compute_quantization_parameters(self) -> QuantizationParameters:
        initial_parameters = QuantizationParameters(*self.initial_parameter_table)
        step_scale = self.log_step_scale.exp()
        return initial_parameters._replace(
            range_min=initial_parameters.range_min * step_scale,
            inverse_step_size=initial_parameters.inverse_step_size / step_scale,
        )
