"""Pattern matching and node replacement, shared by the passes that extend the epilogue of a fused op."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from camoquant.compiler.passes.overflow_guards import find_intentional_infinities
from camoquant.compiler.rewriter import (
    GraphRewriter,
    get_operands,
    get_ops,
    skip_reshapes,
)
from camoquant.ir.schemas.fusion_patterns import PATTERNS_BY_SEQUENCE
from camoquant.ir.schemas.op_schema import OpSchema
from camoquant.ir.schemas.registry import MATMUL_SCHEMAS

HAS_FLOAT32_RESULT_KEY = "has_float32_result"
"""The key in `node.meta` of whether the result must stay FP32 in an FP16 model. `mark_float32_nodes` sets it."""


def find_infinite_nodes(rewriter: GraphRewriter) -> set[fx.Node]:
    """Return the nodes in the graph of `rewriter` that may hold an infinity by design, such as masked scores."""
    graph = rewriter.graph
    values = {node: rewriter.get_meta_value(node) for node in graph.nodes}
    values |= {node: graph.constants[node.name] for node in graph.fx_graph.find_nodes(op="get_attr")}
    return find_intentional_infinities(graph, {node: x for node, x in values.items() if isinstance(x, torch.Tensor)})


def match_matmul_consumers(
    rewriter: GraphRewriter, targets: Sequence[object], appended_ops: Sequence[OpSchema] = ()
) -> Iterator[tuple[fx.Node, fx.Node, Any]]:
    """Yield (node, matmul, other operand) for each binary call that is the only user of a fused op with a matmul.

    Args:
        rewriter: Provides the graph.
        targets: The binary operators to match. The other operand is a node or a number.
        appended_ops: The ops that a kernel must be able to run after those of the fused op. If there are none, the
            matmul must be its last op.
    """
    for node in rewriter.visit_nodes(*targets):
        if len(node.args) != 2 or node.args[0] is node.args[1] or node.kwargs or node.meta.get(HAS_FLOAT32_RESULT_KEY):
            continue
        for operand, other_operand in (node.args[::-1], node.args):
            if node._erased:  # The caller fused the previous match, which may have erased `operand` too.
                break
            if not isinstance(operand, fx.Node) or not (ops := get_ops(matmul := skip_reshapes(operand))):
                continue
            if (
                ((*ops, *appended_ops) in PATTERNS_BY_SEQUENCE if appended_ops else ops[-1] in MATMUL_SCHEMAS)
                and rewriter.find_single_user(matmul) is node
                and rewriter.is_batch_first(matmul)
                and rewriter.get_shape(operand) == rewriter.get_shape(node)
            ):
                yield node, matmul, other_operand


def replace_with_fused_op(
    rewriter: GraphRewriter,
    node: fx.Node,
    source_node: fx.Node,
    epilogue_ops: list[OpSchema],
    operands: dict[str, Any],
    attributes: Mapping[str, Any] | None = None,
) -> None:
    """Replace `node` with a copy of a fused op that has a longer epilogue or other operands.

    Args:
        rewriter: Provides the graph and the insertion point.
        node: The node to replace.
        source_node: The fused node that provides the ops, the attributes and the layer name.
        epilogue_ops: The ops to append.
        operands: The operands to add to those of `source_node`, or to substitute for them.
        attributes: The attributes of `epilogue_ops`.
    """
    operands = get_operands(source_node) | operands
    fused_node = rewriter.insert_fused_op(
        [*get_ops(source_node), *epilogue_ops], operands, {**source_node.kwargs, **(attributes or {})}, source_node
    )
    rewriter.replace_node(node, rewriter.insert_reshape(fused_node, rewriter.get_shape(node)))
