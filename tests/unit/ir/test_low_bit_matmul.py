"""Tests of the LowBitGemm and LowBitConv references against integer arithmetic."""

import itertools

import numpy as np
import pytest
import torch

from camoquant.ir.ops import LOW_BIT_CONV, LOW_BIT_GEMM
from camoquant.ir.ops.low_bit_matmul import compute_conv_accumulators, compute_gemm_accumulators
from camoquant.ir.ops.packing import pack_weights
from support.cases import CONV_CASES, generate_matmul_operands


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("channel_count", [19, 9000])
def test_gemm_matches_integer_arithmetic(bits, channel_count):
    operands, centered_weights = generate_matmul_operands([2, 5], channel_count, 21, bits)
    codes, row_scale, weights, zero_point, column_scale, bias = operands
    codes[0, 0, :channel_count] = 127 * centered_weights[0, 0].sign()  # Maximizes the accumulator.
    accumulators = codes[..., :channel_count].long() @ centered_weights[:, 0].T
    assert torch.equal(
        compute_gemm_accumulators(codes, weights, zero_point, channel_count=channel_count).long(), accumulators
    )
    expected = accumulators.double() * row_scale * column_scale + bias
    torch.testing.assert_close(LOW_BIT_GEMM(*operands, channels=channel_count), expected.float())


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_level_stride_of_two_gives_odd_weights(bits):
    levels, quant_max = torch.randint(2**bits, (5, 1, 9000)), 2**bits - 1
    odd_weights = torch.arange(-quant_max, quant_max + 1, 2)[levels[:, 0]]
    codes = (127 * odd_weights.sign()).to(torch.int8)
    accumulators = compute_gemm_accumulators(
        codes, pack_weights(levels, bits), torch.full((5,), quant_max), channel_count=9000, level_stride=2
    )
    assert torch.equal(accumulators.long(), codes.long() @ odd_weights.T)


@pytest.mark.parametrize("case", CONV_CASES)
def test_conv_matches_a_loop_over_filter_taps(case):
    input_shape, channel_count, output_channel_count, geometry = CONV_CASES[case]
    kernel_shape, strides, pads, dilations = geometry.values()
    operands, centered_weights = generate_matmul_operands(
        input_shape, channel_count, output_channel_count, 4, kernel_shape[0] * kernel_shape[1]
    )
    codes, row_scale, weights, zero_point, column_scale, bias = operands
    padded_codes = np.pad(codes[..., :channel_count].long(), [(0, 0), pads[::2], pads[1::2], (0, 0)])
    height, width = (padded_codes.shape[axis + 1] - (kernel_shape[axis] - 1) * dilations[axis] for axis in range(2))
    accumulators = 0
    for tap_index, (row, column) in enumerate(itertools.product(*map(range, kernel_shape))):
        shifted_codes = padded_codes[:, row * dilations[0] :, column * dilations[1] :]
        accumulators += (
            shifted_codes[:, : height : strides[0], : width : strides[1]] @ centered_weights[:, tap_index].T.numpy()
        )
    assert np.array_equal(
        compute_conv_accumulators(codes, weights, zero_point, channel_count=channel_count, **geometry), accumulators
    )
    expected = torch.from_numpy(accumulators) * row_scale[:, :1, :1] * column_scale + bias
    torch.testing.assert_close(LOW_BIT_CONV(*operands, channels=channel_count, **geometry), expected)
