"""A pass that replaces a sequence of views whose rank exceeds TensorRT's limit with one gather."""

from typing import Any

import torch
from torch import fx

from camoquant.frontend.capture.lowering.indexing import enumerate_elements
from camoquant.ir.allowlist import get_aten_operators
from camoquant.ir.analysis.tensorrt_limits import MAX_RANK
from camoquant.ir.graph import Graph, call_node
from camoquant.ir.operands import get_input
from camoquant.ir.passes.graph_pass import define_graph_pass
from camoquant.ir.passes.invariants import forbid_calls

aten = torch.ops.aten

DATA_MOVEMENT_OPS = get_aten_operators(
    "expand flip permute repeat reshape roll select.int slice.Tensor squeeze.dim squeeze.dims unsqueeze"
)


@define_graph_pass(preconditions=[forbid_calls(aten.sym_size.int)])
def collapse_views(graph: Graph) -> None:
    """Replace each sequence of data movement ops in `graph` whose intermediate ranks are too high with a gather.

    `graph` must have static shapes. One axis is reserved for `lift_to_dynamic_batch`.
    """
    for node in graph.find_calls(*DATA_MOVEMENT_OPS):
        view_nodes: list[Any] = [node]
        while (source_node := get_input(view_nodes[0])).target in DATA_MOVEMENT_OPS and _exceeds_rank_limit(
            source_node
        ):
            view_nodes.insert(0, source_node)
        if len(view_nodes) == 1 or _exceeds_rank_limit(node):
            continue
        index = enumerate_elements(source_node.meta["val"].shape)
        for view_node in view_nodes:
            index = call_node(
                view_node, *fx.map_arg((view_node.args, view_node.kwargs), {get_input(view_node): index}.__getitem__)
            )
        with graph.fx_graph.inserting_before(node):
            index_node = graph.add_constant("table", index.flatten().int())
            flatten_node = graph.fx_graph.call_function(aten.reshape.default, (source_node, [1, -1]))
            gather_node = graph.fx_graph.call_function(aten.index_select.default, (flatten_node, 1, index_node))
            graph.replace_node(
                node, graph.fx_graph.call_function(aten.reshape.default, (gather_node, list(index.shape)))
            )


def _exceeds_rank_limit(node: fx.Node) -> bool:
    return node.meta["val"].ndim >= MAX_RANK
