"""The candidate activation quantizers of a layer in `tdq`."""

import math
from dataclasses import replace

from camoquant.ir.layers import Layer
from camoquant.ir.ops.token_groups import TokenGroupQuantizer
from camoquant.ir.schemas.constants import MAX_CODE, ScaleScope
from camoquant.quantization.methods.tdq.config import TdqConfig


def build_candidate_quantizers(
    config: TdqConfig, layer: Layer, bit_width: int, max_abs_value: float
) -> list[TokenGroupQuantizer]:
    """Build the candidate quantizers for a layer's input.

    Args:
        config: The grouping, percentile and DCRP options.
        layer: The layer whose input is quantized.
        bit_width: The number of bits per activation.
        max_abs_value: The input's maximum magnitude during calibration, which determines a fixed scale.

    Returns:
        One quantizer, or two if calibration decides on DCRP: first without DCRP, then with DCRP.
    """
    quantizer = TokenGroupQuantizer(layer.weight.shape[2], bit_width, config.group, max_multiplier=1)
    # The modulo encodes the last rank, which is the group maximum, as 0.
    radius_rank = 0 if layer.is_stem else math.ceil(config.percentile / 100 * config.group) % config.group
    quantizer = replace(quantizer, max_multiplier=MAX_CODE // quantizer.quant_max, radius_rank=radius_rank)
    if layer.geometry and config.conv_scale == "calibrated":
        quantizer = set_fixed_scale(quantizer, max_abs_value)
    elif layer.geometry:
        quantizer = replace(quantizer, scope=ScaleScope.IMAGE.value)
    if config.dcrp == "off" or layer.is_stem:
        return [quantizer]
    min_radius_ratio = 0.0 if config.dcrp == "literal" else config.dcrp_floor
    dcrp_quantizer = replace(
        quantizer, zero_rank=math.ceil(config.zr * config.group), tau=config.tau, floor=min_radius_ratio
    )
    return [quantizer, dcrp_quantizer] if config.dcrp == "auto" else [dcrp_quantizer]


def set_fixed_scale(quantizer: TokenGroupQuantizer, max_abs_value: float) -> TokenGroupQuantizer:
    """Return a copy of `quantizer` with the static scale at which its maximum code represents `max_abs_value`."""
    scale = max_abs_value / (quantizer.quant_max * quantizer.max_multiplier)
    return replace(quantizer, scope=ScaleScope.FIXED.value, fixed_scale=scale)
