"""Tests of the BalancedQuantize reference against a float64 implementation and against fake quantization."""

import math
from dataclasses import asdict, replace

import numpy as np
import scipy.linalg
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from camoquant.ir.ops import BALANCED_QUANTIZE
from camoquant.ir.ops.balanced import BalancedQuantizer
from camoquant.ir.schemas.constants import ScaleScope
from support.cases import generate_edge_case_activations
from unit.strategies import SEEDS


@st.composite
def draw_quantizer(draw):
    """Draw a `BalancedQuantizer`. Rotated values are signed, so only a quantizer without rotation can be unsigned."""
    channel_count = draw(st.sampled_from([32, 1, 3, 19, 24, 48, 96, 110, 128, 320, 992, 10304]))
    rotation_size = math.gcd(channel_count, draw(st.sampled_from([32, 16, 8, 4, 2, 1])))
    return BalancedQuantizer(
        channels=channel_count,
        bits=draw(st.integers(1, 8)),
        rotation=rotation_size,
        is_unsigned=int(rotation_size == 1 and draw(st.booleans())),
        scope=draw(st.sampled_from([ScaleScope.TOKEN, ScaleScope.IMAGE])).value,
        reach=draw(st.sampled_from([1.0, 0.875, 0.375])),
    )


OPERAND_OPTIONS = st.fixed_dictionaries(
    {
        "token_shape": st.sampled_from([(57,), (3, 19), (2, 5, 7)]),
        "dtype": st.sampled_from([torch.float32, torch.float16]),
        "has_offsets": st.booleans(),
        "seed": SEEDS,
    }
)
DEFAULT_OPERAND_OPTIONS = {"token_shape": (57,), "dtype": torch.float32, "has_offsets": False, "seed": 0}
ONE_BIT_QUANTIZER = BalancedQuantizer(96, bits=1, rotation=32, is_unsigned=0, scope=ScaleScope.TOKEN.value, reach=1.0)


def generate_operands(channel_count, token_shape, dtype, has_offsets, seed):
    """Return activations of shape [*token_shape, channel_count] and a smoothing table, with values from `seed`."""
    torch.manual_seed(seed)
    x = generate_edge_case_activations(*token_shape, channel_count).to(dtype)
    return x, torch.stack([torch.randn(channel_count) / 4 * has_offsets, 0.5 + torch.rand(channel_count)])


def get_valid_codes(bits, is_unsigned):
    """Return the codes of a `bits`-bit grid at multiplier 1, which start at 0 if `is_unsigned`."""
    quant_max = min(2**bits - 1, 127)
    return np.arange(quant_max + 1) if is_unsigned else np.arange(-quant_max, quant_max + 1, 1 if bits == 8 else 2)


@settings(max_examples=40)
@given(quantizer=draw_quantizer(), operand_options=OPERAND_OPTIONS)
@example(quantizer=ONE_BIT_QUANTIZER, operand_options=DEFAULT_OPERAND_OPTIONS)
@example(quantizer=replace(ONE_BIT_QUANTIZER, bits=8), operand_options=DEFAULT_OPERAND_OPTIONS)
@example(
    quantizer=replace(ONE_BIT_QUANTIZER, bits=8, rotation=1, is_unsigned=1), operand_options=DEFAULT_OPERAND_OPTIONS
)
@example(  # One group has the unrounded multiplier 12.000004.
    quantizer=BalancedQuantizer(10304, bits=2, rotation=1, is_unsigned=0, scope=ScaleScope.IMAGE.value, reach=1.0),
    operand_options={"token_shape": (2, 5, 7), "dtype": torch.float16, "has_offsets": True, "seed": 20918329},
)
def test_each_code_is_the_nearest_level_of_its_group(quantizer, operand_options):
    attributes = asdict(quantizer)
    x, smoothing_table = generate_operands(quantizer.channels, **operand_options)
    codes, scale = BALANCED_QUANTIZE(x, smoothing_table, **attributes)
    channel_count, rotation_size = attributes["channels"], attributes["rotation"]
    assert not codes[..., channel_count:].any()
    valid_codes = get_valid_codes(attributes["bits"], attributes["is_unsigned"])
    assert len(valid_codes) <= 2 ** attributes["bits"]

    smoothed_activations = ((x.double() - smoothing_table[0]) * smoothing_table[1]).numpy()
    rows = (smoothed_activations.reshape(-1, rotation_size) @ scipy.linalg.hadamard(rotation_size)).reshape(
        -1, channel_count
    )
    rows /= scale.reshape(-1, 1).double().numpy()
    for start in range(0, min(channel_count, 512), 32):
        group_values = rows[:, start : start + 32]
        actual_codes = codes.flatten(0, -2)[:, start : start + group_values.shape[1]].numpy()
        unrounded_multiplier = np.abs(group_values).max(1, keepdims=True) * attributes["reach"] / valid_codes[-1]
        assert (unrounded_multiplier <= 127 // valid_codes[-1] + 1e-3).all()
        # Within 1e-5 of an integer, float32 rounding decides between two multipliers.
        lower_multiplier, upper_multiplier = (
            np.ceil(unrounded_multiplier + offset).clip(1, 127 // valid_codes[-1]) for offset in (-1e-5, 1e-5)
        )
        uses_lower_multiplier = np.isin(actual_codes / lower_multiplier, valid_codes).all(1, keepdims=True)
        multiplier = np.where(uses_lower_multiplier, lower_multiplier, upper_multiplier)
        assert np.isin(actual_codes / multiplier, valid_codes).all()
        min_distance = np.abs(group_values[..., None] - multiplier[..., None] * valid_codes).min(-1)
        assert (np.abs(actual_codes - group_values) <= min_distance + 1e-3).all()


@given(quantizer=draw_quantizer(), operand_options=OPERAND_OPTIONS)
@example(quantizer=ONE_BIT_QUANTIZER, operand_options=DEFAULT_OPERAND_OPTIONS)
@example(quantizer=replace(ONE_BIT_QUANTIZER, bits=8), operand_options=DEFAULT_OPERAND_OPTIONS)
def test_fake_quantization_matches_the_deployed_operator(quantizer, operand_options):
    x, smoothing_table = generate_operands(quantizer.channels, **operand_options)
    codes, scale = BALANCED_QUANTIZE(x, smoothing_table, **asdict(quantizer))
    fake_quantized = quantizer.fake_quantize(quantizer.smooth_and_rotate(x, smoothing_table))
    torch.testing.assert_close(fake_quantized, codes[..., : quantizer.channels] * scale, rtol=1e-6, atol=0)
