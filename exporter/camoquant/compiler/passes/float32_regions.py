"""Exclusion from fusion of the nodes that an FP16 model computes in FP32."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import fx

from camoquant.compiler.rewriter import GraphRewriter
from camoquant.ir.graph import Graph
from camoquant.ir.half_precision import KEEPS_FLOAT32_KEY

IS_BARRIER_KEY = "is_barrier"


@contextmanager
def isolate_float32_nodes(graph: Graph, indices: Sequence[int]) -> Iterator[None]:
    """Exclude the nodes at `indices` in `graph.nodes` from fusion for the duration of the context.

    Each node is marked so that no pass visits it, and is followed by a temporary cast that no pattern matches.
    """
    all_nodes = graph.nodes
    float32_nodes = [all_nodes[index] for index in indices]
    for node in float32_nodes:
        node.meta[KEEPS_FLOAT32_KEY] = True
    if float32_nodes:
        rewriter = GraphRewriter(graph)
        for node in float32_nodes:
            if getattr(rewriter.get_meta_value(node), "dtype", None) == torch.float32:
                _insert_barrier(graph, node)
    yield
    for node in graph.nodes:
        if node.meta.get(IS_BARRIER_KEY):
            node.replace_all_uses_with(node.all_input_nodes[0])
    graph.eliminate_dead_code()


def _insert_barrier(graph: Graph, node: fx.Node) -> None:
    with graph.fx_graph.inserting_after(node):
        barrier = graph.fx_graph.call_function(torch.ops.aten._to_copy.default, (node,), {"dtype": torch.float32})
    barrier.meta = {IS_BARRIER_KEY: True, "layer": node.meta.get("layer", "")}
    node.replace_all_uses_with(barrier, lambda user: user is not barrier and not user.meta.get(KEEPS_FLOAT32_KEY))
