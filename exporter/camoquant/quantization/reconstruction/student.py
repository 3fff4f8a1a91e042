"""The reconstruction student: the trainable quantizers and quantized layers of one block."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from camoquant.ir.graph import NodeExecutor, call_node
from camoquant.ir.layers import Layer
from camoquant.quantization.config import BitWidths
from camoquant.quantization.lowering import QuantizedLayer, QuantizerSpec, build_weight_operands
from camoquant.quantization.reconstruction.adaround import AdaRound
from camoquant.quantization.reconstruction.qdrop import RoundingFunction, round_all_values
from camoquant.quantization.weight_rounding import search_clipped_grid


class TrainableQuantizer(nn.Module, ABC):
    """Converts a layer input x to matmul rows, in which channel c represents (x[c] − offset[c]) / folded_scale[c]."""

    def __init__(
        self, layers: Sequence[Layer], offset: Tensor, folded_scale: Tensor, mean: Tensor, standard_deviation: Tensor
    ) -> None:
        """Store the per-channel transform and statistics, each with shape [channels].

        Args:
            layers: The layers that consume x, in forward order.
            offset: The value that is subtracted from x and folded into the biases.
            folded_scale: The factor that divides x and is folded into the weights.
            mean: The mean of x.
            standard_deviation: The standard deviation of x.
        """
        super().__init__()
        self.layers = layers
        self.offset = offset
        self.folded_scale = folded_scale
        self.mean = mean
        self.standard_deviation = standard_deviation

    @abstractmethod
    def forward(self, layer_input: Tensor, round_levels: RoundingFunction, dtype: torch.dtype) -> Tensor:
        """Return the quantized matmul rows.

        Args:
            layer_input: x, in the layout of the graph node.
            round_levels: Rounds and clamps the levels differentiably.
            dtype: The dtype of the result.
        """

    def convert_to_tokens(self, rows: Tensor) -> Tensor:
        """Convert a matmul's output `rows` to the layer's channels-last output. The default is the identity."""
        return rows

    @abstractmethod
    def export_constants(self) -> list[Tensor]:
        """Return the constant operands of the quantize node."""

    @abstractmethod
    def build_quantizer_spec(self, constants: Sequence[Tensor]) -> QuantizerSpec:
        """Build the deployed quantizer from `constants`, a result of `export_constants`."""


class TrainableLayer(nn.Module):
    """A quantized layer with trainable weight rounding, weight scales and bias."""

    def __init__(self, layer: Layer, quantizer: TrainableQuantizer, weight_bit_width: int) -> None:
        """Fold the quantizer's scale into the weights and select their grid.

        Args:
            layer: The float layer.
            quantizer: The quantizer of the layer's input.
            weight_bit_width: The number of bits per weight.
        """
        super().__init__()
        self.layer = layer
        weight, bias = layer.weight.to(quantizer.folded_scale.device), layer.bias.to(quantizer.folded_scale.device)
        tap_count, folded_weight = weight.shape[1], (weight * quantizer.folded_scale).flatten(1)
        input_variance = (quantizer.standard_deviation / quantizer.folded_scale).square().repeat(tap_count)
        self._grid = search_clipped_grid(folded_weight, weight_bit_width, input_variance)
        self._mean_output = bias + weight.sum(1) @ quantizer.mean
        self._mean_row = ((quantizer.mean - quantizer.offset) / quantizer.folded_scale).repeat(tap_count)
        self._output_std = (folded_weight.square() @ input_variance).sqrt()
        self.rounding = AdaRound(folded_weight, self._grid)
        self.log_scale, self.bias_offset = (nn.Parameter(torch.zeros_like(bias)) for _ in range(2))

    def forward(self, rows: Tensor, weight_levels: Tensor, convert_to_tokens: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the layer's output in the layout of the graph node.

        Args:
            rows: The output of the layer's quantizer.
            weight_levels: The soft or hard levels from `self.rounding`, which exclude the zero point.
            convert_to_tokens: The quantizer's `convert_to_tokens` method.
        """
        accumulators = convert_to_tokens(
            self.layer.apply_weight(rows, weight_levels.to(rows.dtype).view(self.layer.weight.shape))
        )
        return self.layer.convert_from_channels_last(
            torch.addcmul(self._compute_bias(weight_levels), accumulators.float(), self._compute_scale())
        )

    def export_operands(self) -> list[Tensor]:
        """Return the weight operands of the low-bit matmul, with hard rounding."""
        grid, weight_levels = self._grid._replace(scale=self._compute_scale()), self.rounding.compute_hard_levels()
        return build_weight_operands(
            self.layer, grid, weight_levels + grid.zero_point, self._compute_bias(weight_levels)
        )

    def _compute_scale(self) -> Tensor:
        return self._grid.scale[:, 0] * self.log_scale.exp()

    def _compute_bias(self, weight_levels: Tensor) -> Tensor:
        """Return a bias that preserves the output mean for any `weight_levels`.

        Without this correction, training leaves a few weights between two levels in order to adjust the mean.
        """
        return (
            self._mean_output
            - self._compute_scale() * (weight_levels.float() @ self._mean_row)
            + self.bias_offset * self._output_std
        )


class BlockStudent(nn.Module):
    """Holds the trainable parameters of one block and creates the executors that use them."""

    def __init__(
        self, quantizers: Sequence[TrainableQuantizer], bit_widths: Mapping[Layer, BitWidths], dtype: torch.dtype
    ) -> None:
        """Create a `TrainableLayer` for every layer of the block.

        Args:
            quantizers: The block's activation quantizers.
            bit_widths: Provides each layer's weight bit width.
            dtype: The dtype of the matmuls.
        """
        super().__init__()
        self._dtype = dtype
        self._modules_by_node = {
            layer.node: (quantizer, TrainableLayer(layer, quantizer, bit_widths[layer].weight_bits))
            for quantizer in quantizers
            for layer in quantizer.layers
        }
        self._quantizers = quantizers
        self._submodules = nn.ModuleList(module for pair in self._modules_by_node.values() for module in pair)

    def get_rounding_logits(self) -> list[nn.Parameter]:
        """Return the AdaRound parameters of all layers."""
        return [layer.rounding.rounding_logits for _, layer in self._modules_by_node.values()]

    def create_soft_rounding_executor(self, round_levels: RoundingFunction, exponent: float | None) -> NodeExecutor:
        """Create the executor for one training iteration.

        `round_levels` rounds the activations, and `exponent` is AdaRound's regularization exponent.
        """
        return self._create_executor(
            round_levels,
            {
                node: layer.rounding.compute_soft_levels(exponent, self._dtype)
                for node, (_, layer) in self._modules_by_node.items()
            },
        )

    def create_hard_rounding_executor(self) -> NodeExecutor:
        """Create an executor that rounds all weights and activations, as the deployed model does."""
        return self._create_executor(
            round_all_values,
            {
                node: layer.rounding.compute_hard_levels().to(self._dtype)
                for node, (_, layer) in self._modules_by_node.items()
            },
        )

    def export_operands(self) -> Iterator[list[Tensor]]:
        """Yield each quantizer's constants followed by the operands of its layers, for `build_quantized_layers`."""
        for quantizer in self._quantizers:
            yield quantizer.export_constants()
            yield from (self._modules_by_node[layer.node][1].export_operands() for layer in quantizer.layers)

    def _create_executor(self, round_levels: RoundingFunction, weight_levels: dict[fx.Node, Tensor]) -> NodeExecutor:
        rows_by_quantizer: dict[TrainableQuantizer, Tensor] = {}

        def execute_node(node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            if node not in self._modules_by_node:
                return call_node(node, args, kwargs)
            quantizer, layer = self._modules_by_node[node]
            if node is quantizer.layers[0].node:
                rows_by_quantizer[quantizer] = quantizer(args[0], round_levels, self._dtype)
            return layer(rows_by_quantizer[quantizer], weight_levels[node], quantizer.convert_to_tokens)

        return execute_node


def build_quantized_layers(
    quantizers: Sequence[TrainableQuantizer], operands: Iterator[list[Tensor]]
) -> list[QuantizedLayer]:
    """Build the deployed layers of `quantizers` from `operands`, the result of `BlockStudent.export_operands`."""
    layers = []
    for quantizer in quantizers:
        quantizer_spec = quantizer.build_quantizer_spec(next(operands))
        layers += [QuantizedLayer(layer, quantizer_spec, next(operands)) for layer in quantizer.layers]
    return layers
