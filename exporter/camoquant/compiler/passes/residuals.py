"""Fusion of residual additions into the epilogue of a matmul."""

import torch
from torch import fx

from camoquant.compiler.epilogue_matching import match_matmul_consumers, replace_with_fused_op
from camoquant.compiler.fusion_pass import define_fusion_pass
from camoquant.compiler.rewriter import GraphRewriter
from camoquant.ir.schemas.operators.float_ops import ADD

aten = torch.ops.aten


@define_fusion_pass()
def fuse_residuals(rewriter: GraphRewriter) -> None:
    """Fuse each residual addition in the graph of `rewriter` into the preceding matmul.

    Before: matmul(...) + residual, where the matmul may have a fused activation function
    After:  <matmul>_Add(..., residual) or <matmul>_<activation>_Add(..., residual)
    """
    for node, matmul, other_operand in match_matmul_consumers(rewriter, [aten.add.Tensor], [ADD]):
        if (
            isinstance(other_operand, fx.Node)
            and other_operand.op != "get_attr"
            and getattr(rewriter.get_meta_value(other_operand), "dtype", None) == torch.float32
            and rewriter.get_shape(other_operand) == rewriter.get_shape(node)
        ):
            residual = rewriter.insert_reshape(other_operand, rewriter.get_shape(matmul))
            replace_with_fused_op(rewriter, node, matmul, [ADD], {"residual": residual})
