"""Unit tests of the `auto` method's bit allocation, weight grids, graph analyses and effective bit counts."""

import itertools
import math
import random

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import camoquant
from camoquant.frontend.capture.capture import capture_graph
from camoquant.frontend.models import load_model
from camoquant.ir.analysis.find_layers import find_layers
from camoquant.ir.analysis.residuals import find_residual
from camoquant.quantization.bit_widths import select_bit_widths
from camoquant.quantization.methods.auto.allocation import allocate_bit_widths
from camoquant.quantization.methods.auto.config import AutoConfig
from camoquant.quantization.methods.auto.quantization_points import find_quantization_points
from camoquant.quantization.weight_rounding import compute_midrise_grid, search_clipped_grid
from support.tiny import Lambda

CANDIDATE_BIT_WIDTHS = (2, 3, 4, 5)


def compute_total_cost(layer_statistics, bit_widths, bit_budget):
    """Return the cost of `bit_widths` for (element_count, sensitivity) pairs, or infinity above `bit_budget`."""
    bit_count = sum(element_count * bits for (element_count, _), bits in zip(layer_statistics, bit_widths, strict=True))
    if bit_count > bit_budget:
        return math.inf
    return sum(sensitivity / 4**bits for (_, sensitivity), bits in zip(layer_statistics, bit_widths, strict=True))


def compute_optimal_cost(layer_statistics, bit_budget):
    """Return the minimum cost of `layer_statistics` within `bit_budget`, by brute-force search."""
    allocations = itertools.product(CANDIDATE_BIT_WIDTHS, repeat=len(layer_statistics))
    return min(compute_total_cost(layer_statistics, bit_widths, bit_budget) for bit_widths in allocations)


def compute_greedy_cost(layer_statistics, bit_budget):
    """Return the cost of the result of `allocate_bit_widths`, or infinity if it exceeds `bit_budget`."""
    costs, element_counts = {}, {}
    for index, (element_count, sensitivity) in enumerate(layer_statistics):
        costs[index] = {bits: sensitivity / 4**bits for bits in CANDIDATE_BIT_WIDTHS}
        element_counts[index] = element_count
    return compute_total_cost(
        layer_statistics, allocate_bit_widths(costs, element_counts, bit_budget).values(), bit_budget
    )


@settings(max_examples=30)
@given(
    layers=st.lists(st.tuples(st.integers(1, 5), st.floats(0.01, 100)), min_size=1, max_size=6),
    mean_bits=st.sampled_from([3, 2, 2.5, 3.3, 4, 5]),
)
@example(layers=[(5, 1.0), (2, 2.0)], mean_bits=3)  # The greedy cost is 1.375 times the optimum.
def test_bit_allocation_meets_the_budget_and_is_within_one_upgrade_of_optimal(layers, mean_bits):
    """For convex costs, greedy allocation is optimal for the bits that it has used when an upgrade first does not fit.

    Fewer than `max(element_counts)` bits remain then. So the cost is at most the optimum for `reduced_budget`.
    """
    element_counts = [element_count for element_count, _ in layers]
    bit_budget = math.floor(mean_bits * sum(element_counts))
    reduced_budget = max(bit_budget - max(element_counts) + 1, min(CANDIDATE_BIT_WIDTHS) * sum(element_counts))
    assert compute_greedy_cost(layers, bit_budget) <= compute_optimal_cost(layers, reduced_budget) * (1 + 1e-12)


def test_bit_allocation_is_near_optimal_on_a_fixed_log_normal_sample():
    """The factor 1.25 is a regression limit for these 20 inputs, not a property of every input."""
    for seed in range(20):
        generator = random.Random(seed)
        element_counts = [generator.randint(2, 5) for _ in range(6)]
        layers = [(element_count, math.exp(generator.gauss(0, 1.5))) for element_count in element_counts]
        bit_budget = 3 * sum(element_counts)
        assert compute_greedy_cost(layers, bit_budget) <= 1.25 * compute_optimal_cost(layers, bit_budget), seed


@pytest.mark.parametrize(("bits", "min_error"), [(2, 0.1188), (3, 0.03744), (4, 0.01154)])
def test_midrise_grid_reaches_the_minimum_error_on_gaussian_weights(bits, min_error):
    """The expected errors are those of J. Max (1960) for evenly spaced levels."""
    weight = torch.randn(16, 4096)
    grid = search_clipped_grid(weight, bits, torch.ones(4096), compute_midrise_grid)
    assert (grid.dequantize_levels(grid.quantize_weight(weight)) - weight).square().mean() == pytest.approx(
        min_error, rel=0.04
    )


def capture_two_layer_graph(transform):
    """Return the graph of two convolutions with `transform` applied between them."""
    module = Lambda(
        lambda module, x: module.head(transform(module.stem(x))), stem=nn.Conv2d(3, 4, 3), head=nn.Conv2d(4, 1, 3)
    )
    return capture_graph(load_model(module, size=16))


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda x: nn.functional.max_pool2d(x.relu(), 2), True),
        (lambda x: nn.functional.relu6(x) * x.sigmoid(), True),
        (lambda x: torch.cat([x.relu(), x.abs()], 2), True),
        (lambda x: torch.cat([x.relu(), x], 2), False),
        (lambda x: x.relu() + -1e-9, False),
        (lambda x: x.relu().add(x.abs(), alpha=-1), False),
        (lambda x: x.relu().clamp(0, -1), False),
        (lambda x: x.clamp(max=3), False),
        (nn.functional.hardtanh, False),
        (lambda x: nn.functional.interpolate(x.relu(), scale_factor=2, mode="bicubic"), False),
    ],
)
def test_non_negative_inputs_are_detected(transform, expected):
    graph = capture_two_layer_graph(transform)
    assert (
        find_quantization_points(graph, select_bit_widths(graph, AutoConfig())[0], set())[-1].is_non_negative
        == expected
    )


@pytest.mark.parametrize(
    ("forward", "layout_node_count"),
    [
        (lambda module, x: x + module.conv(x), 0),
        (lambda module, x: module.conv(x).roll(1, 2).transpose(2, 3) + x, 2),
        (lambda module, x: x + module.conv(x).relu(), None),
        (lambda module, x: (y := module.conv(x)) * (x + y), None),
        (lambda module, x: module.conv(x) + x.relu(), None),
    ],
)
def test_find_residual_follows_only_layout_nodes(forward, layout_node_count):
    module = Lambda(lambda module, x: forward(module, x)[:, :1], conv=nn.Conv2d(3, 3, 3, padding=1))
    [layer], _ = find_layers(capture_graph(load_model(module, size=8)))
    residual = find_residual(layer.node)
    assert (residual and len(residual.layout_nodes)) == layout_node_count


@pytest.mark.parametrize(
    ("options", "multiplier_bits", "scale_count"),
    [({"method": "rtn"}, 0, 0), ({"method": "tdq"}, 5, 1), ({"effort": "low", "layers": {"*": "w4a4"}}, 3, 1)],
)
def test_effective_bits_match_the_closed_form(synthetic_dataset, tmp_path, options, multiplier_bits, scale_count):
    module = nn.Sequential(nn.Conv2d(3, 64, 3), nn.GELU(), nn.Conv2d(64, 1, 1))
    effective_bits = camoquant.quantize(module, synthetic_dataset, tmp_path, size=10, **options).effective_bits
    weight_count, activation_count = 64 * 27 + 64, 100 * 3 + 64 * 64
    assert effective_bits.per_weight == pytest.approx(4 + 65 * 64 / weight_count)
    stem_bit_count, head_bit_count = (
        100 * 3 * 8 + 32 * scale_count,
        64 * (64 * 4 + 2 * multiplier_bits + 32 * scale_count),
    )
    assert effective_bits.per_activation == pytest.approx((stem_bit_count + head_bit_count) / activation_count)
