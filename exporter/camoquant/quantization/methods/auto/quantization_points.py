"""The quantization points of `auto`, with a static analysis of which activations are non-negative."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import fx

from camoquant.ir.graph import Graph
from camoquant.ir.layers import Layer
from camoquant.quantization.config import BitWidths
from camoquant.quantization.quantization_points import QuantizationPoint

aten = torch.ops.aten

NON_NEGATIVE_OPS = (aten.relu.default, aten.sigmoid.default, aten.hardsigmoid.default, aten.abs.default)
SIGN_PRESERVING_OPS = (
    *(aten.permute.default, aten.reshape.default, aten.slice.Tensor, aten.cat.default, aten.expand.default),
    *(aten.max_pool2d.default, aten.avg_pool2d.default, aten.adaptive_avg_pool2d.default, aten.mean.dim),
    *(aten.upsample_bilinear2d.vec, aten.upsample_nearest2d.vec),
)


@dataclass(frozen=True, eq=False)
class AutoQuantizationPoint(QuantizationPoint):
    """A quantization point whose layers get the same weight bit width, so that their matmuls can be merged."""

    bit_widths: BitWidths
    """The requested bit widths."""
    is_pinned: bool
    """Whether a layer pattern in the recipe sets `bit_widths`, which bit allocation then does not change."""
    is_non_negative: bool

    @property
    def channel_count(self) -> int:
        return self.layers[0].weight.shape[2]


def find_quantization_points(
    graph: Graph, bit_widths: Mapping[Layer, BitWidths], pinned_layers: set[Layer]
) -> list[AutoQuantizationPoint]:
    """Group the layers that can share a quantized input, and return the points in the order of their first layers.

    Args:
        graph: The float graph.
        bit_widths: The requested bit widths of the layers to quantize, in forward order.
        pinned_layers: The layers whose bit widths a layer pattern sets.
    """
    consumers_by_key: dict[tuple[fx.Node, bool, BitWidths, bool], list[Layer]] = {}
    for layer, layer_bit_widths in bit_widths.items():
        key = (layer.input_node, layer.geometry is None, layer_bit_widths, layer in pinned_layers)
        consumers_by_key.setdefault(key, []).append(layer)
    non_negative_nodes = _find_non_negative_nodes(graph)
    return [
        AutoQuantizationPoint(layers, layer_bit_widths, is_pinned, input_node in non_negative_nodes)
        for (input_node, _, layer_bit_widths, is_pinned), layers in consumers_by_key.items()
    ]


def _find_non_negative_nodes(graph: Graph) -> set[fx.Node]:
    """Return the nodes of `graph` that are non-negative for every input, not only for the calibration images."""
    non_negative_nodes: set[fx.Node] = set()

    def is_non_negative(argument: object) -> bool:
        return all(map(is_non_negative, argument)) if isinstance(argument, list) else argument in non_negative_nodes

    for node in graph.nodes:
        if node.target in (aten.add.Tensor, aten.mul.Tensor):
            has_non_negative_output = not node.kwargs and is_non_negative(list(node.args))
        elif node.target in (aten.hardtanh.default, aten.clamp.default):
            has_non_negative_output = all(
                isinstance(bound, int | float) and bound >= 0 for bound in node.args[1:] or [None]
            )
        else:
            has_non_negative_output = node.target in NON_NEGATIVE_OPS or (
                node.target in SIGN_PRESERVING_OPS and is_non_negative(node.args[0])
            )
        if has_non_negative_output:
            non_negative_nodes.add(node)
    return non_negative_nodes
