"""A pass that folds BatchNorm into the preceding layer."""

import torch
from torch import Tensor, fx

from camoquant.ir.graph import Graph
from camoquant.ir.operands import get_node_arguments
from camoquant.ir.passes.graph_pass import define_graph_pass

aten = torch.ops.aten


@define_graph_pass()
def fold_batch_norm(graph: Graph) -> None:
    """Fold each BatchNorm in `graph` into the preceding convolution or Linear, or replace it with a mul and an add."""
    for norm_node in graph.find_calls(aten._native_batch_norm_legit_no_training.default):
        arguments = get_node_arguments(norm_node)
        source_node, epsilon = arguments["input"], arguments["eps"]
        norm_weight, norm_bias, mean, variance = (
            graph.get_constant(arguments[name]) for name in ("weight", "bias", "running_mean", "running_var")
        )
        if mean is None or variance is None:
            continue
        scale = (1 if norm_weight is None else norm_weight) / (variance + epsilon).sqrt()
        shift = (0 if norm_bias is None else norm_bias) - mean * scale
        if not _try_fold_into_layer(graph, source_node, scale, shift):
            source_node = _insert_scale_and_shift(graph, norm_node, source_node, scale, shift)
        for output_node in list(norm_node.users):
            graph.replace_node(output_node, source_node)
        graph.fx_graph.erase_node(norm_node)


def _try_fold_into_layer(graph: Graph, layer_node: fx.Node, scale: Tensor, shift: Tensor) -> bool:
    """Fold the per-channel `scale` and `shift` into the constants of `layer_node`, and return whether it did."""
    is_conv = layer_node.target == aten.convolution.default and not get_node_arguments(layer_node)["transposed"]
    is_2d_linear = layer_node.target == aten.linear.default and layer_node.meta["val"].ndim == 2
    if not (is_conv or is_2d_linear) or len(layer_node.users) > 1:
        return False
    arguments = get_node_arguments(layer_node)
    weight, bias = graph.get_constant(arguments["weight"]), graph.get_constant(arguments["bias"])
    if weight is None or (bias is None and arguments["bias"] is not None):
        return False
    with graph.fx_graph.inserting_before(layer_node):
        arguments["weight"] = graph.add_constant(
            f"{layer_node.name}_weight", _reshape_along_axis(scale, 0, weight.ndim) * weight
        )
        arguments["bias"] = graph.add_constant(
            f"{layer_node.name}_bias", shift if bias is None else shift + bias * scale
        )
    layer_node.args, layer_node.kwargs = tuple(arguments.values()), {}
    return True


def _insert_scale_and_shift(
    graph: Graph, norm_node: fx.Node, source_node: fx.Node, scale: Tensor, shift: Tensor
) -> fx.Node:
    rank = norm_node.meta["val"][0].ndim
    with graph.fx_graph.inserting_before(norm_node):
        for operator, operand in ((aten.mul.Tensor, scale), (aten.add.Tensor, shift)):
            constant_node = graph.add_constant("batch_norm", _reshape_along_axis(operand, 1, rank))
            source_node = graph.fx_graph.call_function(operator, (source_node, constant_node))
    return source_node


def _reshape_along_axis(vector: Tensor, axis: int, rank: int) -> Tensor:
    return vector.reshape([-1 if index == axis else 1 for index in range(rank)])
