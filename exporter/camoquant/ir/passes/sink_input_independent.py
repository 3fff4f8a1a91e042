"""Code sinking for nodes that do not depend on input values, such as a layer applied to learned queries.

Such a result cannot be cached per image, so no block boundary is possible while the result is live.
"""

import torch

from camoquant.ir.analysis.batch_axis import find_size_only_nodes
from camoquant.ir.graph import Graph


def sink_input_independent_nodes(graph: Graph) -> None:
    """Move each node of `graph` that does not depend on input values to immediately before its first user."""
    for node in reversed(find_size_only_nodes(graph, include_layers=True)):
        if node.target != torch.ops.aten.sym_size.int and (first_user := min(node.users)) is not node.next:
            first_user.prepend(node)
