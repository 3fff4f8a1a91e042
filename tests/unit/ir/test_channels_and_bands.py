"""Tests of the ChannelQuantize, DctBandQuantize and LowBitBandGemm references against PyTorch and SciPy."""

import math

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import fft

from camoquant.ir.ops import CHANNEL_QUANTIZE, DCT_BAND_QUANTIZE, LOW_BIT_BAND_GEMM
from camoquant.ir.ops.dct import apply_dct, apply_inverse_dct, build_dct_basis
from camoquant.ir.ops.quantization_parameters import QuantizationParameters
from camoquant.quantization.methods.axisq.band_costs import build_band_parameters
from support.cases import (
    BAND_CASES,
    generate_edge_case_activations,
    generate_matmul_operands,
    generate_quantization_table,
)
from unit.strategies import SEEDS


@pytest.mark.parametrize("bits", [1, 2, 3, 5])
@settings(max_examples=5)
@given(row_count=st.integers(1, 500), channel_count=st.integers(1, 70), seed=SEEDS)
@example(row_count=500, channel_count=19, seed=0)
def test_channel_quantize_matches_torch_per_channel_affine(bits, row_count, channel_count, seed):
    torch.manual_seed(seed)
    x, quant_max = torch.randn(row_count, channel_count), 2**bits - 1
    step_size, zero_point = (
        2.0 ** torch.randint(-3, 1, (channel_count,)),
        torch.randint(quant_max + 1, (channel_count,)),
    )
    multiplier = torch.randint(1, 127 // quant_max + 1, (channel_count,)).float()
    parameters = QuantizationParameters(
        -zero_point * step_size,
        1 / step_size,
        torch.full((channel_count,), float(quant_max)),
        multiplier,
        -zero_point * multiplier,
    )
    codes, scale = CHANNEL_QUANTIZE(x, parameters.build_table(), channels=channel_count)
    expected = torch.fake_quantize_per_channel_affine(x, step_size, zero_point.int(), 1, 0, quant_max)
    torch.testing.assert_close(codes[:, :channel_count] * scale * step_size / multiplier, expected)
    assert codes.shape == (row_count, 16 * math.ceil(channel_count / 16)) and not codes[:, channel_count:].any()


@settings(max_examples=8)
@given(channel_count=st.integers(1, 40), bit_widths=st.lists(st.integers(1, 4), min_size=1, unique=True), seed=SEEDS)
@example(channel_count=24, bit_widths=[1, 2, 3, 4], seed=0)
def test_channel_code_count_matches_its_bit_width(channel_count, bit_widths, seed):
    torch.manual_seed(seed)
    parameters = generate_quantization_table(channel_count, bit_widths)
    x = torch.linspace(-99, 99, 9999)[:, None].expand(-1, channel_count)
    codes, _ = CHANNEL_QUANTIZE(x, parameters, channels=channel_count)
    assert [len(column.unique()) for column in codes.T[:channel_count]] == (
        QuantizationParameters(*parameters).quant_max + 1
    ).tolist()
    assert (codes.int().diff(dim=0) >= 0).all()


def test_dct_matches_scipy_and_is_invertible():
    feature_map = torch.randn(2, 8, 15, 3)
    bands = apply_dct(feature_map, build_dct_basis([4, 5]), [4, 5])
    expected = fft.dctn(feature_map[1, 4:, 5:10].numpy(), axes=(0, 1), norm="ortho")
    np.testing.assert_allclose(bands[1, 1, 1].view(4, 5, 3), expected, atol=1e-5)
    torch.testing.assert_close(apply_inverse_dct(bands, build_dct_basis([4, 5]), [4, 5]), feature_map)


@pytest.mark.parametrize("weight_bits", [2, 3, 4])
@pytest.mark.parametrize("case", BAND_CASES)
def test_band_gemm_matches_the_operation_order_of_the_paper(case, weight_bits):
    """The float64 reference follows the paper: DCT, quantization, inverse DCT, then the Linear."""
    (feature_map_count, height, width), channel_count, output_channel_count, tile_size, _ = BAND_CASES[case]
    x, bits = (
        generate_edge_case_activations(feature_map_count, height, width, channel_count),
        torch.tensor([0, 2, 3, 4, 5, 6]),
    )
    bits = bits[torch.randint(6, (tile_size[0] * tile_size[1],))].index_fill(0, torch.tensor(0), 4)
    quant_max = 2.0**bits - 1
    step_size, zero_point = (
        (torch.rand(len(bits)) + 0.5) * 8 / (quant_max + 1),
        (torch.rand(len(bits)) * 2 * quant_max).round() / 2,
    )
    (_, _, *constants), centered_weights = generate_matmul_operands(
        [1], channel_count, output_channel_count, weight_bits
    )
    weight, bias = (centered_weights[:, 0] * constants[2][:, None]).double().numpy(), constants[3].numpy()

    tiles = (
        x.double()
        .numpy()
        .reshape(feature_map_count, -1, tile_size[0], width // tile_size[1], tile_size[1], channel_count)
    )
    band_tables = [
        table.double().numpy().reshape(tile_size[0], 1, tile_size[1], 1) for table in (step_size, zero_point, quant_max)
    ]
    unrounded_levels = fft.dctn(tiles, axes=(2, 4), norm="ortho") / band_tables[0] + band_tables[1]
    dequantized_coefficients = (unrounded_levels.round().clip(0, band_tables[2]) - band_tables[1]) * band_tables[0]
    expected = fft.idctn(dequantized_coefficients, axes=(2, 4), norm="ortho").reshape(x.shape) @ weight.T + bias

    band_indices, attributes = bits.nonzero()[:, 0], {"channels": channel_count, "tile": tile_size}
    parameters = build_band_parameters(
        step_size[band_indices], -2 * zero_point[band_indices], bits[band_indices]
    ).build_table()
    identity_smoothing = torch.stack([torch.zeros(channel_count), torch.ones(channel_count)])
    codes, scale = DCT_BAND_QUANTIZE(x, identity_smoothing, band_indices.int(), parameters, **attributes)
    assert codes.shape[3] == bits.count_nonzero()
    actual = LOW_BIT_BAND_GEMM(codes, scale, *constants, band_indices.int(), **attributes)
    np.testing.assert_allclose(actual, expected, atol=2e-5 * np.abs(expected).max())
