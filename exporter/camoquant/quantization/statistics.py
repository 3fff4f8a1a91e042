"""Streaming statistics of a layer's input: maximum magnitude and second moments."""

import torch
from torch import Tensor

from camoquant._utils import process_group
from camoquant._utils.errors import ModelError
from camoquant.ir.layers import Layer
from camoquant.quantization.observers import Observer
from camoquant.quantization.quantization_points import QuantizationPoint
from camoquant.quantization.seeding import IndexedRandomSampler

MAX_ROWS_PER_IMAGE = 512
"""The rows of a large feature map are redundant, and each row costs K² operations for K input features."""

MOMENT_BLOCK_SIZE = 4608
"""Layers with more input features store only diagonal blocks of this size, so memory is linear in K."""

MOMENT_TILE_SIZE = 320
"""The moment matrix is symmetric, so it is computed in tiles of this many rows, each only up to the diagonal."""


class InputStatistics(Observer):
    """Accumulates statistics over the rows of a layer's matmul input. For a convolution, a row is one patch."""

    def __init__(self, layer: Layer) -> None:
        """Allocate the accumulators for the input features of `layer`."""
        super().__init__(QuantizationPoint([layer]))
        self._layer = layer
        self._sampler = IndexedRandomSampler(torch.Generator().manual_seed(0))
        self.max_abs_value = 0.0
        self.row_count = 0
        block_sizes = [len(block) for block in layer.weight[0].flatten().split(MOMENT_BLOCK_SIZE)]
        self._lower_triangles = [torch.zeros(block_size, block_size) for block_size in block_sizes]

    def accumulate_image(self, image_index: int, tokens: Tensor) -> None:
        """Accumulate `tokens`, the channels-last layer input for the image with the global index `image_index`."""
        max_abs_value = tokens.abs().max()
        validate_finite_input(self._layer.name, max_abs_value)
        self.max_abs_value = max(self.max_abs_value, max_abs_value.item())
        self.accumulate_rows(self.sample_rows(image_index, tokens, MAX_ROWS_PER_IMAGE)[0])

    def sample_rows(self, sample_index: int, tokens: Tensor, max_row_count: int) -> tuple[Tensor, Tensor]:
        """Sample rows of the matmul input without replacement.

        Args:
            sample_index: The global index of the image or batch. Must increase from call to call.
            tokens: The layer input in channels-last layout.
            max_row_count: The maximum number of rows to return.

        Returns:
            The rows, with shape [rows, input features], and their indices among the flattened output positions.
        """
        patches = self._layer.extract_patches(tokens)
        row_shape = patches.shape[:-3]
        permutation = self._sampler.sample_at_index(
            sample_index, lambda generator: torch.randperm(row_shape.numel(), generator=generator)
        )
        row_indices = permutation[:max_row_count]
        return patches[torch.unravel_index(row_indices, row_shape)].flatten(1), row_indices

    def accumulate_rows(self, rows: Tensor) -> None:
        """Add `rows`, with shape [rows, input features], to the second moments."""
        self.row_count += len(rows)
        for triangle, block in zip(self._lower_triangles, rows.split(MOMENT_BLOCK_SIZE, 1), strict=True):
            for start in range(0, len(triangle), MOMENT_TILE_SIZE):
                end = start + MOMENT_TILE_SIZE
                triangle[start:end, :end].addmm_(block[:, start:end].T, block[:, :end])

    def all_reduce_statistics(self) -> None:
        """Combine the statistics of all processes, in place."""
        process_group.all_reduce_sum(self._lower_triangles)
        row_counts, max_abs_values = zip(
            *process_group.all_gather_items([(self.row_count, self.max_abs_value)]), strict=True
        )
        self.row_count, self.max_abs_value = sum(row_counts), max(max_abs_values)

    def compute_second_moments(self) -> list[Tensor]:
        """Return Σ x·xᵀ over the sampled rows x, as one matrix per block of input features."""
        return [triangle.tril().add_(triangle.tril(-1).T) for triangle in self._lower_triangles]

    def compute_input_energy(self) -> Tensor:
        """Return the sum of squares of each input feature."""
        return torch.cat([triangle.diagonal() for triangle in self._lower_triangles])


def validate_finite_input(layer_name: str, statistic: Tensor) -> None:
    """Raise `ModelError` if `statistic`, a reduction of the input of `layer_name`, contains NaN or infinity."""
    if not statistic.isfinite().all():
        raise ModelError(f"The input of {layer_name} is not finite in the float model.")


def compute_relative_error(squared_error: float, energy: float) -> float:
    """Return the relative L2 error from `squared_error` and the reference's sum of squares, `energy` (0 if none)."""
    return (squared_error / energy) ** 0.5 if energy else 0.0
