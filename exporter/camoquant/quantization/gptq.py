"""GPTQ (Frantar et al., 2022): rounds weight columns in sequence and compensates the error in the remaining ones."""

import torch
from torch import Tensor

from camoquant.quantization.weight_rounding import WeightGrid

DAMPING_RATIO = 0.01
DAMPING_PER_FEATURE_TO_ROW_RATIO = 0.1
"""With few rows per input feature the moments are mostly noise, so more damping moves GPTQ toward round-to-nearest."""

LAZY_UPDATE_BLOCK_SIZE = 64
"""The number of columns whose errors are propagated to the later columns in one matrix multiplication."""


def compute_gptq_levels(weight: Tensor, grid: WeightGrid, moments: list[Tensor], row_count: int) -> Tensor:
    """Quantize a weight matrix with GPTQ.

    Args:
        weight: Shape [output channels, input features].
        grid: The quantization grid of each output channel.
        moments: The diagonal blocks of the input's second-moment matrix. Each block is processed independently.
        row_count: The number of input rows from which `moments` was estimated.

    Returns:
        Integer-valued levels with the shape and dtype of `weight`.
    """
    blocks = weight.split([len(moment) for moment in moments], 1)
    return torch.cat(
        [_round_block(block, grid, moment, row_count) for block, moment in zip(blocks, moments, strict=True)], 1
    )


def _round_block(weight: Tensor, grid: WeightGrid, moment: Tensor, row_count: int) -> Tensor:
    feature_count, feature_energy = len(moment), moment.diagonal()
    if not feature_energy.any():
        return grid.quantize_weight(weight)
    # Round the highest-energy features first, while the most columns remain to compensate their error.
    feature_order = feature_energy.argsort(descending=True, stable=True)
    hessian = (moment / feature_energy.mean())[feature_order][:, feature_order]
    hessian.diagonal().add_(DAMPING_RATIO + DAMPING_PER_FEATURE_TO_ROW_RATIO * feature_count / row_count)
    # H = R·Rᵀ with R upper triangular gives GPTQ's corrections without inverting H (Chee et al., 2023).
    feedback_matrix = torch.linalg.cholesky(hessian.flip(0, 1)).flip(0, 1)
    feedback_matrix /= feedback_matrix.diagonal().clone()

    # Each row holds the float weights until that row is rounded.
    rounding_errors = weight.T[feature_order].contiguous()
    updated_weight, levels = rounding_errors.clone(), torch.empty_like(rounding_errors)
    for start in range(0, feature_count, LAZY_UPDATE_BLOCK_SIZE):
        end = min(start + LAZY_UPDATE_BLOCK_SIZE, feature_count)
        for index in range(start, end):
            column_levels = grid.quantize_weight(updated_weight[index, :, None])
            levels[index] = column_levels[:, 0]
            rounding_errors[index] -= grid.dequantize_levels(column_levels)[:, 0]
            updated_weight[index + 1 : end].addr_(feedback_matrix[index, index + 1 : end], rounding_errors[index])
        updated_weight[end:].addmm_(feedback_matrix[start:end, end:].T, rounding_errors[start:end])
    return levels[feature_order.argsort()].T
