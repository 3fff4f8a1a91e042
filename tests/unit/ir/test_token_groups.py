"""Tests of the TokenGroupQuantize reference: group clip radii (DSTG), clipping (DCRP) and the DCRP guard."""

import math
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from camoquant.ir.ops import TOKEN_GROUP_QUANTIZE
from camoquant.ir.ops.token_groups import TokenGroupQuantizer
from camoquant.ir.schemas.constants import ScaleScope
from support.cases import generate_edge_case_activations
from unit.strategies import SEEDS

DSTG_QUANTIZER = TokenGroupQuantizer(channels=32, bits=4, group=32, max_multiplier=18)
LITERAL_DCRP_QUANTIZER = replace(DSTG_QUANTIZER, zero_rank=7, tau=1.0)
GUARDED_DCRP_QUANTIZER = replace(LITERAL_DCRP_QUANTIZER, floor=0.75)


@st.composite
def draw_quantizer(draw):
    """Draw a `TokenGroupQuantizer`, with or without DCRP."""
    bit_width, group_size = draw(st.integers(2, 8)), draw(st.sampled_from([8, 16, 32, 64, 128, 256]))
    quantizer = TokenGroupQuantizer(
        channels=draw(st.sampled_from([1, 3, 19, 32, 48, 111, 128, 330, 989])),
        bits=bit_width,
        group=group_size,
        max_multiplier=draw(st.sampled_from([127 // (2 ** (bit_width - 1) - 1), 1])),
        scope=draw(st.sampled_from(ScaleScope)).value,
        fixed_scale=draw(st.integers(1, 9)) / 96,
        radius_rank=draw(st.sampled_from([0, group_size - 1, group_size // 2])),
    )
    if not draw(st.booleans()):
        return quantizer
    return replace(
        quantizer,
        zero_rank=draw(st.integers(1, group_size // 2)),
        tau=draw(st.sampled_from([1.0, 0.2])),
        floor=draw(st.sampled_from([0.0, 0.75])),
    )


def compute_reference_radius(group, quantizer):
    """Return the clip radius of `group` for `quantizer` by the paper's algorithm and the guard, in unpadded float64."""
    sorted_magnitudes, quant_max = np.sort(np.abs(group)), 2 ** (quantizer.bits - 1) - 1
    radius = sorted_magnitudes[-1]

    def get_order_statistic(rank):
        return sorted_magnitudes[math.ceil(rank * len(group) / quantizer.group) - 1]

    if quantizer.radius_rank and get_order_statistic(quantizer.radius_rank) > radius / 1024:
        radius = get_order_statistic(quantizer.radius_rank)
    if not quantizer.zero_rank:
        return radius
    bounds = [quant_max * quantizer.tau * group.std(), 2 * quant_max * get_order_statistic(quantizer.zero_rank)]
    valid_bounds = [bound if bound > radius / 1024 else radius if quantizer.floor else 0 for bound in bounds]
    return max(min([radius, *valid_bounds]), quantizer.floor * radius)


def fake_quantize(x, quantizer):
    """Return `x` after quantization with `quantizer` and dequantization, without the padding channels."""
    codes, scale = TOKEN_GROUP_QUANTIZE(x, **asdict(quantizer))
    return (codes * scale)[..., : quantizer.channels]


@settings(max_examples=60)
@given(quantizer=draw_quantizer(), token_count=st.integers(1, 13), seed=SEEDS)
@example(quantizer=replace(LITERAL_DCRP_QUANTIZER, channels=111), token_count=7, seed=0)
@example(quantizer=replace(GUARDED_DCRP_QUANTIZER, channels=111), token_count=7, seed=0)
def test_clip_radius_matches_the_paper(quantizer, token_count, seed):
    torch.manual_seed(seed)
    x = generate_edge_case_activations(1, token_count, quantizer.channels)
    group_offsets = range(0, quantizer.channels, quantizer.group)
    expected = [
        [compute_reference_radius(token[start : start + quantizer.group], quantizer) for start in group_offsets]
        for token in x[0].double().numpy()
    ]
    np.testing.assert_allclose(
        quantizer.compute_group_scales(x).radius[0, :, : len(group_offsets), 0], expected, rtol=1e-5, atol=1e-5
    )


@settings(max_examples=60)
@given(quantizer=draw_quantizer(), token_shape=st.tuples(st.integers(1, 3), st.integers(1, 13)), seed=SEEDS)
@example(quantizer=replace(LITERAL_DCRP_QUANTIZER, channels=111), token_shape=(2, 13), seed=0)
@example(quantizer=replace(GUARDED_DCRP_QUANTIZER, channels=111), token_shape=(2, 13), seed=0)
def test_codes_are_nearest_levels_of_the_minimum_step_size_that_covers_the_radius(quantizer, token_shape, seed):
    torch.manual_seed(seed)
    x = generate_edge_case_activations(*token_shape, quantizer.channels)
    group_scales = quantizer.compute_group_scales(x)
    codes, scale = TOKEN_GROUP_QUANTIZE(x, **asdict(quantizer))
    assert not codes[..., quantizer.channels :].any()
    assert codes.shape[-1] % 16 == 0

    def expand_to_channels(tensor):
        return tensor.expand_as(group_scales.values).flatten(2)[..., : quantizer.channels].double()

    multiplier, radius, quant_max = (
        expand_to_channels(group_scales.multiplier),
        expand_to_channels(group_scales.radius),
        quantizer.quant_max,
    )
    step_size = multiplier * scale
    assert ((multiplier - 1) * scale * quant_max <= radius * (1 + 1e-6)).all()
    if quantizer.scope != ScaleScope.FIXED:
        assert (step_size * quant_max >= radius * (1 - 1e-6)).all()
    levels = codes[..., : quantizer.channels] / multiplier
    assert torch.equal(levels, levels.round())
    assert ((levels - (x / step_size).clamp(-quant_max, quant_max)).abs() <= 0.5 + 1e-4).all()


def test_codes_match_a_worked_example():
    x = torch.zeros(1, 16)
    x[0, :3], x[0, 8:11] = torch.tensor([126, -40, 8]), torch.tensor([10, -5, 0.9])
    codes, scale = TOKEN_GROUP_QUANTIZE(x, **asdict(replace(DSTG_QUANTIZER, channels=16, group=8)))
    assert scale.item() == 1
    assert codes[0].tolist() == [126, -36, 0, 0, 0, 0, 0, 0, 10, -4, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    "x", [torch.full((1, 32), 0.37), torch.linspace(-1, 1, 32).relu()[None]], ids=["constant", "relu"]
)
def test_guard_preserves_groups_that_literal_dcrp_quantizes_to_zero(x):
    assert fake_quantize(x, LITERAL_DCRP_QUANTIZER).abs().max() < 1e-5
    torch.testing.assert_close(fake_quantize(x, GUARDED_DCRP_QUANTIZER), fake_quantize(x, DSTG_QUANTIZER))


def test_guard_bounds_the_clip_radius_from_below():
    x = torch.cat([torch.full((31,), 0.01), torch.ones(1)])[None]
    assert fake_quantize(x, LITERAL_DCRP_QUANTIZER).max() == pytest.approx(0.14)
    assert fake_quantize(x, GUARDED_DCRP_QUANTIZER).max() == pytest.approx(0.75)


@pytest.mark.parametrize("scope", ScaleScope)
def test_image_result_is_independent_of_the_batch(scope):
    quantizer = replace(GUARDED_DCRP_QUANTIZER, scope=scope.value, fixed_scale=0.1)
    x = torch.randn(3, 5, 32) * torch.tensor([1.0, 50.0, 0.0]).view(3, 1, 1)
    assert torch.equal(fake_quantize(x, quantizer), torch.cat([fake_quantize(image[None], quantizer) for image in x]))
    assert not fake_quantize(x, quantizer)[2].any()
