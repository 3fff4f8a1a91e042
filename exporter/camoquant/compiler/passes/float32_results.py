"""Annotation of the nodes whose result must stay FP32 in an FP16 model."""

import torch

from camoquant.compiler.epilogue_matching import HAS_FLOAT32_RESULT_KEY, find_infinite_nodes
from camoquant.compiler.fusion_pass import define_fusion_pass
from camoquant.compiler.rewriter import GraphRewriter
from camoquant.ir.analysis.ranges import has_ranges
from camoquant.ir.half_precision import infer_float16_meta_values


@define_fusion_pass(is_fp16_only=True)
def mark_float32_nodes(rewriter: GraphRewriter) -> None:
    """Mark the nodes in the graph of `rewriter` that the other passes must not fuse into an epilogue with FP16 output.

    A pointwise node inherits FP32 from any operand, so one tiny class token or one decomposed normalization would keep
    a whole residual stream in FP32. Measured ranges make that unnecessary: no pass visits a node that reads or writes
    an unsafe range, and the overflow guards cover the others. With ranges, only sampling coordinates and intentional
    infinities are therefore marked.
    """
    is_measured, infinite_nodes = has_ranges(rewriter.graph), find_infinite_nodes(rewriter)
    for node, meta_value in infer_float16_meta_values(rewriter.graph).items():
        is_safe_in_float16 = is_measured and not node.meta.get("requires_float32") and node not in infinite_nodes
        is_float32 = getattr(meta_value, "dtype", None) == torch.float32
        node.meta[HAS_FLOAT32_RESULT_KEY] = is_float32 and not is_safe_in_float16
