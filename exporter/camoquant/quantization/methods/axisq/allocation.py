"""Bit allocation to channels and bands under an exact budget."""

from collections.abc import Sequence

import torch
from torch import Tensor

BITS_PER_COST_DOUBLING = 0.30
"""The slope of reverse water filling: the additional bits that a channel gets when its cost doubles."""

RELATIVE_COST_EPSILON = 1e-8
"""The ε in log₂(cost + ε), as a fraction of the mean cost."""


def get_candidate_bit_widths(mean_bit_width: int) -> range:
    """Return the bit widths that a channel may have in a layer with the given `mean_bit_width`."""
    return range(mean_bit_width - 1, mean_bit_width + 2)


def allocate_channel_bits(costs: Tensor, mean_bit_width: int) -> Tensor:
    """Return one bit width per channel, with a mean of exactly `mean_bit_width`.

    Reverse water filling on the per-channel `costs` gives fractional bit widths. The result is the closest integer
    assignment in squared distance.
    """
    log_costs = (costs.double() + RELATIVE_COST_EPSILON * costs.double().mean() + torch.finfo(torch.double).tiny).log2()
    fractional_bit_widths = mean_bit_width + BITS_PER_COST_DOUBLING * (log_costs - log_costs.mean())
    min_bit_width, *higher_bit_widths = get_candidate_bit_widths(mean_bit_width)
    # The squared distance is convex, so applying one-bit increments in order of decreasing benefit is optimal.
    upgrade_benefits = fractional_bit_widths - fractional_bit_widths.new_tensor(higher_bit_widths)[:, None]
    increment_count = (mean_bit_width - min_bit_width) * len(costs)
    increment_indices = upgrade_benefits.flatten().argsort(descending=True, stable=True)[:increment_count]
    return min_bit_width + (increment_indices % len(costs)).bincount(minlength=len(costs))


def allocate_min_cost_bits(costs: Tensor, bit_widths: Sequence[int], bit_budget: int) -> Tensor:
    """Select one bit width per row with the minimum total cost, by dynamic programming.

    Args:
        costs: The cost of each row at each bit width, with shape [rows, len(bit_widths)].
        bit_widths: The candidate bit widths.
        bit_budget: The exact sum of the selected bit widths.

    Raises:
        ValueError: If no assignment sums to `bit_budget` at a finite cost.
    """
    # min_costs[n] is the minimum cost of the rows processed so far with a total of n bits.
    min_costs = torch.full((bit_budget + 1,), torch.inf, dtype=torch.double)
    min_costs[0] = 0
    backpointers = []
    for row_costs in costs.double():
        shifted_costs = [
            torch.cat([min_costs.new_full((bit_width,), torch.inf), min_costs])[: bit_budget + 1]
            for bit_width in bit_widths
        ]
        min_costs, best_indices = (torch.stack(shifted_costs) + row_costs[:, None]).min(0)
        backpointers.append(best_indices)
    if not min_costs[bit_budget].isfinite():
        raise ValueError(
            f"No choice among bit_widths={bit_widths} for {len(costs)} rows sums to bit_budget={bit_budget} "
            "at a finite cost."
        )
    selected_bit_widths: list[int] = []
    for best_indices in reversed(backpointers):
        selected_bit_widths.insert(0, bit_widths[int(best_indices[bit_budget - sum(selected_bit_widths)])])
    return torch.tensor(selected_bit_widths)
