"""Multiply-accumulate (MAC) counts of a graph."""

from collections.abc import Sequence
from typing import Any

from torch import fx
from torch.utils.flop_counter import FlopCounterMode

from camoquant.ir.allowlist import MATMUL_OPS
from camoquant.ir.analysis.find_layers import WEIGHTED_OPS
from camoquant.ir.graph import Graph, call_node


def count_macs(graph: Graph) -> dict[fx.Node, int]:
    """Return the MAC count per image of each matmul and convolution in the float `graph`."""
    mac_counts = {}

    def record_mac_count(node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if node.target not in MATMUL_OPS and node.target not in WEIGHTED_OPS:
            return call_node(node, args, kwargs)
        with FlopCounterMode(display=False) as counter:
            result = call_node(node, args, kwargs)
        mac_counts[node] = counter.get_total_flops() // 2
        return result

    graph.run_on_meta_tensors(1, record_mac_count)
    return mac_counts
