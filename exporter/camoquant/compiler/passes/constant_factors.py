"""Folding of constant factors into the column scales and the bias of a matmul."""

import torch
from torch import Tensor, fx

from camoquant.compiler.epilogue_matching import match_matmul_consumers, replace_with_fused_op
from camoquant.compiler.fusion_pass import define_fusion_pass
from camoquant.compiler.rewriter import GraphRewriter, get_operands
from camoquant.ir.analysis.ranges import MAX_SAFE_MAGNITUDE

aten = torch.ops.aten
MULTIPLICATION_OPS = (aten.mul.Tensor, aten.mul.Scalar)
DIVISION_OPS = (aten.div.Tensor, aten.div.Scalar)


@define_fusion_pass()
def fold_constant_factors(rewriter: GraphRewriter) -> None:
    """Fold each scalar or per-channel factor in the graph of `rewriter` into the preceding matmul.

    Before: matmul(..., col_scale, bias) * factor, or a division by its reciprocal
    After:  matmul(..., col_scale * factor, bias * factor)
    """

    def get_constant(matmul: fx.Node, name: str) -> Tensor:
        return rewriter.graph.constants[get_operands(matmul)[name].name]

    for node, matmul, other_operand in match_matmul_consumers(rewriter, (*MULTIPLICATION_OPS, *DIVISION_OPS)):
        is_number = isinstance(other_operand, int | float)
        factor = torch.tensor(float(other_operand)) if is_number else rewriter.graph.get_constant(other_operand)
        if factor is not None and node.target in DIVISION_OPS:
            factor = 1 / factor if other_operand is node.args[1] else None
        if (
            factor is not None
            and factor.dtype == torch.float32
            and factor.shape[:-1].numel() == 1
            and (get_constant(matmul, "bias") * factor).abs().max() <= MAX_SAFE_MAGNITUDE  # An FP16 model rounds it.
        ):
            operands = {name: get_constant(matmul, name) * factor.flatten() for name in ("col_scale", "bias")}
            replace_with_fused_op(rewriter, node, matmul, [], operands)
