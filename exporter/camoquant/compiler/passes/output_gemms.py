"""Fusion of the layer after a patch GEMM, such as the key-value projection of spatial-reduction attention."""

from camoquant.compiler.fusion_pass import define_fusion_pass
from camoquant.compiler.kernel_limits import is_supported_by_kernel
from camoquant.compiler.quantizer_queries import has_order_statistics, is_on_fast_path
from camoquant.compiler.rewriter import (
    GraphRewriter,
    get_external_operands,
    get_operands,
    get_ops,
    skip_reshapes,
)
from camoquant.ir.half_precision import KEEPS_FLOAT32_KEY
from camoquant.ir.operands import get_input
from camoquant.ir.schemas.constants import MAX_OUTPUT_GEMM_EXPANSION
from camoquant.ir.schemas.op_schema import OpSchema
from camoquant.ir.schemas.operators.float_ops import NORM
from camoquant.ir.schemas.operators.low_bit_matmul import GEMM
from camoquant.ir.schemas.operators.output_gemm import OUTPUT_GEMM, OUTPUT_NORM
from camoquant.ir.schemas.operators.output_quantizers import OUTPUT_QUANTIZERS_BY_BASE, add_output_prefix

_OUTPUT_OPS: dict[tuple[OpSchema, ...], tuple[OpSchema, ...]] = {
    (NORM, base, GEMM): (OUTPUT_NORM, op, OUTPUT_GEMM) for base, op in OUTPUT_QUANTIZERS_BY_BASE.items()
}


@define_fusion_pass(is_fp16_only=True)
def fuse_output_gemms(rewriter: GraphRewriter) -> None:
    """Fuse each normalized GEMM in the graph of `rewriter` into the patch GEMM whose result only it reads.

    Before: <patch GEMM> -> [reshape] -> Norm_<quantizer>_LowBitGemm
    After:  <patch GEMM>_OutputNorm_Output<quantizer>_OutputLowBitGemm -> [reshape]
    """
    for node in rewriter.visit_nodes(GEMM):
        if get_ops(node) not in _OUTPUT_OPS:
            continue
        producer, shape = skip_reshapes(get_input(node)), rewriter.get_shape(node)
        if (
            GEMM not in get_ops(producer)
            or producer.meta.get(KEEPS_FLOAT32_KEY)
            or rewriter.find_single_user(producer) is not node
        ):
            continue
        ops = get_ops(producer) + _OUTPUT_OPS[get_ops(node)]
        attributes = {**producer.kwargs, **add_output_prefix(node.kwargs)}
        channel_count = rewriter.get_shape(producer)[-1]
        if (
            is_supported_by_kernel(ops, attributes, rewriter.get_shape(get_input(producer)))
            and is_on_fast_path(node, channel_count)
            and not has_order_statistics(node)
            and shape[-1] <= MAX_OUTPUT_GEMM_EXPANSION * channel_count
        ):
            operands = get_operands(producer) | add_output_prefix(get_external_operands(node))
            result = rewriter.insert_fused_op(ops, operands, attributes, producer)
            rewriter.replace_node(node, rewriter.insert_reshape(result, shape))
