"""Matching of the casts and scalar factors that can occur anywhere in an attention pattern."""

import math
from typing import Any

import torch
from torch import fx

from camoquant.compiler.passes.float32_regions import IS_BARRIER_KEY
from camoquant.compiler.rewriter import GraphRewriter, is_call_to
from camoquant.ir.half_precision import KEEPS_FLOAT32_KEY
from camoquant.ir.operands import get_input, get_node_arguments

aten = torch.ops.aten
MULTIPLY_OPS, DIVIDE_OPS = (aten.mul.Tensor, aten.mul.Scalar), (aten.div.Tensor, aten.div.Scalar)


def is_kept_in_float32(node: fx.Node) -> bool:
    """Return whether `node` must run in FP32, or is the barrier that follows such a node."""
    return bool(node.meta.get(KEEPS_FLOAT32_KEY) or node.meta.get(IS_BARRIER_KEY))


def is_float_cast(rewriter: GraphRewriter, node: Any) -> bool:
    """Return whether `node` is a cast that changes its input by at most a rounding to FP16."""
    return is_call_to(node, aten._to_copy.default) and all(
        rewriter.get_meta_value(tensor).dtype in (torch.float16, torch.float32) for tensor in (node, get_input(node))
    )


def find_scalar_factor(rewriter: GraphRewriter, node: Any) -> float | None:
    """Return the finite, nonzero constant that `node` multiplies its input by, or None. A cast has the factor 1."""
    if is_float_cast(rewriter, node):
        return 1.0
    if not is_call_to(node, *MULTIPLY_OPS, *DIVIDE_OPS):
        return None
    factor = get_node_arguments(node)["other"]
    if (constant := rewriter.graph.get_constant(factor)) is not None and constant.numel() == 1:
        factor = constant.item() if constant.ndim <= rewriter.get_meta_value(get_input(node)).ndim else None
    if not isinstance(factor, int | float) or not factor or not math.isfinite(factor):
        return None
    return factor if node.target in MULTIPLY_OPS else 1 / factor
