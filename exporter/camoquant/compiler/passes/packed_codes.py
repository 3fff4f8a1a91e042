"""Packing of the low-bit codes that pass from one node to another through memory."""

from typing import Any

from torch import fx

from camoquant.compiler.rewriter import get_operands, get_ops
from camoquant.ir.graph import Graph
from camoquant.ir.ops.fused_op import FusedOp
from camoquant.ir.passes.graph_pass import define_graph_pass
from camoquant.ir.schemas.code_packing import PACKING, CodePacking, find_packing_attribute_names
from camoquant.ir.schemas.expressions import get_code_row_bytes
from camoquant.ir.schemas.op_schema import CheckLevel
from camoquant.ir.schemas.validation import find_violation

MAX_OUTPUT_CHANNEL_COUNT = 384
"""A GPU kernel widens a packed code again for each 32 outputs. Up to about this many outputs, its
instruction count on sm_90 costs less time than the bytes that packing saves."""


@define_graph_pass()
def pack_codes(graph: Graph) -> None:
    """Pack the codes of each quantizer in `graph` if the kernels can, and all readers are bound by memory traffic.

    The pass changes only attributes and the shapes of codes, so it must follow the passes that fuse nodes.

    Before: <quantizer> -> [..., channels] -> <matmul>
    After:  <quantizer>(packing) -> [..., channels / 2 + channels / 32, padded] -> <matmul>(packing)
    """
    for node in graph.nodes:
        if not (isinstance(node.target, FusedOp) and node.target.has_quantized_output):
            continue
        readers = [reader for output in node.users if output.args[1] == 0 for reader in output.users]
        names = find_packing_attribute_names(get_ops(node)[-1])
        if not names or not all(get_ops(reader) and PACKING in get_ops(reader)[0].attributes for reader in readers):
            continue
        if any(_count_output_channels(graph, reader) > MAX_OUTPUT_CHANNEL_COUNT for reader in readers):
            continue
        attribute_names = {node: names.packing} | dict.fromkeys(readers, PACKING.name)
        channel_count: Any = node.kwargs[names.channels]
        for packing in CodePacking:
            is_smaller = get_code_row_bytes(channel_count, packing) < get_code_row_bytes(
                channel_count, CodePacking.NONE
            )
            if is_smaller and all(_is_supported(target, name, packing) for target, name in attribute_names.items()):
                for target, name in attribute_names.items():
                    target.update_kwarg(name, packing.value)


def _count_output_channels(graph: Graph, matmul: fx.Node) -> int:
    bias = graph.get_constant(get_operands(matmul)["bias"])
    assert bias is not None
    return len(bias)


def _is_supported(node: fx.Node, attribute_name: str, packing: CodePacking) -> bool:
    attributes = {**node.kwargs, attribute_name: packing.value}
    return find_violation(FusedOp(get_ops(node)), attributes, {}, CheckLevel.CUDA) is None
