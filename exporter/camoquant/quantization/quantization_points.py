"""The quantization point base class and the graph preparation that `auto` and `axisq` share."""

from dataclasses import dataclass

from torch import Tensor

from camoquant.ir.graph import Graph
from camoquant.ir.layers import Layer
from camoquant.ir.passes.common_subexpressions import eliminate_common_subexpressions
from camoquant.ir.passes.sink_input_independent import sink_input_independent_nodes


@dataclass(frozen=True, eq=False)
class QuantizationPoint:
    """An activation tensor that is quantized once for all of its consumer layers."""

    layers: list[Layer]
    """The consumer layers, in forward order."""

    @property
    def name(self) -> str:
        return self.layers[0].name

    @property
    def is_padded(self) -> bool:
        return any(layer.is_padded for layer in self.layers)

    def convert_to_tokens(self, layer_input: Tensor) -> Tensor:
        """Return `layer_input` in channels-last layout."""
        return self.layers[0].convert_to_channels_last(layer_input)


def prepare_graph_for_quantization(graph: Graph) -> None:
    """Rewrite `graph` so that sibling layers read one node and input-independent nodes run as late as possible."""
    eliminate_common_subexpressions(graph)
    sink_input_independent_nodes(graph)
