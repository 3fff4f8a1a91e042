"""Detection of the residual connection that a node's result is added to."""

from typing import NamedTuple

import torch
from torch import fx

aten = torch.ops.aten
LAYOUT_OPS = (aten.reshape.default, aten.permute.default, aten.roll.default)


class Residual(NamedTuple):
    """A residual addition, relative to the node that computes the branch."""

    skip_input: fx.Node
    """The other addend, which is computed before the node."""
    layout_nodes: list[fx.Node]
    """The nodes that rearrange the node's result before the addition."""


def find_residual(node: fx.Node) -> Residual | None:
    """Return the residual connection that `node` is added to, or None if there is none or `node` has other users."""
    layout_nodes, current_node = list[fx.Node](), node
    while len(current_node.users) == 1:
        [user] = current_node.users
        if user.target == aten.add.Tensor and not user.kwargs and len(user.all_input_nodes) == 2:
            [skip_input] = (addend for addend in user.all_input_nodes if addend is not current_node)
            return Residual(skip_input, layout_nodes) if skip_input.op != "get_attr" and skip_input < node else None
        if user.target not in LAYOUT_OPS:
            break
        layout_nodes.append(current_node := user)
    return None
