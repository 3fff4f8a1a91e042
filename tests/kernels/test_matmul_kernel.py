"""Tests of the LowBitGemm and LowBitConv kernels: exact integer accumulators, scales and bias."""

import pytest
import torch

from camoquant.ir.ops import LOW_BIT_CONV, LOW_BIT_GEMM
from camoquant.ir.ops.low_bit_matmul import compute_conv_accumulators, compute_gemm_accumulators
from camoquant.ir.ops.packing import pack_weights
from support.cases import CONV_CASES, assert_matches_reference, create_conv_attributes, generate_matmul_operands

BIT_WIDTHS = [2, 3, 4, 8]
TILE_TACTICS = range(1, 8)
PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16}


def compute_kernel_accumulators(run_kernel, operands, channel_count, tactic=0, level_stride=1, **geometry):
    """Return the kernel's int32 accumulators, converted to float32, by running it with unit scales and a zero bias."""
    codes, row_scale, weights, zero_point, col_scale, bias = operands
    return run_kernel(
        LOW_BIT_CONV if geometry else LOW_BIT_GEMM,
        (codes, torch.ones_like(row_scale), weights, zero_point, torch.ones_like(col_scale), torch.zeros(bias.shape)),
        {"channels": channel_count, "spacing": level_stride, **geometry},
        tactic,
    )


def assert_exact_accumulators(run_kernel, operands, channel_count, tactic=0, level_stride=1, **geometry):
    """Compare the kernel's accumulators with the reference. A nonempty `geometry` selects the convolution."""
    codes, _, weights, zero_point, _, _ = operands
    accumulators = compute_kernel_accumulators(run_kernel, operands, channel_count, tactic, level_stride, **geometry)
    expected = (compute_conv_accumulators if geometry else compute_gemm_accumulators)(
        codes, weights, zero_point, channel_count=channel_count, level_stride=level_stride, **geometry
    )
    assert expected.abs().max() < 2**24  # Float32 then distinguishes each accumulator from its neighbors.
    assert torch.equal(accumulators.cpu().double(), expected.double())


@pytest.mark.parametrize("tactic", TILE_TACTICS)
@pytest.mark.parametrize("bits", BIT_WIDTHS)
@pytest.mark.parametrize(
    ("row_count", "channel_count", "output_channel_count"), [(1, 1, 1), (19, 111, 37), (131, 330, 132), (33, 1300, 18)]
)
def test_gemm_accumulators_are_exact(run_kernel, row_count, channel_count, output_channel_count, bits, tactic):
    operands, _ = generate_matmul_operands([row_count], channel_count, output_channel_count, bits)
    assert_exact_accumulators(
        run_kernel, operands, channel_count, tactic, level_stride=1 if bits == 8 else 1 + (row_count + tactic) % 2
    )


@pytest.mark.parametrize("tactic", TILE_TACTICS)
@pytest.mark.parametrize("case", CONV_CASES)
def test_conv_accumulators_are_exact(run_kernel, case, tactic):
    bits = BIT_WIDTHS[(tactic + len(case)) % len(BIT_WIDTHS)]
    input_shape, channel_count, output_channel_count, geometry = CONV_CASES[case]
    operands, _ = generate_matmul_operands(
        input_shape, channel_count, output_channel_count, bits, torch.Size(geometry["kernel_shape"]).numel()
    )
    assert_exact_accumulators(
        run_kernel, operands, channel_count, tactic, 1 if bits == 8 else 1 + tactic % 2, **geometry
    )


@pytest.mark.parametrize(
    ("row_count", "channel_count", "output_channel_count"),
    [(600, 64, 128), (300, 200, 64), (49, 768, 40), (200, 96, 3)],
)
def test_default_tactic_gives_exact_accumulators(run_kernel, row_count, channel_count, output_channel_count):
    assert_exact_accumulators(
        run_kernel, generate_matmul_operands([row_count], channel_count, output_channel_count, 4)[0], channel_count
    )


@pytest.mark.parametrize("bits", BIT_WIDTHS)
def test_maximum_magnitude_products_do_not_saturate(run_kernel, bits):
    """The AVX2 kernel accumulates partial sums in 16 bits before widening them."""
    (codes, row_scale, _, *remaining_operands), _ = generate_matmul_operands([7], 400, 17, bits)
    codes[::2, :400], codes[1::2, :400] = -127, 127
    assert_exact_accumulators(
        run_kernel,
        (codes, row_scale, pack_weights(torch.full((17, 1, 400), 2**bits - 1), bits), *remaining_operands),
        400,
    )


@pytest.mark.parametrize("max_level", [0, 1, 8, 9, 16, 17, 32, 33, 64, 65, 128])
@pytest.mark.parametrize("kernel_size", [None, 3])
def test_low_bit_codes_with_group_multipliers_give_exact_accumulators(run_kernel, max_level, kernel_size):
    """Without VNNI, the CPU kernel divides each group by its common divisor. The quotients bound its 16-bit sums."""
    geometry = create_conv_attributes((3, 3), pads=(1, 1, 1, 1)) if kernel_size else {}
    tap_count, channel_count = (9, 64) if kernel_size else (1, 440)
    (codes, row_scale, _, *remaining_operands), _ = generate_matmul_operands([1, 4, 5], channel_count, 67, 8, tap_count)
    levels = torch.randint(-max_level, min(max_level, 127) + 1, (20, channel_count))
    levels[:2], levels[2] = -max_level, min(max_level, 127)  # With the weights below, these give the extreme sums.
    levels[:3, ::32] = min(max_level, 1)
    multipliers = torch.randint(1, max(127 // max(max_level, 1), 1) + 1, (20, 14)).repeat_interleave(32, 1)
    codes.view(20, -1)[:, :channel_count] = levels * multipliers[:, :channel_count]
    weight_levels = torch.randint(256, (67, tap_count, channel_count))
    weight_levels[::2] = 255
    operands = (codes, row_scale, pack_weights(weight_levels, 8), *remaining_operands)
    assert_exact_accumulators(run_kernel, operands, channel_count, **geometry)


def test_accumulators_beyond_float32_precision_are_rounded_once(run_kernel):
    (codes, row_scale, _, *remaining_operands), _ = generate_matmul_operands([3], 4099, 2, 8)
    codes[:, :4099] = -127
    weights = pack_weights(torch.tensor([0, 255]).view(2, 1, 1).expand(2, 1, 4099), 8)
    accumulators = compute_kernel_accumulators(run_kernel, (codes, row_scale, weights, *remaining_operands), 4099)
    assert torch.equal(accumulators.cpu(), torch.tensor([[127 * 128 * 4099, -127 * 127 * 4099]] * 3).float())


@pytest.mark.parametrize("tactic", TILE_TACTICS)
def test_partial_sums_are_exact_beyond_float32_precision(run_kernel, tactic):
    """The first half of each row sums to more than 2^25, and the second half cancels all except a known remainder."""
    half_length = 4099
    (codes, row_scale, _, *remaining_operands), _ = generate_matmul_operands([3], 2 * half_length + 1, 2, 8)
    large_codes = torch.randint(100, 128, (3, half_length))
    remainders = torch.tensor([[1], [-3], [0]])
    codes[:, : 2 * half_length + 1] = torch.cat([large_codes, -large_codes.flip(1), remainders], 1)
    weights = pack_weights(torch.tensor([0, 255]).view(2, 1, 1).expand(2, 1, 2 * half_length + 1), 8)
    accumulators = compute_kernel_accumulators(
        run_kernel, (codes, row_scale, weights, *remaining_operands), 2 * half_length + 1, tactic
    )
    assert accumulators.tolist() == (remainders * torch.tensor([-128, 127])).tolist()


@pytest.mark.parametrize("tactic", TILE_TACTICS)
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("output_channel_count", [37, 40])
def test_epilogue_applies_scales_and_bias(run_kernel, output_channel_count, precision, tactic):
    input_shape, channel_count, _, geometry = CONV_CASES["padded_3x3"]
    for operator, tap_count, attributes in ((LOW_BIT_GEMM, 1, {}), (LOW_BIT_CONV, 9, geometry)):
        operands, _ = generate_matmul_operands(
            input_shape, channel_count, output_channel_count, 4, tap_count, PRECISIONS[precision]
        )
        actual = run_kernel(operator, operands, {"channels": channel_count, **attributes}, tactic)
        assert_matches_reference(operator, operands, {"channels": channel_count, **attributes}, actual)
