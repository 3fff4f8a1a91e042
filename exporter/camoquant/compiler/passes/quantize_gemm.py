"""Fusion of a quantizer into a GEMM whose thread blocks hold full rows, so the codes are never written to memory."""

from camoquant.compiler.fusion_pass import check_quantizers_are_separate, define_fusion_pass
from camoquant.compiler.kernel_limits import can_merge_nodes
from camoquant.compiler.quantizer_queries import get_matmul_users, is_patch_quantizer
from camoquant.compiler.rewriter import GraphRewriter, get_fused_attributes
from camoquant.ir.ops import get_quantizer_node
from camoquant.ir.schemas.operators.low_bit_matmul import GEMM

MAX_QUANTIZE_GEMM_CHANNEL_COUNT = 512
"""Each thread block along the output axis repeats the quantization, so longer rows cost more than a separate launch."""


@define_fusion_pass(preconditions=[check_quantizers_are_separate])
def fuse_quantize_gemm(rewriter: GraphRewriter) -> None:
    """Fuse each token-local quantizer in the graph of `rewriter` into the GEMM that is its only user.

    Before: quantizer -> LowBitGemm
    After:  <quantizer>_LowBitGemm
    """
    for node in rewriter.visit_nodes(GEMM):
        quantizer = get_quantizer_node(node)
        if (
            get_matmul_users(quantizer) == [node]
            and get_fused_attributes(node)["channels"] <= MAX_QUANTIZE_GEMM_CHANNEL_COUNT
            and not is_patch_quantizer(quantizer)
            and can_merge_nodes(rewriter, quantizer, node)
        ):
            rewriter.merge_nodes(quantizer, node)
