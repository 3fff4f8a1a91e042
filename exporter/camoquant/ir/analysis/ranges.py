"""Measurement of tensor ranges, and selection of the nodes that an FP16 model must keep in FP32."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from camoquant.ir.graph import Graph, call_node
from camoquant.ir.ops import QUANTIZER_OPS

aten = torch.ops.aten

MAX_MAGNITUDE_KEY = "max_magnitude"
"""The key in `node.meta` of the maximum finite magnitude observed in the node's result."""
FLOAT16_MARGIN_FACTOR = 8
MAX_SAFE_MAGNITUDE = torch.finfo(torch.half).max / FLOAT16_MARGIN_FACTOR
MIN_SAFE_MAGNITUDE = torch.finfo(torch.half).smallest_normal * FLOAT16_MARGIN_FACTOR


def record_range(node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Execute a node and update its `meta[MAX_MAGNITUDE_KEY]`. This is a `NodeExecutor`.

    Args:
        node: The node to execute and annotate.
        args: The values of the node's positional arguments.
        kwargs: The values of the node's keyword arguments.
    """
    result = call_node(node, args, kwargs)
    if isinstance(result, Tensor) and result.is_floating_point() and result.numel():
        magnitude = compute_max_finite_magnitude(result)
        node.meta[MAX_MAGNITUDE_KEY] = max(node.meta.get(MAX_MAGNITUDE_KEY, 0.0), magnitude)
    return result


def compute_max_finite_magnitude(tensor: Tensor) -> float:
    """Return the maximum absolute value of the finite elements of `tensor`, or 0 if there are none.

    Infinities are ignored because they can be intentional, as in an attention mask, and FP16 represents them.
    """
    if not tensor.numel():
        return 0.0
    magnitude = max(-float(tensor.amin()), float(tensor.amax()))  # Unlike abs, this allocates no copy.
    return magnitude if magnitude < torch.inf else float(tensor.nan_to_num(0, 0, 0).abs().max())


def has_ranges(graph: Graph) -> bool:
    """Return whether any node of `graph` has a recorded range."""
    return any(MAX_MAGNITUDE_KEY in node.meta for node in graph.nodes)


def select_float32_nodes(graph: Graph) -> list[int]:
    """Return the indices in `graph.nodes` of the nodes that write or read a tensor outside the safe FP16 range.

    Quantizers are excluded: they accept either precision, and their scales are always FP32.
    """
    producers = {node for node in graph.nodes if _is_out_of_range(node)}
    selected_nodes = producers | {user for node in producers for user in node.users}
    return [
        index for index, node in enumerate(graph.nodes) if node in selected_nodes and node.target not in QUANTIZER_OPS
    ]


def _is_out_of_range(node: fx.Node) -> bool:
    magnitude = node.meta.get(MAX_MAGNITUDE_KEY, 0.0)
    if any(input_node.target in QUANTIZER_OPS for input_node in node.all_input_nodes):
        return False
    return magnitude > MAX_SAFE_MAGNITUDE or (0 < magnitude < MIN_SAFE_MAGNITUDE and not _is_underflow_harmless(node))


def _is_underflow_harmless(node: fx.Node) -> bool:
    """Return whether FP16 underflow in the result of `node` is negligible.

    This holds for probabilities, which sum to 1, and for an addend of a much larger sum, such as a LayerScale output.
    """
    return node.target == aten.softmax.int or all(
        user.target == aten.add.Tensor and user.meta.get(MAX_MAGNITUDE_KEY, 0.0) >= MIN_SAFE_MAGNITUDE
        for user in node.users
    )
