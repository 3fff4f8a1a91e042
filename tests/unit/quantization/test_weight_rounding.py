"""Tests of weight quantization: min-max and clipped grids, GPTQ and input statistics."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from camoquant.ir.layers import ConvGeometry, Layer
from camoquant.quantization import statistics
from camoquant.quantization.gptq import DAMPING_PER_FEATURE_TO_ROW_RATIO, DAMPING_RATIO, compute_gptq_levels
from camoquant.quantization.weight_rounding import compute_min_max_grid, search_clipped_grid
from support.cases import CONV_CASES
from unit.strategies import SEEDS


def generate_correlated_inputs(row_count, feature_count):
    """Return a [`row_count`, `feature_count`] matrix: a rank-12 signal plus unit Gaussian noise."""
    return torch.randn(row_count, 12) @ torch.randn(12, feature_count) + torch.randn(row_count, feature_count)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@settings(max_examples=5)
@given(shape=st.tuples(st.integers(4, 12), st.integers(1, 100)), seed=SEEDS)
@example(shape=(8, 50), seed=0)
def test_nearest_levels_are_within_half_a_step_and_fit_int8(bits, shape, seed):
    """The first four rows are zero, near zero, positive and negative."""
    torch.manual_seed(seed)
    weight = torch.randn(shape)
    weight[0], weight[1], weight[2], weight[3] = 0, 1e-9 * weight[1], weight[2].abs() + 3, -weight[3].abs()
    grid = compute_min_max_grid(weight, bits)
    levels = grid.quantize_weight(weight)
    assert ((grid.dequantize_levels(levels) - weight).abs() <= 0.5001 * grid.scale).all()
    assert levels.min() >= 0 and levels.max() < 2**bits
    assert (levels - grid.zero_point).abs().max() <= 127


def test_grid_search_clips_an_outlier_weight_only_if_its_input_energy_is_low():
    weight = torch.randn(6, 200)
    weight[:, 0] = 12
    low_energy, high_energy = torch.ones(200), torch.ones(200)
    low_energy[0], high_energy[0] = 0, 1e4
    clipped_grid, unclipped_grid = (search_clipped_grid(weight, 4, energy) for energy in (low_energy, high_energy))
    assert clipped_grid.dequantize_levels(clipped_grid.quantize_weight(weight))[:, 0].max() < 9
    assert unclipped_grid.dequantize_levels(unclipped_grid.quantize_weight(weight))[:, 0].min() > 11.5


def test_gptq_equals_solving_for_the_remaining_weights_after_each_rounding():
    x, weight = generate_correlated_inputs(400, 150).double(), torch.randn(5, 150).double()
    grid, second_moment = compute_min_max_grid(weight, 3), x.T @ x
    hessian = second_moment + (
        DAMPING_RATIO + DAMPING_PER_FEATURE_TO_ROW_RATIO * 150 / 400
    ) * second_moment.diag().mean() * torch.eye(150)
    column_order = second_moment.diag().argsort(descending=True)
    expected, updated_weight = torch.empty_like(weight), weight.clone()
    for quantized_count in range(1, 151):
        quantized_columns, remaining_columns = column_order[:quantized_count], column_order[quantized_count:]
        expected[:, quantized_columns[-1:]] = grid.quantize_weight(updated_weight[:, quantized_columns[-1:]])
        error = weight[:, quantized_columns] - grid.dequantize_levels(expected[:, quantized_columns])
        updated_weight[:, remaining_columns] = (
            weight[:, remaining_columns]
            + torch.linalg.solve(
                hessian[remaining_columns][:, remaining_columns],
                hessian[remaining_columns][:, quantized_columns] @ error.T,
            ).T
        )
    assert torch.equal(compute_gptq_levels(weight, grid, [second_moment], 400), expected)


@pytest.mark.parametrize("block_size", [4608, 64])
def test_gptq_has_lower_error_than_nearest_rounding_on_held_out_inputs(monkeypatch, block_size):
    monkeypatch.setattr(statistics, "MOMENT_BLOCK_SIZE", block_size)
    calibration_inputs, held_out_inputs = generate_correlated_inputs(1000, 150).chunk(2)
    weight = torch.randn(20, 150)
    input_statistics = statistics.InputStatistics(Layer("", None, weight[:, None], None, None, False))
    input_statistics.accumulate_image(0, calibration_inputs)
    grid = compute_min_max_grid(weight, 4)
    nearest_error, gptq_error = (
        (held_out_inputs @ (grid.dequantize_levels(levels) - weight).T).norm()
        for levels in (
            grid.quantize_weight(weight),
            compute_gptq_levels(weight, grid, input_statistics.compute_second_moments(), input_statistics.row_count),
        )
    )
    assert gptq_error < 0.7 * nearest_error


def test_second_moments_equal_the_gram_matrix():
    rows = torch.randn(90, 700)
    input_statistics = statistics.InputStatistics(Layer("", None, torch.zeros(1, 1, 700), None, None, False))
    for index, image_rows in enumerate(rows.chunk(2)):
        input_statistics.accumulate_image(index, image_rows)
    torch.testing.assert_close(input_statistics.compute_second_moments(), [rows.T @ rows], atol=1e-4, rtol=1e-5)


def test_gptq_with_zero_inputs_rounds_to_the_nearest_level():
    weight = torch.randn(4, 9)
    grid = search_clipped_grid(weight, 4, torch.zeros(9))
    assert torch.equal(
        compute_gptq_levels(weight, grid, [torch.zeros(9, 9)], 10),
        compute_min_max_grid(weight, 4).quantize_weight(weight),
    )


@pytest.mark.parametrize("case", CONV_CASES)
def test_patch_layout_matches_the_weight_layout(case):
    input_shape, channel_count, output_channel_count, geometry = CONV_CASES[case]
    weight = torch.randn(output_channel_count, torch.Size(geometry["kernel_shape"]).numel(), channel_count)
    layer, tokens = (
        Layer("", None, weight, None, ConvGeometry(**geometry), False),
        torch.randn(*input_shape, channel_count),
    )
    torch.testing.assert_close(
        layer.extract_patches(tokens).flatten(3) @ weight.flatten(1).T, layer.apply_weight(tokens), rtol=1e-4, atol=1e-4
    )
