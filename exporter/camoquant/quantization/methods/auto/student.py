"""The distillation student: quantized layers with fixed quantizers and levels, and trainable scales and biases."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from camoquant.ir.graph import call_node
from camoquant.ir.ops.balanced import BalancedQuantizer, rotate_channels
from camoquant.quantization.methods.auto.layer_fit import FittedLayer
from camoquant.quantization.methods.auto.quantization_points import AutoQuantizationPoint

MAX_FAKE_QUANTIZE_BIT_WIDTH = 6
"""Higher bit widths are not fake-quantized: their step size is below bfloat16 precision and their error negligible."""


class _StraightThroughFakeQuantize(torch.autograd.Function):
    """Fake quantization with the identity as its gradient."""

    @staticmethod
    def forward(context: Any, values: Tensor, config: BalancedQuantizer) -> Tensor:
        return config.fake_quantize(values)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


class _StudentLayer(nn.Module):
    """A fake-quantized layer with a trainable scale and bias per output channel."""

    integer_weight: Tensor
    input_affine: Tensor
    """The additive term and the factor that smooth each input channel."""
    initial_values: Tensor
    """The scale, the bias and the standard deviation of each output channel before training."""

    def __init__(self, fitted_layer: FittedLayer, dtype: torch.dtype) -> None:
        super().__init__()
        self.fitted_layer = fitted_layer
        integer_weight = fitted_layer.levels * float(fitted_layer.grid.level_stride) - fitted_layer.grid.zero_point
        self.register_buffer("integer_weight", integer_weight.to(dtype).view(fitted_layer.layer.weight.shape))
        offset, smoothing_scale = fitted_layer.quantizer.smoothing_table
        self.register_buffer("input_affine", torch.stack([-offset * smoothing_scale, smoothing_scale]))
        self.register_buffer(
            "initial_values",
            torch.stack([fitted_layer.grid.scale[:, 0], fitted_layer.bias, fitted_layer.output_standard_deviation]),
        )
        self.bias_offset, self.log_scale = (nn.Parameter(torch.zeros_like(fitted_layer.bias)) for _ in range(2))

    def forward(self, layer_input: Tensor) -> Tensor:
        layer, config = self.fitted_layer.layer, self.fitted_layer.quantizer.config
        smoothed_input = torch.addcmul(
            self.input_affine[0], layer.convert_to_channels_last(layer_input), self.input_affine[1]
        )
        rows = rotate_channels(smoothed_input.to(self.integer_weight.dtype), config.rotation)
        if config.bits <= MAX_FAKE_QUANTIZE_BIT_WIDTH:
            rows = _StraightThroughFakeQuantize.apply(rows, config)
        return layer.convert_from_channels_last(
            torch.addcmul(self._compute_bias(), layer.apply_weight(rows, self.integer_weight), self._compute_scale())
        )

    def export_fitted_layer(self) -> FittedLayer:
        """Return a copy of the fitted layer with the trained scale and bias, on the CPU."""
        grid = self.fitted_layer.grid._replace(scale=self._compute_scale().detach().cpu()[:, None])
        return replace(self.fitted_layer, grid=grid, bias=self._compute_bias().detach().cpu())

    def _compute_scale(self) -> Tensor:
        return self.initial_values[0] * self.log_scale.exp()

    def _compute_bias(self) -> Tensor:
        return self.initial_values[1] + self.bias_offset * self.initial_values[2]


class DistillationStudent(nn.Module):
    """Holds the trainable parameters of all quantized layers and executes graph nodes with them."""

    def __init__(self, fitted_layers: Sequence[FittedLayer], dtype: torch.dtype) -> None:
        """Create a trainable copy of each of the `fitted_layers`, with matmuls in `dtype`."""
        super().__init__()
        self._layers_by_node = {
            fitted_layer.layer.node: _StudentLayer(fitted_layer, dtype) for fitted_layer in fitted_layers
        }
        self._submodules = nn.ModuleList(self._layers_by_node.values())

    def execute_node(self, node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Execute one node of the float graph, as a `NodeExecutor`.

        Args:
            node: Runs as a student layer if it is quantized, and unchanged otherwise.
            args: The values of the node's positional arguments.
            kwargs: The values of the node's keyword arguments.
        """
        return self._layers_by_node[node](args[0]) if node in self._layers_by_node else call_node(node, args, kwargs)

    def get_point_parameters(self, point: AutoQuantizationPoint) -> list[nn.Parameter]:
        """Return the trainable parameters of the layers of `point`."""
        return [parameter for layer in point.layers for parameter in self._layers_by_node[layer.node].parameters()]

    def export_fitted_layers(self) -> list[FittedLayer]:
        """Return the layers with their trained scales and biases."""
        return [student_layer.export_fitted_layer() for student_layer in self._layers_by_node.values()]
