"""Mixed-precision allocation of weight and activation bits across layers, under a mean bit width budget."""

import heapq
from collections.abc import Mapping

from camoquant.quantization.bit_count import OVERHEAD_BITS_PER_OUTPUT_CHANNEL
from camoquant.quantization.methods.auto.costs import QuantizationPointCosts
from camoquant.quantization.methods.auto.quantization_points import AutoQuantizationPoint
from camoquant.quantization.methods.auto.quantizers import ActivationQuantizer

RELATIVE_WEIGHT_MSE_BY_BIT_WIDTH = {2: 0.1188, 3: 0.0374, 4: 0.0115, 8: 0.00006}
"""The mean squared error of a uniform quantizer on Gaussian values, as a fraction of their variance."""

EXTRA_BITS_PER_WEIGHT = 0.3
"""The budget above the requested bit width. It covers scales and zero points, then the most sensitive layers."""


def allocate_bit_widths[Key](
    costs: Mapping[Key, Mapping[int, float]], element_counts: Mapping[Key, int], bit_budget: float
) -> dict[Key, int]:
    """Select one bit width per key greedily.

    Every key starts at its minimum bit width. Upgrades that fit the budget are then applied in decreasing order of
    cost reduction per bit.

    Args:
        costs: Each key's cost at each of its candidate bit widths.
        element_counts: The number of elements to which each key's bit width applies.
        bit_budget: The limit on the sum over keys of bit width times element count.
    """
    bit_widths = {key: min(key_costs) for key, key_costs in costs.items()}
    remaining_budget = bit_budget - sum(bit_width * element_counts[key] for key, bit_width in bit_widths.items())
    keys, upgrade_heap = list(costs), list[tuple[float, int, int, int]]()

    def push_upgrades(key_index: int) -> None:
        key = keys[key_index]
        key_costs, old_bit_width = costs[key], bit_widths[key]
        for new_bit_width in key_costs:
            if new_bit_width > old_bit_width and key_costs[new_bit_width] < key_costs[old_bit_width]:
                added_bit_count = (new_bit_width - old_bit_width) * element_counts[key]
                cost_change_per_bit = (key_costs[new_bit_width] - key_costs[old_bit_width]) / added_bit_count
                heapq.heappush(upgrade_heap, (cost_change_per_bit, key_index, old_bit_width, new_bit_width))

    for key_index in range(len(keys)):
        push_upgrades(key_index)
    while upgrade_heap:
        _, key_index, old_bit_width, new_bit_width = heapq.heappop(upgrade_heap)
        key = keys[key_index]
        added_bit_count = (new_bit_width - old_bit_width) * element_counts[key]
        if bit_widths[key] == old_bit_width and added_bit_count <= remaining_budget:
            bit_widths[key], remaining_budget = new_bit_width, remaining_budget - added_bit_count
            push_upgrades(key_index)
    return bit_widths


def select_quantizers(
    costs: Mapping[AutoQuantizationPoint, QuantizationPointCosts],
) -> dict[AutoQuantizationPoint, ActivationQuantizer]:
    """Select each point's quantizer from `costs`, without exceeding the requested mean activation bit width.

    A point with zero gradient has no measured cost and keeps its requested bit width.
    """
    candidate_costs = {
        point: {
            bit_width: candidate.cost
            for bit_width, candidate in point_costs.candidates.items()
            if point_costs.sensitivity or bit_width == point.bit_widths.activation_bits
        }
        for point, point_costs in costs.items()
    }
    element_counts = {point: point_costs.element_count for point, point_costs in costs.items()}
    bit_budget = sum(
        point.bit_widths.activation_bits * element_count for point, element_count in element_counts.items()
    )
    bit_widths = allocate_bit_widths(candidate_costs, element_counts, bit_budget)
    return {point: costs[point].candidates[bit_width].quantizer for point, bit_width in bit_widths.items()}


def select_weight_bit_widths(
    costs: Mapping[AutoQuantizationPoint, QuantizationPointCosts], mean_bit_width: float
) -> dict[AutoQuantizationPoint, int]:
    """Select the weight bit width for the layers of each quantization point.

    Args:
        costs: Provides each point's sensitivity. After smoothing, weight errors and input errors are equally costly.
        mean_bit_width: The budget in bits per weight, including `EXTRA_BITS_PER_WEIGHT`.
    """
    adjustable_points = [
        point for point, point_costs in costs.items() if point_costs.sensitivity and not point.is_pinned
    ]
    weight_counts = {point: sum(layer.weight.numel() for layer in point.layers) for point in adjustable_points}
    nominal_bit_width = max(bit_width for bit_width in RELATIVE_WEIGHT_MSE_BY_BIT_WIDTH if bit_width <= mean_bit_width)
    min_bit_width = max(
        (bit_width for bit_width in RELATIVE_WEIGHT_MSE_BY_BIT_WIDTH if bit_width < nominal_bit_width),
        default=nominal_bit_width,
    )
    candidate_costs = {
        point: {
            bit_width: costs[point].sensitivity * relative_error
            for bit_width, relative_error in RELATIVE_WEIGHT_MSE_BY_BIT_WIDTH.items()
            if bit_width >= min_bit_width
        }
        for point in adjustable_points
    }
    overhead_bit_count = OVERHEAD_BITS_PER_OUTPUT_CHANNEL * sum(
        len(layer.weight) for point in adjustable_points for layer in point.layers
    )
    total_weight_count = sum(weight_counts.values())
    bit_budget = max(mean_bit_width * total_weight_count - overhead_bit_count, nominal_bit_width * total_weight_count)
    bit_widths = allocate_bit_widths(candidate_costs, weight_counts, bit_budget)
    return {
        point: bit_widths.get(point, point.bit_widths.weight_bits if point.is_pinned else nominal_bit_width)
        for point in costs
    }
