"""Lowering of float layers to quantize nodes and low-bit matmul nodes."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, fx

from camoquant.ir.graph import Graph, NodeExecutor, call_node
from camoquant.ir.layers import Layer
from camoquant.ir.ops import LOW_BIT_BAND_GEMM, LOW_BIT_CONV, LOW_BIT_GEMM, ONNX_OP_TYPES, get_operand_names
from camoquant.ir.ops.packing import pack_weights
from camoquant.ir.passes.common_subexpressions import eliminate_common_subexpressions
from camoquant.quantization.weight_rounding import WeightGrid

aten = torch.ops.aten


@dataclass(frozen=True)
class TokenGridLayout:
    """The 2-D arrangement of the input tokens of a band quantizer."""

    grid_size: tuple[int, int]
    token_shape: tuple[int, ...]
    """The input's original shape without the first axis and the channel axis."""


@dataclass(frozen=True, eq=False)
class QuantizerSpec:
    """A quantize operator with its attributes and constant operands."""

    operator: Any
    attributes: dict[str, Any]
    constants: Sequence[Tensor] = ()
    token_layout: TokenGridLayout | None = None
    """Set only for a band quantizer."""


@dataclass(frozen=True, eq=False)
class QuantizedLayer:
    """A float layer with the input quantizer and the weight operands that replace it."""

    layer: Layer
    quantizer: QuantizerSpec
    operands: Sequence[Tensor]
    """The result of `build_weight_operands`."""
    level_stride: int = 1

    def compute_output(self, layer_input: Any, call_op: Callable[..., Any] = operator.call) -> Any:
        """Apply the quantizer and the low-bit matmul to `layer_input`.

        `call_op(target, *args, **kwargs)` applies each operator. The default executes it, and lowering passes a
        function that creates a node instead.
        """
        quantizer, geometry, token_layout = self.quantizer, self.layer.geometry, self.quantizer.token_layout
        output_channel_count, _, channel_count = self.layer.weight.shape

        def apply_matmul(target: object, tokens: Any, *extra_operands: Tensor, **attributes: Any) -> Any:
            quantizer_outputs = call_op(quantizer.operator, tokens, *quantizer.constants, **quantizer.attributes)
            codes, row_scale = (call_op(operator.getitem, quantizer_outputs, index) for index in range(2))
            attributes |= {"spacing": self.level_stride} if self.level_stride > 1 else {}
            return call_op(
                target, codes, row_scale, *self.operands, *extra_operands, channels=channel_count, **attributes
            )

        if geometry:
            result = apply_matmul(
                LOW_BIT_CONV, call_op(aten.permute.default, layer_input, [0, 2, 3, 1]), **asdict(geometry)
            )
            return call_op(aten.permute.default, result, [0, 3, 1, 2])
        if token_layout:
            _, band_indices, _ = quantizer.constants
            tokens = call_op(aten.reshape.default, layer_input, [-1, *token_layout.grid_size, channel_count])
            result = apply_matmul(LOW_BIT_BAND_GEMM, tokens, band_indices, tile=quantizer.attributes["tile"])
            return call_op(aten.reshape.default, result, [-1, *token_layout.token_shape, output_channel_count])
        return apply_matmul(LOW_BIT_GEMM, layer_input)


def create_quantized_executor(layers: Sequence[QuantizedLayer]) -> NodeExecutor:
    """Create an executor for the float graph that runs `layers` with the deployed low-bit operators."""
    layers_by_node = {quantized_layer.layer.node: quantized_layer for quantized_layer in layers}

    def execute_node(node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return layers_by_node[node].compute_output(args[0]) if node in layers_by_node else call_node(node, args, kwargs)

    return execute_node


def build_weight_operands(layer: Layer, grid: WeightGrid, levels: Tensor, bias: Tensor) -> list[Tensor]:
    """Build the `weights`, `zero`, `col_scale` and `bias` operands of a low-bit matmul.

    Args:
        layer: The float layer, which defines the weight shape.
        grid: The quantization grid of `levels`.
        levels: Unsigned weight levels of shape [output channels, input features].
        bias: Shape [output channels].
    """
    packed_weight = pack_weights(levels.reshape(layer.weight.shape), grid.bit_width)
    return [packed_weight, grid.zero_point.flatten().int(), grid.scale.flatten(), bias]


def lower_layers(graph: Graph, layers: Sequence[QuantizedLayer]) -> None:
    """Replace the float nodes of `layers` in `graph`. Layers with equal input and quantizer share a quantize node."""
    constant_nodes: dict[Tensor, fx.Node] = {}
    for quantized_layer in layers:
        _lower_layer(graph, quantized_layer, constant_nodes)
    eliminate_common_subexpressions(graph)
    graph.eliminate_dead_code()


def _lower_layer(graph: Graph, quantized_layer: QuantizedLayer, constant_nodes: dict[Tensor, fx.Node]) -> None:
    layer = quantized_layer.layer

    def convert_operand(name: str, value: Any) -> fx.Node:
        if isinstance(value, Tensor) and value not in constant_nodes:
            constant_nodes[value] = graph.add_constant(f"{layer.name}.{name}", value.cpu())
        return constant_nodes.get(value, value)

    def add_node(target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        if target not in ONNX_OP_TYPES:
            return graph.fx_graph.call_function(target, args, kwargs)
        node = graph.fx_graph.call_function(
            target, tuple(map(convert_operand, get_operand_names(target), args)), kwargs
        )
        node.meta["layer"] = layer.name
        return node

    with graph.fx_graph.inserting_before(layer.node):
        result = quantized_layer.compute_output(layer.input_node, add_node)
    graph.replace_node(layer.node, result)
