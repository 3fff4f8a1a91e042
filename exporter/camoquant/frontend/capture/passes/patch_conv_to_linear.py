"""A pass that converts patch convolutions to Linear layers, so that each patch has a separate quantization scale."""

import torch
from torch import fx

from camoquant.ir.analysis.find_layers import get_conv_geometry, get_unquantizable_reason
from camoquant.ir.graph import Graph
from camoquant.ir.operands import get_input, get_node_arguments
from camoquant.ir.passes.graph_pass import define_graph_pass

aten = torch.ops.aten


@define_graph_pass()
def convert_patch_convs_to_linear(graph: Graph) -> None:
    """Replace each quantizable, unpadded, undilated convolution in `graph` whose kernel size equals its stride."""
    for conv_node in graph.find_calls(aten.convolution.default):
        if get_unquantizable_reason(graph, conv_node):
            continue
        geometry = get_conv_geometry(graph, conv_node)
        if geometry.kernel_shape != geometry.strides or any(geometry.pads) or geometry.dilations != [1, 1]:
            continue
        arguments = get_node_arguments(conv_node)
        weight = graph.get_constant(arguments["weight"])
        assert weight is not None
        with graph.fx_graph.inserting_before(conv_node):
            patches = _extract_patches(graph.fx_graph, conv_node, weight.shape)
            weight_node = graph.add_constant(f"{conv_node.name}_weight", weight.movedim(1, 3).flatten(1))
            linear_node = graph.fx_graph.call_function(aten.linear.default, (patches, weight_node, arguments["bias"]))
            linear_node.meta.update(layer=conv_node.meta["layer"], on_patches=True)
            feature_map = graph.fx_graph.call_function(aten.permute.default, (linear_node, [0, 3, 1, 2]))
        graph.replace_node(conv_node, feature_map)


def _extract_patches(fx_graph: fx.Graph, conv_node: fx.Node, weight_shape: torch.Size) -> fx.Node:
    """Insert nodes that reshape `conv_node`'s input to [batch, rows, columns, patch height × patch width × channels].

    Returns the last inserted node.
    """
    _, channel_count, patch_height, patch_width = weight_shape
    feature_map = get_input(conv_node)
    if (patch_height, patch_width) == (1, 1):
        return fx_graph.call_function(aten.permute.default, (feature_map, [0, 2, 3, 1]))
    _, _, row_count, column_count = conv_node.meta["val"].shape
    if feature_map.meta["val"].shape[2:] != (
        row_count * patch_height,
        column_count * patch_width,
    ):  # The convolution ignores the remainder.
        feature_map = fx_graph.call_function(aten.slice.Tensor, (feature_map, 2, 0, row_count * patch_height))
        feature_map = fx_graph.call_function(aten.slice.Tensor, (feature_map, 3, 0, column_count * patch_width))
    unflatten_node = fx_graph.call_function(
        aten.reshape.default, (feature_map, [-1, channel_count, row_count, patch_height, column_count, patch_width])
    )
    permute_node = fx_graph.call_function(aten.permute.default, (unflatten_node, [0, 2, 4, 3, 5, 1]))
    return fx_graph.call_function(
        aten.reshape.default, (permute_node, [-1, row_count, column_count, patch_height * patch_width * channel_count])
    )
