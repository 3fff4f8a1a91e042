"""A pass that removes memory layout and device information, so that later passes can change both."""

import torch

from camoquant.ir.graph import Graph
from camoquant.ir.operands import get_input, get_node_arguments
from camoquant.ir.passes.graph_pass import define_graph_pass
from camoquant.ir.passes.invariants import forbid_calls

aten = torch.ops.aten
DEVICE_AND_LAYOUT_KEYWORDS = {"device", "layout", "memory_format", "non_blocking", "pin_memory"}
VIEW_OPS = (aten.view.default, aten._unsafe_view.default)
IDENTITY_OPS = (aten.clone.default, aten.alias.default, aten.detach.default)


@define_graph_pass(postconditions=[forbid_calls(*VIEW_OPS, *IDENTITY_OPS)])
def strip_layout(graph: Graph) -> None:
    """Convert the views in `graph` to reshapes, bypass copies and aliases, and drop device and layout keywords."""
    for node in graph.find_calls(*VIEW_OPS):
        node.target = aten.reshape.default
    for node in graph.find_calls(*IDENTITY_OPS):
        node.replace_all_uses_with(get_input(node))
    for node in graph.find_calls(aten.squeeze.dims):  # squeeze() must not remove a batch axis of size 1.
        shape, axes = get_input(node).meta["val"].shape, get_node_arguments(node)["dim"]
        node.args = (get_input(node), [axis for axis in axes if isinstance(shape[axis], int) and shape[axis] == 1])
    for node in graph.fx_graph.nodes:
        node.kwargs = {name: value for name, value in node.kwargs.items() if name not in DEVICE_AND_LAYOUT_KEYWORDS}
