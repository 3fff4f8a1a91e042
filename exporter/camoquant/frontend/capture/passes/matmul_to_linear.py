"""A pass that converts matmuls with a constant right operand to Linear layers."""

import torch
from torch import Tensor, fx

from camoquant.ir.graph import Graph
from camoquant.ir.passes.graph_pass import define_graph_pass
from camoquant.ir.passes.invariants import forbid_nodes

aten = torch.ops.aten
MATMUL_OPS = (aten.matmul.default, aten.mm.default, aten.addmm.default)


def _get_weight_matrix(graph: Graph, node: fx.Node) -> Tensor | None:
    """Return the right operand of `node` if the node is a matmul that a Linear can replace, and otherwise None."""
    if node.target not in MATMUL_OPS or node.kwargs or node.meta.get("is_fixed_transform"):
        return None
    *_, right_operand = node.args
    matrix = graph.get_constant(right_operand)
    return matrix if matrix is not None and matrix.ndim == 2 else None


@define_graph_pass(
    postconditions=[
        forbid_nodes("has a constant weight matrix", lambda graph, node: _get_weight_matrix(graph, node) is not None)
    ]
)
def convert_matmuls_to_linear(graph: Graph) -> None:
    """Replace each `x @ matrix` in `graph` with a Linear if `matrix` is constant and is not a fixed transform."""
    for node in graph.find_calls(*MATMUL_OPS):
        if (matrix := _get_weight_matrix(graph, node)) is None:
            continue
        *addends, input_node, _ = node.args
        with graph.fx_graph.inserting_before(node):
            weight = graph.add_constant(f"{node.name}_weight", matrix.T)
            linear_node = graph.fx_graph.call_function(aten.linear.default, (input_node, weight, *addends))
        linear_node.meta["layer"] = node.meta["layer"]
        graph.replace_node(node, linear_node)
