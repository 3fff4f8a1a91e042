"""Fusion of a quantizer, and of a LayerNorm before it, into the preceding depthwise convolution."""

from camoquant.compiler.fusion_pass import check_quantizers_are_separate, define_fusion_pass, forbid_ops
from camoquant.compiler.quantizer_prologues import try_fuse_quantizer_prologue
from camoquant.compiler.rewriter import GraphRewriter
from camoquant.ir.schemas.operators.depthwise_conv import DEPTHWISE_CONV
from camoquant.ir.schemas.operators.float_ops import DEPTHWISE, NORM
from camoquant.ir.schemas.registry import QUANTIZER_SCHEMAS


@define_fusion_pass(preconditions=[forbid_ops(NORM), check_quantizers_are_separate])
def fuse_depthwise_quantizers(rewriter: GraphRewriter) -> None:
    """Fuse each quantizer in the graph of `rewriter` into the preceding depthwise convolution.

        Before: depthwise op -> [reshape] -> [layer_norm -> [reshape]] -> quantizer -> matmul
        After:  <depthwise op>_[Norm_]<quantizer> -> matmul -> [reshape]

    Only DepthwiseConv without an activation takes a LayerNorm.
    """
    for node in rewriter.visit_nodes(*QUANTIZER_SCHEMAS):
        try_fuse_quantizer_prologue(rewriter, node, (DEPTHWISE, DEPTHWISE_CONV))
