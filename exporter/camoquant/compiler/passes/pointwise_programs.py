"""Lowering of connected pointwise nodes to pointwise programs."""

from collections.abc import Callable, Iterator

import torch
from torch import fx

from camoquant.compiler.epilogue_matching import find_infinite_nodes
from camoquant.compiler.function_matching import FUNCTION_RULES, list_tensor_operands
from camoquant.compiler.fusion_pass import define_fusion_pass
from camoquant.compiler.pointwise.operands import ProgramOperand
from camoquant.compiler.pointwise.programs import PROGRAM_RANK, Program, match_program
from camoquant.compiler.rewriter import GraphRewriter, get_ops, skip_reshapes
from camoquant.ir.half_precision import KEEPS_FLOAT32_KEY, infer_float16_meta_values
from camoquant.ir.operands import get_input
from camoquant.ir.schemas.constants import MAX_CHANNEL_COUNT

aten = torch.ops.aten
MAX_REGION_NODE_COUNT = 16
"""Bounds the search, which evaluates a region once for each of its nodes."""


@define_fusion_pass(is_fp16_only=True)
def lower_pointwise_programs(rewriter: GraphRewriter) -> None:
    """Lower each region of FP16 pointwise nodes in the graph of `rewriter` that adjoins a fused op.

        Before: sums, products and activation functions, such as x * sigmoid(gate) + residual
        After:  Pointwise2(...) or Pointwise4(...)

    A region with more than four operands becomes several programs. A region between standard nodes is unchanged,
    because the runtime can fuse it with them.
    """
    if not (candidates := list(rewriter.visit_nodes(*FUNCTION_RULES))):
        return
    float16_meta_values, infinite_nodes = infer_float16_meta_values(rewriter.graph), find_infinite_nodes(rewriter)

    def is_lowerable(node: fx.Node) -> bool:
        if node.target not in (*FUNCTION_RULES, aten.reshape.default) or node.meta.get(KEEPS_FLOAT32_KEY):
            return False
        operands = list_tensor_operands(rewriter, node)
        return (
            getattr(float16_meta_values[node], "dtype", None) == torch.float16
            and all(getattr(rewriter.get_meta_value(x), "dtype", None) == torch.float32 for x in (node, *operands))
            and infinite_nodes.isdisjoint((node, *node.all_input_nodes))
        )

    for node in reversed(candidates):
        if node._erased or not is_lowerable(node) or not _has_supported_shape(rewriter, node):
            continue
        region = _collect_region(rewriter, node, is_lowerable)
        programs = (match_program(rewriter, region[start:]) for start in range(len(region)))
        if (program := next(filter(None, programs), None)) and _should_lower_program(program, node):
            rewriter.insertion_point = node
            rewriter.replace_node(
                node, rewriter.insert_reshape(_insert_program(rewriter, program), rewriter.get_shape(node))
            )


def _has_supported_shape(rewriter: GraphRewriter, node: fx.Node) -> bool:
    shape = rewriter.get_shape(node)
    return 2 <= len(shape) <= PROGRAM_RANK and 0 not in shape and rewriter.is_batch_first(node)


def _collect_region(rewriter: GraphRewriter, root: fx.Node, is_lowerable: Callable[[fx.Node], bool]) -> list[fx.Node]:
    """Return `root` and the nodes that only it depends on, in topological order. Each suffix has that property too."""
    region, pending_nodes = [root], set(list_tensor_operands(rewriter, root))
    while pending_nodes and len(region) < MAX_REGION_NODE_COUNT:
        pending_nodes.remove(node := max(pending_nodes))
        if node.users.keys() <= set(region) and is_lowerable(node):
            region.append(node)
            pending_nodes.update(list_tensor_operands(rewriter, node))
    return region[::-1]


def _should_lower_program(program: Program, root: fx.Node) -> bool:
    """Return whether the kernels can run `program`, and a fused op reads its result or writes a full operand.

    With several operations, the fused op may also write the tensor that a full operand is a slice of.
    """
    full_shape = program.operands[0].sliced_shape
    sources = [skip_reshapes(operand.node) for operand in program.operands if operand.sliced_shape == full_shape]
    if len(program.operands) > 2:
        sources = [skip_reshapes(get_input(x)) if x.target == aten.slice.Tensor else x for x in sources]
    is_within_limits = all(operand.shape[-1] <= MAX_CHANNEL_COUNT for operand in program.operands)
    return is_within_limits and any(map(get_ops, (*sources, *_iterate_users(root))))


def _iterate_users(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _iterate_users(user) if user.target == aten.reshape.default else [user]


def _insert_program(rewriter: GraphRewriter, program: Program) -> fx.Node:
    def insert_operand(operand: ProgramOperand) -> fx.Node:
        constant = rewriter.graph.get_constant(operand.node)
        if constant is not None:
            return rewriter.insert_constant(constant.reshape(operand.shape))
        return rewriter.insert_reshape(operand.node, operand.shape)

    nodes = list(map(insert_operand, program.operands))
    nodes += nodes[:1] * (len(program.op.operands) - len(nodes))
    return rewriter.insert_fused_op(
        [program.op], dict(zip(program.op.operand_names, nodes, strict=True)), program.attributes
    )
