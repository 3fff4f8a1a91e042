"""Tests of AxisQ's band and channel bit allocation against brute-force search."""

import itertools

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from camoquant.quantization.methods.axisq.allocation import allocate_channel_bits, allocate_min_cost_bits
from camoquant.quantization.methods.axisq.band_costs import BAND_BIT_WIDTHS
from unit.strategies import SEEDS


@settings(max_examples=25)
@given(band_count=st.integers(1, 5), mean_bits=st.integers(2, 6), has_arbitrary_costs=st.booleans(), seed=SEEDS)
@example(band_count=5, mean_bits=2, has_arbitrary_costs=True, seed=0)
@example(band_count=5, mean_bits=6, has_arbitrary_costs=False, seed=0)
def test_band_bits_are_optimal_against_brute_force(band_count, mean_bits, has_arbitrary_costs, seed):
    """With `has_arbitrary_costs`, the costs are neither decreasing nor convex, so greedy allocation would fail."""
    torch.manual_seed(seed)
    costs = torch.rand(band_count, 6).double() * (
        1 if has_arbitrary_costs else 10 * torch.rand(band_count, 1) / 4.0 ** torch.tensor(BAND_BIT_WIDTHS)
    )

    def compute_total_cost(bits):
        return sum(costs[band, BAND_BIT_WIDTHS.index(bit_width)].item() for band, bit_width in enumerate(bits))

    feasible_allocations = (
        bits for bits in itertools.product(BAND_BIT_WIDTHS, repeat=band_count) if sum(bits) == mean_bits * band_count
    )
    allocation = allocate_min_cost_bits(costs, BAND_BIT_WIDTHS, mean_bits * band_count).tolist()
    assert sum(allocation) == mean_bits * band_count
    assert compute_total_cost(allocation) == pytest.approx(
        min(map(compute_total_cost, feasible_allocations)), rel=1e-12
    )


def test_infeasible_budget_is_rejected():
    with pytest.raises(ValueError, match="No choice"):
        allocate_min_cost_bits(torch.ones(3, 6), BAND_BIT_WIDTHS, 1)


@settings(max_examples=12)
@given(channel_count=st.integers(1, 7), mean_bits=st.integers(2, 4), seed=SEEDS)
def test_channel_bits_are_the_closest_to_water_filling_against_brute_force(channel_count, mean_bits, seed):
    torch.manual_seed(seed)
    costs = (torch.randn(channel_count).double() * 3).exp()
    continuous_bits = mean_bits + 0.3 * (costs.log2() - costs.log2().mean())
    candidates = torch.tensor(list(itertools.product(range(mean_bits - 1, mean_bits + 2), repeat=len(costs))))
    candidates = candidates[candidates.sum(1) == mean_bits * len(costs)]
    assert (
        allocate_channel_bits(costs, mean_bits).tolist()
        == candidates[(candidates - continuous_bits).square().sum(1).argmin()].tolist()
    )


@pytest.mark.parametrize(
    "costs",
    [
        torch.zeros(9),
        torch.ones(9),
        torch.eye(9)[4] * 1e30,
        torch.rand(3001, generator=torch.Generator().manual_seed(0)) ** 20,
    ],
)
def test_channel_bits_sum_to_the_budget_for_extreme_costs(costs):
    bits = allocate_channel_bits(costs, 2)
    assert bits.sum() == 2 * len(costs)
    assert (bits[costs.argsort(descending=True, stable=True)].diff() <= 0).all()
    assert len(costs.unique()) > 1 or (bits == 2).all()
