"""Small compiled graphs, written as functions of tensors and traced to the ATen operators that capture preserves."""

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from support.graph_builder import GraphBuilder

aten = torch.ops.aten
CAPTURE_DECOMPOSITIONS = {aten.rsub.Scalar: lambda x, number: aten.sub.Tensor(number, x)}


def add_traced_function(builder: GraphBuilder, function, *sources):
    """Append the operators of `function` to `builder`, and return the node of its result.

    Args:
        builder: Provides the graph.
        function: Takes one tensor for each of `sources`, and must not depend on the batch size.
        *sources: Pairs of a node and its shape for one image, or constant tensors.
    """
    examples = [source if torch.is_tensor(source) else torch.ones(1, *source[1]) for source in sources]
    traced_graph = make_fx(function, CAPTURE_DECOMPOSITIONS)(*examples).graph
    arguments = [builder.graph.add_constant("constant", x) if torch.is_tensor(x) else x[0] for x in sources]
    nodes = dict(zip(traced_graph.find_nodes(op="placeholder"), arguments, strict=True))
    for node in traced_graph.nodes:
        if node.op == "call_function":
            target = aten.reshape.default if node.target == aten.view.default else node.target
            nodes[node] = builder.add_call(target, *fx.map_arg(node.args, nodes.get), **node.kwargs)
    return nodes[traced_graph.output_node().args[0]]
