"""The effective bits per weight and per activation of a quantized graph, including quantization parameters."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from camoquant._utils.records import Record
from camoquant.ir.graph import Graph, call_node
from camoquant.ir.ops import LOW_BIT_MATMUL_OPS, QUANTIZER_OPS, get_operator_schema
from camoquant.ir.ops.definition import get_definition
from camoquant.ir.schemas.constants import ScaleScope
from camoquant.ir.schemas.fused_schema import FusedSchema

SCALE_BIT_WIDTH = 32
OVERHEAD_BITS_PER_OUTPUT_CHANNEL = 2 * SCALE_BIT_WIDTH
"""The stored size of one output channel's scale and zero point."""


class EffectiveBits(Record):
    """Mean bits per element over all quantized layers, including the 8-bit layers."""

    per_weight: float
    """Includes each output channel's scale and zero point."""
    per_activation: float
    """Includes each group's multiplier and the dynamic scales."""

    def __str__(self) -> str:
        return f"  Effective bits: {self.per_weight:.2f} per weight, {self.per_activation:.2f} per activation"


def compute_effective_bits(graph: Graph) -> EffectiveBits:
    """Compute the effective bits of the quantized `graph` at batch size 1."""
    weight_count = weight_bit_count = activation_count = activation_bit_count = 0.0

    def execute_node(node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        nonlocal weight_count, weight_bit_count, activation_count, activation_bit_count
        if node.target in LOW_BIT_MATMUL_OPS:
            packed_weight, zero_point = args[2:4]
            output_channel_count = len(zero_point)
            bit_width = packed_weight.shape[-1]
            element_count = output_channel_count * kwargs["channels"] * math.prod(kwargs.get("kernel_shape", ()))
            weight_count += element_count
            weight_bit_count += element_count * bit_width + output_channel_count * OVERHEAD_BITS_PER_OUTPUT_CHANNEL
        elif node.target in QUANTIZER_OPS:
            activation_count += args[0].numel()
            activation_bit_count += _count_activation_bits(graph, node, args[0], kwargs)
        return call_node(node, args, kwargs)

    graph.run_on_meta_tensors(1, execute_node)
    return EffectiveBits(
        per_weight=weight_bit_count / weight_count, per_activation=activation_bit_count / activation_count
    )


def _count_activation_bits(graph: Graph, node: fx.Node, activation: Tensor, attributes: dict[str, Any]) -> float:
    """Return the total number of bits with which the quantizer `node` encodes `activation`."""
    schema = get_operator_schema(node.target)
    tables = [graph.constants[table_node.name] for table_node in node.all_input_nodes[1:]]
    bit_widths = get_definition(schema).compute_bit_widths(*tables, **attributes)
    level_bit_count = float(bit_widths.sum()) * (activation.numel() / bit_widths.numel())
    attributes = FusedSchema((schema,)).resolve_attributes(attributes)
    token_count = activation.numel() // attributes["channels"]
    group_count = token_count * math.ceil(attributes["channels"] / attributes["group"])
    scale_counts = {ScaleScope.TOKEN: token_count, ScaleScope.IMAGE: len(activation), ScaleScope.FIXED: 0}
    multiplier_bit_count = group_count * math.ceil(math.log2(attributes["max_multiplier"]))
    return level_bit_count + multiplier_bit_count + scale_counts[attributes["scope"]] * SCALE_BIT_WIDTH
