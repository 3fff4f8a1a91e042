"""Decomposition of sums of a few rows to additions, which pointwise programs can run."""

from functools import reduce

import torch

from camoquant.compiler.fusion_pass import define_fusion_pass
from camoquant.compiler.rewriter import GraphRewriter, get_ops, skip_reshapes
from camoquant.ir.operands import get_input, get_node_arguments
from camoquant.ir.schemas.operators.pointwise import MAX_OPERAND_COUNT

aten = torch.ops.aten


@define_fusion_pass(is_fp16_only=True)
def decompose_short_sums(rewriter: GraphRewriter) -> None:
    """Decompose each sum of up to four adjacent rows of a fused op's result in the graph of `rewriter`.

        Before: sum(x, -2)
        After:  x[..., 0, :] + x[..., 1, :] + ..., as channel slices

    A reduction runs in FP32 and so do the pointwise ops after it, which would all stay standard nodes. A program also
    adds in FP32.
    """
    for node in rewriter.visit_nodes(aten.sum.dim_IntList):
        source, arguments = get_input(node), get_node_arguments(node)
        shape = rewriter.get_shape(source)
        if (
            len(shape) not in (3, 4)
            or arguments["dim"] not in ([-2], [len(shape) - 2])
            or arguments["dtype"] is not None
            or not 2 <= shape[-2] <= MAX_OPERAND_COUNT
            or not rewriter.is_batch_first(source)
            or not get_ops(skip_reshapes(source))
        ):
            continue
        *leading_shape, row_count, channel_count = shape
        rows = rewriter.insert_reshape(source, [*leading_shape, row_count * channel_count])
        terms = [
            rewriter.insert_call(aten.slice.Tensor, rows, -1, index * channel_count, (index + 1) * channel_count)
            for index in range(row_count)
        ]
        total = reduce(lambda left, right: rewriter.insert_call(aten.add.Tensor, left, right), terms)
        rewriter.replace_node(node, rewriter.insert_reshape(total, rewriter.get_shape(node)))
