"""GraphPass, a named graph transformation with checked conditions, and PassManager, which runs a list of passes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from camoquant._utils.errors import CamoquantError
from camoquant.ir.graph import Graph
from camoquant.ir.passes.invariants import GraphCheck, check_constants_exist, forbid_new_operators

Transform = Callable[[Graph], Graph | None]
"""Edits a graph in place and returns None, or returns a new graph."""


class PassError(RuntimeError):
    """A pass raised an unexpected exception or violated an invariant. This indicates a bug, not invalid input."""


@dataclass(frozen=True)
class GraphPass:
    """A graph transformation, with the conditions that it requires and ensures."""

    name: str
    transform: Transform
    preconditions: Sequence[GraphCheck] = ()
    postconditions: Sequence[GraphCheck] = ()
    """Checked after dead code elimination."""


def define_graph_pass(
    *, preconditions: Sequence[GraphCheck] = (), postconditions: Sequence[GraphCheck] = ()
) -> Callable[[Transform], GraphPass]:
    """Return a decorator that converts a transform function to a `GraphPass` with the function's name.

    Args:
        preconditions: The checks of the input graph.
        postconditions: The checks of the output graph.
    """
    return lambda transform: GraphPass(transform.__name__, transform, preconditions, postconditions)


@dataclass(frozen=True)
class PassManager:
    """Runs `passes` in order, and eliminates dead nodes and unused constants after each.

    After every pass, the nodes must be in topological order, each constant node must have a tensor, and each operator
    that the input graph did not call must be allow-listed or fused.
    """

    passes: Iterable[GraphPass]
    invariants: Sequence[GraphCheck] = ()
    """Additional postconditions of every pass."""
    cleanup: Callable[[Graph], None] | None = None
    """Runs after every pass, before dead code elimination."""

    def run(self, graph: Graph) -> Graph:
        """Apply the passes to `graph`, and return the result, which is `graph` itself if all passes edit in place.

        Raises:
            PassError: A pass raised or violated a condition. A `CamoquantError` propagates unchanged.
        """
        invariants = (forbid_new_operators(graph), *self.invariants)
        for graph_pass in self.passes:
            failure_description = "has an unmet precondition"
            try:
                for check_graph in graph_pass.preconditions:
                    check_graph(graph)
                failure_description = "failed"
                graph = graph_pass.transform(graph) or graph
                failure_description = "produced an invalid graph"
                check_constants_exist(graph)
                if self.cleanup:
                    self.cleanup(graph)
                graph.eliminate_dead_code()  # This runs fx.Graph.lint first, which checks the topological order.
                for check_graph in (*invariants, *graph_pass.postconditions):
                    check_graph(graph)
            except CamoquantError:
                raise
            except Exception as error:
                raise PassError(
                    f"The pass {graph_pass.name} {failure_description}: {type(error).__name__}: {error}"
                ) from error
        return graph
