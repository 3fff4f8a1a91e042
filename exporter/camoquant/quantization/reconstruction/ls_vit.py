"""The LS-ViT loss: least-squares diagonal and rank-one approximations of the task Hessian at a block's output."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from camoquant._utils import process_group
from camoquant.ir.analysis.token_grids import infer_grid_size
from camoquant.ir.analysis.token_positions import compute_cell_indices
from camoquant.tasks.edges import compute_edge_strength

PRIOR_IMAGE_COUNT = 64
"""The weight, in images, of the shrinkage toward the block mean. Per-element estimates from few images are noisy."""

BOUNDARY_BLUR_KERNEL_SIZES = {0: 7, 1: 5, 2: 3}
"""The box blur size by stage, where stage 0 is the stem."""


class HessianApproximation(NamedTuple):
    """The diagonal and the rank-one factor of a Hessian, each with one entry per block output element."""

    diagonal: Tensor
    rank_one_vector: Tensor

    def compute_loss_terms(self, errors: Tensor) -> Tensor:
        """Return the diagonal and rank-one loss terms of `errors`, shape [images, elements], averaged over images."""
        return torch.stack([errors.square() @ self.diagonal, (errors.abs() @ self.rank_one_vector).square()]).mean(1)


class HessianEstimator:
    """Accumulates the sums over images from which a `HessianApproximation` is fitted."""

    def __init__(self) -> None:
        self._sums = [torch.tensor(0.0)] * 4
        self._image_count = 0

    def accumulate_image(self, gradient: Tensor, error: Tensor) -> None:
        """Accumulate one image's task loss `gradient` and quantization `error`, both with shape [elements]."""
        gradient, error = gradient.abs().double(), error.abs().double()
        loss_change = gradient @ error
        increments = [gradient * error, error.square(), gradient * loss_change.sqrt(), loss_change]
        self._sums = [total + increment for total, increment in zip(self._sums, increments, strict=True)]
        self._image_count += 1

    def estimate_hessian(self, prior_image_count: float = PRIOR_IMAGE_COUNT) -> HessianApproximation:
        """Fit the Hessian to the sums of all processes, with shrinkage equivalent to `prior_image_count` images.

        Both factors are normalized to mean 1, since training divides each loss term by its initial value.
        """
        sums = process_group.all_reduce_items(self._sums)
        [image_count] = process_group.all_reduce_items([self._image_count])
        gradient_error_sum, squared_error_sum, weighted_gradient_sum, loss_change_sum = (
            total + total.mean() * prior_image_count / image_count for total in sums
        )
        return HessianApproximation(
            _normalize_mean(gradient_error_sum / squared_error_sum),
            _normalize_mean(weighted_gradient_sum / loss_change_sum),
        )


def compute_boundary_weights(probability: Tensor, positions: Tensor, stage: int | None) -> Tensor:
    """Compute the weight 1 + 2 · |boxblur(p) − p| of each element of a block output, on the block's token grid.

    Args:
        probability: The teacher's foreground probability p, with shape [1, 1, height, width].
        positions: The image position of each output element. Elements with a NaN position get weight 1.
        stage: The block's stage. Stages that are not in `BOUNDARY_BLUR_KERNEL_SIZES` get weight 1.

    Returns:
        A tensor with the shape of `positions`.
    """
    grid_size = infer_grid_size(positions) if stage in BOUNDARY_BLUR_KERNEL_SIZES else None
    if stage is None or grid_size is None:
        return probability.new_ones(positions.shape)
    pooled_probability = functional.adaptive_avg_pool2d(probability, grid_size)
    edge_strength = compute_edge_strength(pooled_probability, BOUNDARY_BLUR_KERNEL_SIZES[stage])[0, 0]
    positions = positions.to(probability.device)
    return torch.where(positions.isnan(), 1, 1 + 2 * edge_strength[compute_cell_indices(positions, grid_size)])


def concatenate_flattened_tensors(tensors: Sequence[Tensor], image_count: int) -> Tensor:
    """Flatten `tensors` per image and concatenate them into shape [`image_count`, elements]."""
    matrices = [tensor.reshape(image_count, -1) for tensor in tensors]
    return torch.cat(matrices, 1) if len(matrices) > 1 else matrices[0]


def _normalize_mean(values: Tensor) -> Tensor:
    """Scale `values` to mean 1. The result is all ones if the task gradient or the block error was zero."""
    return (values / values.mean()).nan_to_num(1.0).float()
