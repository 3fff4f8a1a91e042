"""Decomposition of PReLU, whose slopes belong to axis 1, into operators that work in any layout."""

import torch

from camoquant.compiler.fusion_pass import define_fusion_pass
from camoquant.compiler.rewriter import GraphRewriter

aten = torch.ops.aten


@define_fusion_pass(is_fp16_only=True)
def decompose_prelus(rewriter: GraphRewriter) -> None:
    """Decompose each PReLU with constant slopes in the graph of `rewriter`, so that later passes can fuse it.

    Before: prelu(x, slopes)
    After:  leaky_relu(x, slope) for one slope, and otherwise clamp(x, max=0) * slopes + relu(x)
    """
    for node in rewriter.visit_nodes(aten.prelu.default):
        x, slopes = node.args[0], rewriter.graph.get_constant(node.args[1])
        if slopes is None:
            continue
        if slopes.numel() == 1:
            rewriter.replace_node(node, rewriter.insert_call(aten.leaky_relu.default, x, float(slopes)))
            continue
        slopes = slopes.reshape(-1, *[1] * (len(rewriter.get_shape(node)) - 2))
        negative_part = rewriter.insert_call(
            aten.mul.Tensor, rewriter.insert_call(aten.clamp.default, x, None, 0), slopes
        )
        positive_part = rewriter.insert_call(aten.relu.default, x)
        rewriter.replace_node(node, rewriter.insert_call(aten.add.Tensor, negative_part, positive_part))
