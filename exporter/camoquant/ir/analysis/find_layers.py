"""Detection of the quantizable layers in a graph."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, fx

from camoquant.ir.allowlist import DATA_MOVEMENT_OPS
from camoquant.ir.graph import Graph
from camoquant.ir.layers import ConvGeometry, Layer
from camoquant.ir.ops.low_bit_matmul import MAX_REDUCTION_SIZE

aten = torch.ops.aten
WEIGHTED_OPS = (aten.linear.default, aten.convolution.default)
GENERIC_MATMUL_OPS = (aten.bmm.default, aten.matmul.default, aten.mm.default)


def find_layers(graph: Graph) -> tuple[list[Layer], dict[str, str]]:
    """Return the quantizable layers of `graph`, and by name the reason that each other layer stays in float.

    Both results are in topological order.
    """
    layers, skip_reasons = [], {}
    use_counts: Counter[str] = Counter()
    stem_input_nodes = _find_nodes_before_layers(graph)
    for node in graph.find_calls(*WEIGHTED_OPS, *GENERIC_MATMUL_OPS):
        if node.target in GENERIC_MATMUL_OPS and not any(_is_weight(input_node) for input_node in node.all_input_nodes):
            continue
        name = node.meta["layer"] or node.name
        use_counts[name] += 1
        name += f"#{use_counts[name]}" if use_counts[name] > 1 else ""
        if reason := get_unquantizable_reason(graph, node):
            skip_reasons[name] = reason
            continue
        weight, bias = _get_weight_and_bias(graph, node)
        assert weight is not None and bias is not None
        geometry = get_conv_geometry(graph, node) if node.target == aten.convolution.default else None
        tap_major_weight = weight.movedim(1, -1).reshape(len(weight), -1, weight.shape[1])
        layers.append(Layer(name, node, tap_major_weight, bias, geometry, node.args[0] in stem_input_nodes))
    return layers, skip_reasons


def get_unquantizable_reason(graph: Graph, node: fx.Node) -> str | None:
    """Return the reason that the matmul or convolution `node` of `graph` cannot be quantized, or None if it can."""
    if node.meta.get("is_fixed_transform"):
        return "a fixed transform, such as resampling or a DFT"
    if node.target in GENERIC_MATMUL_OPS:
        return "a matmul with a weight that is not written as a Linear or as x @ weight"
    weight, bias = _get_weight_and_bias(graph, node)
    if weight is None or bias is None:
        return "its weights are computed from the image"
    if node.target == aten.convolution.default:
        *_, is_transposed, _, group_count = node.args
        if is_transposed:
            return "transposed convolution"
        if weight.shape[1] == 1:  # Includes fixed single-channel filters, whose weight sum must stay exact.
            return "depthwise convolution"
        if group_count != 1:
            return "grouped convolution"
        if weight.ndim != 4:
            return f"{weight.ndim - 2}-D convolution"
    if weight.ndim < 2 or bias.shape != weight.shape[:1]:
        return "its weight is not a matrix with one bias for each row"
    if weight[0].numel() > MAX_REDUCTION_SIZE:
        return f"more than {MAX_REDUCTION_SIZE:,} inputs could overflow an int32 accumulator"
    return None


def get_conv_geometry(graph: Graph, conv_node: fx.Node) -> ConvGeometry:
    """Return the kernel shape, strides, pads and dilations of the 2-D convolution `conv_node` in `graph`."""
    arguments: Any = conv_node.args
    strides, padding, dilations = (list(values) * (2 // len(values)) for values in arguments[3:6])
    return ConvGeometry(list(graph.constants[arguments[1].name].shape[2:]), strides, padding * 2, dilations)


def _get_weight_and_bias(graph: Graph, node: fx.Node) -> tuple[Tensor | None, Tensor | None]:
    """Return the weight and bias of `node`, each None if not constant. A missing bias is returned as zeros."""
    weight = graph.get_constant(node.args[1])
    if weight is not None and (len(node.args) < 3 or node.args[2] is None):
        return weight, weight.new_zeros(len(weight))
    return weight, graph.get_constant(node.args[2]) if len(node.args) > 2 else None


def _is_weight(node: object) -> bool:
    """Return whether `node` is a constant or a rearranged constant, such as one expanded to the batch size."""
    return isinstance(node, fx.Node) and (
        node.op == "get_attr" or (node.target in DATA_MOVEMENT_OPS and _is_weight(node.args[0]))
    )


def _find_nodes_before_layers(graph: Graph) -> set[fx.Node]:
    """Return the nodes of `graph` whose values do not depend on the result of any Linear or convolution."""
    nodes: set[fx.Node] = set()
    for node in graph.fx_graph.nodes:
        is_size = node.target == aten.sym_size.int
        if is_size or (node.target not in WEIGHTED_OPS and nodes.issuperset(node.all_input_nodes)):
            nodes.add(node)
    return nodes
