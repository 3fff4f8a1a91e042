"""Evaluation at compile time of the nodes that depend only on constants and on the batch size."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from camoquant.compiler.rewriter import EXAMPLE_BATCH_SIZES, GraphRewriter, get_ops
from camoquant.ir.graph import call_node

EXAMPLE_BATCH_SIZE = EXAMPLE_BATCH_SIZES[0]
"""The batch size of `GraphRewriter.get_meta_value`, and by default of the evaluated nodes."""


class StaticValues:
    """The nodes of a graph that do not depend on input values, such as a mask that is expanded to the batch size."""

    def __init__(self, rewriter: GraphRewriter) -> None:
        self._rewriter = rewriter
        self._nodes = set(rewriter.graph.fx_graph.find_nodes(op="get_attr"))
        for node in rewriter.graph.nodes:
            # A quantized layer stays in the graph, where `validate` compares it with the calibrated one.
            if node.target == torch.ops.aten.sym_size.int or (
                self._nodes.issuperset(node.all_input_nodes) and not get_ops(node)
            ):
                self._nodes.add(node)

    def __contains__(self, argument: object) -> bool:
        """Return whether `argument` is a static node or a literal."""
        return not isinstance(argument, fx.Node) or argument in self._nodes

    def evaluate_node(
        self, node: Any, input_values: Mapping[fx.Node, Tensor] | None = None, batch_size: int = EXAMPLE_BATCH_SIZE
    ) -> Any:
        """Return the value of a node.

        Args:
            node: A node that depends only on the static nodes and on those in `input_values`.
            input_values: The values of other nodes.
            batch_size: One of `EXAMPLE_BATCH_SIZES`.
        """
        values: dict[fx.Node, Any] = dict(input_values or {})

        def get_value(source: fx.Node) -> Any:
            if source.op == "get_attr":
                return self._rewriter.graph.constants[source.name]
            if source.target == torch.ops.aten.sym_size.int:
                return self._rewriter.get_meta_value(source, batch_size)
            if source not in values:
                values[source] = call_node(source, *fx.map_arg((source.args, source.kwargs), get_value))
            return values[source]

        return fx.map_arg(node, get_value)

    def find_scalar(self, argument: Any) -> float | None:
        """Return the value of `argument` if it is a number or a static tensor of equal elements, and otherwise None."""
        if argument not in self:
            return None
        values = torch.as_tensor(self.evaluate_node(argument), dtype=torch.float64).flatten()
        return float(values[0]) if len(values) and (values == values[0]).all() else None
