"""Tests of the CPU GEMM without VNNI, which accumulates in 16 bits for as long as a tile's codes rule out overflow."""

import pytest
import torch

from camoquant.ir.ops import LOW_BIT_GEMM
from camoquant.ir.ops.packing import pack_weights
from support.cases import generate_matmul_operands

CHANNEL_COUNT = 440
OUTPUT_CHANNEL_COUNT = 67
TILE_ROW_COUNT = 6


@pytest.mark.parametrize(
    ("bits", "max_code", "interval"), [(3, 127, 32), (4, 127, 32), (8, 16, 8), (8, 32, 4), (8, 64, 2)]
)
def test_sums_at_the_16_bit_limit_are_exact(run_kernel, bits, max_code, interval):
    """Each tile has one 16-bit sum that just fits or just overflows in `interval` iterations of 4 channels."""
    max_level, middle_level = 2**bits - 1, 2 ** (bits - 1)
    cases = [
        (excess, sign, pair_index, interval_index)
        for excess in (0, 1)
        for sign in (1, -1)
        for pair_index in (0, 1)
        for interval_index in (0, 1, (CHANNEL_COUNT - 1) // (4 * interval) - 1)
    ]
    (codes, row_scale, _, zero_point, col_scale, bias), _ = generate_matmul_operands(
        [len(cases) * TILE_ROW_COUNT], CHANNEL_COUNT, OUTPUT_CHANNEL_COUNT, bits
    )
    codes.zero_()
    for tile_index, (excess, sign, pair_index, interval_index) in enumerate(cases):
        row = codes[tile_index * TILE_ROW_COUNT + tile_index % TILE_ROW_COUNT]
        iterations = row.view(-1, 2, 2)[interval_index * interval : (interval_index + 1) * interval]
        quotient, remainder = divmod((2**15 - 1) // max_level + excess, 2 * interval)
        magnitudes = quotient + (torch.arange(2 * interval) < remainder)
        iterations[:, pair_index] = sign * magnitudes.view(-1, 2)
        iterations[0, 1 - pair_index] = torch.tensor([1, -max_code])  # No divisor, and the default interval is shorter.
    weights = pack_weights(torch.full((OUTPUT_CHANNEL_COUNT, 1, CHANNEL_COUNT), max_level), bits)
    scales = (torch.ones_like(row_scale), torch.ones_like(col_scale))
    operands = (
        codes,
        scales[0],
        weights,
        torch.full_like(zero_point, middle_level),
        scales[1],
        torch.zeros(bias.shape),
    )
    accumulators = run_kernel(LOW_BIT_GEMM, operands, {"channels": CHANNEL_COUNT})
    expected = (max_level - middle_level) * codes.long().sum(1, keepdim=True).expand(-1, OUTPUT_CHANNEL_COUNT)
    assert torch.equal(accumulators.cpu().long(), expected)
