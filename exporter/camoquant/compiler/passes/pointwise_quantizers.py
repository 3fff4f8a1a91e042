"""Fusion of a quantizer into the preceding pointwise program."""

from camoquant.compiler.fusion_pass import check_quantizers_are_separate, define_fusion_pass
from camoquant.compiler.magnitude_bounds import has_fixed_scale
from camoquant.compiler.quantizer_prologues import try_fuse_quantizer_prologue
from camoquant.compiler.rewriter import GraphRewriter
from camoquant.ir.schemas.operators.pointwise import POINTWISE_SCHEMAS
from camoquant.ir.schemas.registry import PER_TOKEN_QUANTIZER_SCHEMAS


@define_fusion_pass(preconditions=[check_quantizers_are_separate])
def fuse_pointwise_quantizers(rewriter: GraphRewriter) -> None:
    """Fuse each quantizer with a dynamic scale in the graph of `rewriter` into the preceding pointwise program.

        Before: program -> [reshape] -> quantizer -> matmul
        After:  <program>_<quantizer> -> matmul -> [reshape]

    A fixed scale drops a NaN, so its input stays in memory, where one overflow guard covers all operands.
    """
    for node in rewriter.visit_nodes(*PER_TOKEN_QUANTIZER_SCHEMAS):
        if not has_fixed_scale(node):
            try_fuse_quantizer_prologue(rewriter, node, POINTWISE_SCHEMAS)
