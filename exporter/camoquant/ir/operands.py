"""Access to the operands of a call node by name."""

from typing import Any

from torch import fx

from camoquant.ir.allowlist import bind_arguments


def get_node_arguments(node: Any) -> dict[str, Any]:
    """Return the arguments of the ATen call `node` by parameter name, including defaults."""
    return bind_arguments(node.target, node.args, node.kwargs)


def get_input(node: Any) -> fx.Node:
    """Return the first operand of `node`, which an ATen op names `self` or `input`, and a fused op `x` or `codes`."""
    return node.args[0]
