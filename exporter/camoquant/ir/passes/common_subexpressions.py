"""Common subexpression elimination, for duplicates such as the quantizers of separate q, k and v layers."""

from torch import fx

from camoquant.ir.graph import Graph


def eliminate_common_subexpressions(graph: Graph) -> None:
    """Replace each duplicate call in `graph` with its first occurrence, which keeps its layer name."""
    nodes_by_call: dict[tuple[object, str], fx.Node] = {}
    for node in graph.fx_graph.nodes:
        if node.op == "call_function":
            # The key uses repr, because 1 == 1.0 == True although these arguments produce different dtypes.
            canonical_node = nodes_by_call.setdefault((node.target, repr((node.args, node.kwargs))), node)
            if canonical_node is not node:
                graph.replace_node(node, canonical_node)
