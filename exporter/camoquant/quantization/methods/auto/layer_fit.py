"""The closed-form fit of one layer: ridge regression from quantized inputs to target outputs, then GPTQ rounding."""

from dataclasses import dataclass

import torch
from torch import Tensor

from camoquant._utils import process_group
from camoquant._utils.errors import ModelError
from camoquant.ir.layers import Layer
from camoquant.quantization.gptq import compute_gptq_levels
from camoquant.quantization.lowering import QuantizedLayer, build_weight_operands
from camoquant.quantization.methods.auto.quantizers import ActivationQuantizer
from camoquant.quantization.statistics import InputStatistics
from camoquant.quantization.weight_rounding import WeightGrid, compute_midrise_grid, search_clipped_grid

RIDGE_COEFFICIENT, RIDGE_PER_FEATURE_TO_ROW_RATIO = 0.01, 2.0
"""The regularization toward the float weights, relative to the mean input variance. Few rows per feature overfit."""

MAX_VARIANCE_CORRECTION = 2.0
"""The maximum factor by which an output channel's variance is increased after the regression."""

RELATIVE_COVARIANCE_EPSILON = 1e-4
"""Relative to the mean input energy. Smaller variances are lost when the mean is subtracted in float32."""


@dataclass(frozen=True, eq=False)
class FittedLayer:
    """A layer with its activation quantizer and its fitted, quantized weights."""

    layer: Layer
    quantizer: ActivationQuantizer
    grid: WeightGrid
    levels: Tensor
    """The uint8 weight levels, with shape [output channels, input features]."""
    bias: Tensor
    output_standard_deviation: Tensor
    """Per output channel of the float layer."""

    def build_quantized_layer(self) -> QuantizedLayer:
        """Pack the weights and return the layer in its deployed form."""
        operands = build_weight_operands(self.layer, self.grid, self.levels, self.bias)
        return QuantizedLayer(self.layer, self.quantizer.quantizer_spec, operands, self.grid.level_stride)

    def dequantize_weight(self) -> Tensor:
        """Return the dequantized weight, with shape [output channels, filter taps, input channels]."""
        return self.grid.dequantize_levels(self.levels.float()).view(self.layer.weight.shape)


class LayerFitter:
    """Accumulates the regression statistics of one layer and solves for its weights."""

    def __init__(self, layer: Layer, quantizer: ActivationQuantizer, rows_per_batch: int) -> None:
        """Initialize empty accumulators.

        Args:
            layer: The float layer.
            quantizer: The input quantizer, whose smoothing and rotation are folded into the initial weights.
            rows_per_batch: The maximum number of matmul rows that are sampled from each batch.
        """
        self._layer, self._quantizer, self._rows_per_batch = layer, quantizer, rows_per_batch
        self._weight, self._bias = quantizer.fold_into_weights(layer)
        self._input_statistics = InputStatistics(layer)
        self._row_sum = torch.zeros(self._weight.shape[1], dtype=torch.double)
        self._output_sums = torch.zeros(3, len(self._weight), dtype=torch.double)
        self._cross_moment = torch.zeros_like(self._weight)

    def accumulate_batch(self, batch_index: int, quantized_input: Tensor, float_output: Tensor, target: Tensor) -> None:
        """Accumulate one batch. All tensors are in channels-last layout.

        Args:
            batch_index: The global index of the batch. Must increase from call to call.
            quantized_input: The layer's fake-quantized input in the quantized model.
            float_output: The layer's output in the float model, whose variance the fit preserves.
            target: The regression target.
        """
        rows, row_indices = self._input_statistics.sample_rows(batch_index, quantized_input, self._rows_per_batch)
        float_output, target = (tensor.reshape(-1, len(self._weight))[row_indices] for tensor in (float_output, target))
        residual = torch.addmm(target - self._bias, rows, self._weight.T, alpha=-1)
        self._input_statistics.accumulate_rows(rows)
        self._cross_moment.addmm_(residual.T, rows)
        self._row_sum += rows.sum(0)
        variance, mean = (statistic.double() for statistic in torch.var_mean(float_output, 0, correction=0))
        self._output_sums += len(rows) * torch.stack([residual.mean(0).double(), mean, variance + mean.square()])

    def solve_weights(self, bit_width: int) -> FittedLayer:
        """Fit the weights to the batches of all processes and quantize the weights to `bit_width` bits."""
        self._input_statistics.all_reduce_statistics()
        process_group.all_reduce_sum([self._row_sum, self._output_sums, self._cross_moment])
        if not (self._cross_moment.sum() + self._output_sums.sum()).isfinite():
            raise ModelError(f"The input or the output of {self._layer.name} is not finite on at least one image.")
        row_count = self._input_statistics.row_count
        mean_row = (self._row_sum / row_count).float()
        mean_residual, mean, mean_square = self._output_sums / row_count
        variance = (mean_square - mean.square()).clamp(min=0).float()
        covariances = self._compute_covariances(mean_row)
        weight = self._solve_ridge_regression(
            covariances, self._cross_moment / row_count - mean_residual.float()[:, None] * mean_row
        )
        if len(covariances) == 1:
            # Regression on noisy inputs shrinks the outputs. Restore their variance, since later ops are nonlinear.
            explained_variance = ((weight @ covariances[0]) * weight).sum(1)
            weight *= (variance / explained_variance).nan_to_num(1.0).clamp(1, MAX_VARIANCE_CORRECTION).sqrt()[:, None]
        grid = search_clipped_grid(
            weight, bit_width, torch.cat([covariance.diagonal() for covariance in covariances]), compute_midrise_grid
        )
        levels = compute_gptq_levels(weight, grid, covariances, row_count)
        bias = self._bias + mean_residual.float() + (self._weight - grid.dequantize_levels(levels)) @ mean_row
        return FittedLayer(self._layer, self._quantizer, grid, levels.byte(), bias, variance.sqrt())

    def _compute_covariances(self, mean_row: Tensor) -> list[Tensor]:
        """Return the diagonal blocks of the input covariance matrix."""
        moments = [
            moment.div_(self._input_statistics.row_count) for moment in self._input_statistics.compute_second_moments()
        ]
        for moment, mean in zip(moments, mean_row.split([len(block) for block in moments]), strict=True):
            epsilon = RELATIVE_COVARIANCE_EPSILON * moment.diagonal().mean() + 1e-12
            moment.addr_(mean, mean, alpha=-1).diagonal().add_(epsilon)
        return moments

    def _solve_ridge_regression(self, covariances: list[Tensor], cross_covariance: Tensor) -> Tensor:
        """Return the regressed weight.

        Each block of `covariances` is solved independently. The sum of the updates could overcorrect, so each update
        is divided by the block count.
        """
        ridge_penalty = (
            RIDGE_COEFFICIENT
            + RIDGE_PER_FEATURE_TO_ROW_RATIO * cross_covariance.shape[1] / self._input_statistics.row_count
        )
        weight_updates = []
        for covariance, cross_block in zip(
            covariances, cross_covariance.split([len(block) for block in covariances], 1), strict=True
        ):
            damped_covariance = covariance.clone()
            damped_covariance.diagonal().add_(ridge_penalty * covariance.diagonal().mean())
            weight_updates.append(torch.cholesky_solve(cross_block.T, torch.linalg.cholesky(damped_covariance)).T)
        return self._weight + torch.cat(weight_updates, 1) / len(weight_updates)
