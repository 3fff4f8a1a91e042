"""Checks that serve as preconditions and postconditions of passes. None of them executes a node."""

from collections.abc import Callable

from torch import fx

from camoquant.ir.allowlist import OPERATOR_NAMES
from camoquant.ir.graph import Graph
from camoquant.ir.ops.fused_op import FusedOp

GraphCheck = Callable[[Graph], None]
"""Raises `InvariantError` if a graph does not satisfy a condition."""


class InvariantError(Exception):
    """A graph does not satisfy a condition. `PassManager` converts this to a `PassError` that names the pass."""


def check_constants_exist(graph: Graph) -> None:
    """Check that each constant node of `graph` has a tensor."""
    for node in graph.fx_graph.find_nodes(op="get_attr", sort=False):
        if node.name not in graph.constants:
            raise InvariantError(f"the constant node {node.name} has no tensor")


def forbid_nodes(description: str, is_forbidden: Callable[[Graph, fx.Node], object]) -> GraphCheck:
    """Return a check that fails for the first forbidden call node.

    Args:
        description: Completes the error message "the node NAME (TARGET) ...".
        is_forbidden: Returns a true value for a node that the graph must not contain.
    """

    def check_nodes(graph: Graph) -> None:
        for node in graph.nodes:
            if is_forbidden(graph, node):
                target_name = node.target.name if isinstance(node.target, FusedOp) else node.target
                raise InvariantError(f"the node {node.name} ({target_name}) {description}")

    return check_nodes


def forbid_calls(*operators: object) -> GraphCheck:
    """Return a check that no node calls any of `operators`."""
    return forbid_nodes("calls an operator that is not allowed at this stage", lambda _, node: node.target in operators)


def forbid_new_operators(input_graph: Graph) -> GraphCheck:
    """Return a check that each operator is fused, allow-listed, or currently called by `input_graph`."""
    allowed_operators = {*OPERATOR_NAMES, *(node.target for node in input_graph.nodes)}
    return forbid_nodes(
        "calls an operator that is not allow-listed",
        lambda _, node: not isinstance(node.target, FusedOp) and node.target not in allowed_operators,
    )
