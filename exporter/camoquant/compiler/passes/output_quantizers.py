"""Fusion of a quantizer into the epilogue of the GEMM or convolution that computes its input."""

import operator

from torch import Tensor, fx

from camoquant.compiler.fusion_pass import define_fusion_pass
from camoquant.compiler.kernel_limits import is_supported_by_kernel
from camoquant.compiler.magnitude_bounds import compute_magnitude_bounds, has_fixed_scale, has_static_output_quantizer
from camoquant.compiler.passes.overflow_guards import MAX_FLOAT16
from camoquant.compiler.quantizer_queries import has_fast_path_groups, is_on_fast_path
from camoquant.compiler.rewriter import (
    GraphRewriter,
    get_external_operands,
    get_fused_attributes,
    get_operands,
    get_ops,
    skip_reshapes,
)
from camoquant.ir.operands import get_input
from camoquant.ir.ops import get_quantizer_node
from camoquant.ir.ops.fused_op import QUANTIZED_OPERAND_NAMES
from camoquant.ir.schemas.building_blocks import STATIC_QUANTIZER_ATTRIBUTES
from camoquant.ir.schemas.constants import MAX_WARP_CHANNEL_COUNT, ScaleScope
from camoquant.ir.schemas.fused_schema import FusedSchema
from camoquant.ir.schemas.fusion_patterns import PATTERNS_BY_SEQUENCE
from camoquant.ir.schemas.operators.low_bit_matmul import GEMM
from camoquant.ir.schemas.operators.output_quantizers import OUTPUT_QUANTIZERS_BY_BASE, add_output_prefix

MAX_CLUSTER_COLUMN_COUNT = 4096
"""The output channels of the largest thread block cluster of gemm_quantize.cu: 8 blocks of 16 warps."""
MAX_8_BIT_CLUSTER_COLUMN_COUNT = 3072
"""With 8-bit weights, the weight rings of only 12 warps fit in shared memory."""


@define_fusion_pass(is_fp16_only=True)
def fuse_output_quantizers(rewriter: GraphRewriter) -> None:
    """Fuse each quantizer in the graph of `rewriter` into the matmul whose result only it reads.

    A per-token or band quantizer then needs no launch of its own, and a per-image quantizer needs one instead of two. A
    quantizer that is already fused into the next GEMM moves too, so that the float tensor is not written to memory.

    Before: <matmul> -> [reshape] -> <quantizer>, or <matmul> -> <quantizer>_LowBitGemm
    After:  <matmul>_Output<quantizer>, or <matmul>_Output<quantizer> -> LowBitGemm

    The reshapes must restore the matmul's shape. A fixed scale drops a NaN or an overflow, so a result that can hold
    one stays in memory, where a guard can read it.
    """
    bounded_nodes = _find_bounded_nodes(rewriter) if any(map(has_fixed_scale, rewriter.graph.nodes)) else set()
    for node in rewriter.visit_nodes(*OUTPUT_QUANTIZERS_BY_BASE):
        (quantizer, *consumer_ops), producer = get_ops(node), skip_reshapes(get_input(node))
        if (
            quantizer not in OUTPUT_QUANTIZERS_BY_BASE
            or not _is_only_consumer(node, producer)
            or rewriter.get_shape(producer) != rewriter.get_shape(get_input(node))
        ):
            continue
        ops = (*get_ops(producer), OUTPUT_QUANTIZERS_BY_BASE[quantizer])
        if ops not in PATTERNS_BY_SEQUENCE or (consumer_ops and tuple(consumer_ops) not in PATTERNS_BY_SEQUENCE):
            continue
        tables = get_external_operands(node)
        quantizer_tables = {name: tables.pop(name) for name in quantizer.operand_names[1:]}
        attributes = add_output_prefix({name: node.kwargs[name] for name in quantizer.attribute_names})
        if any(producer.kwargs.get(name, value) != value for name, value in attributes.items()):
            continue  # The tiles differ.
        attributes = {**producer.kwargs, **attributes}
        if quantizer.implied_attributes == STATIC_QUANTIZER_ATTRIBUTES:
            is_fusable = producer in bounded_nodes and _has_static_input_quantizer(producer)
        else:
            is_fusable = _is_fusion_profitable(rewriter, producer, node)
        if (
            get_input(node) in tables.values()  # The consumer's residual.
            or not is_fusable
            or not is_supported_by_kernel(ops, attributes, rewriter.get_shape(get_input(producer)))
        ):
            continue
        operands = get_operands(producer) | add_output_prefix(quantizer_tables)
        result = rewriter.insert_fused_op(ops, operands, attributes, producer)
        if consumer_ops:
            quantized_rows = {
                name: rewriter.insert_call(operator.getitem, result, index)
                for index, name in enumerate(QUANTIZED_OPERAND_NAMES)
            }
            consumer_attributes = {name: node.kwargs[name] for name in FusedSchema(tuple(consumer_ops)).attribute_names}
            result = rewriter.insert_fused_op(consumer_ops, quantized_rows | tables, consumer_attributes)
        if node in bounded_nodes:
            bounded_nodes.add(result)
        rewriter.replace_node(node, result)


def _is_only_consumer(node: fx.Node, producer: fx.Node) -> bool:
    """Return whether `producer`, and each reshape between it and `node`, has one user."""
    source = get_input(node)
    return len(source.users) == 1 and (source is producer or _is_only_consumer(source, producer))


def _find_bounded_nodes(rewriter: GraphRewriter) -> set[fx.Node]:
    """Return the nodes in the graph of `rewriter` whose result is provably within the FP16 range."""
    values = {node: rewriter.get_meta_value(node) for node in (*rewriter.graph.input_nodes, *rewriter.graph.nodes)}
    shapes = {node: value.shape for node, value in values.items() if isinstance(value, Tensor)}
    return {node for node, bound in compute_magnitude_bounds(rewriter.graph, shapes).items() if bound <= MAX_FLOAT16}


def _has_static_input_quantizer(matmul: fx.Node) -> bool:
    """Return whether the row scales that `matmul` reads are constants, and so never NaN."""
    if "codes" not in get_operands(matmul):
        return has_fixed_scale(matmul)
    quantizer = get_quantizer_node(matmul)
    return has_fixed_scale(quantizer) or has_static_output_quantizer(quantizer)


def _is_fusion_profitable(rewriter: GraphRewriter, producer: fx.Node, consumer: fx.Node) -> bool:
    """Return whether the CUDA kernels would use a quantizing epilogue, instead of running the two ops separately."""
    if not has_fast_path_groups(consumer):
        return False
    if FusedSchema(get_ops(consumer)).get_scale_scope(consumer.kwargs) == ScaleScope.IMAGE:
        return True
    channel_count, operands = get_fused_attributes(consumer)["channels"], get_operands(producer)
    is_8_bit = rewriter.get_shape(operands["weights"])[-1] == 8
    input_channel_count = get_fused_attributes(producer)["channels"]
    return (
        GEMM in get_ops(producer)
        and channel_count <= (MAX_8_BIT_CLUSTER_COLUMN_COUNT if is_8_bit else MAX_CLUSTER_COLUMN_COUNT)
        and input_channel_count <= MAX_WARP_CHANNEL_COUNT
        and ("codes" in operands or is_on_fast_path(producer, input_channel_count))
    )
