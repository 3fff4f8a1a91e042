"""Fusion of a quantizer with the fused op before it, which reshapes may separate from it."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from camoquant.compiler.kernel_limits import is_supported_by_kernel
from camoquant.compiler.passes.norms import match_layer_norm
from camoquant.compiler.quantizer_queries import get_matmul_users, is_token_local
from camoquant.compiler.rewriter import (
    GraphRewriter,
    get_external_operands,
    get_operands,
    get_ops,
    has_any_op,
    skip_reshapes,
)
from camoquant.ir.operands import get_input
from camoquant.ir.ops.fused_op import ACTIVATION_OPERAND_NAMES, QUANTIZED_OPERAND_NAMES
from camoquant.ir.schemas.op_schema import OpSchema
from camoquant.ir.schemas.operators.float_ops import NORM
from camoquant.ir.schemas.operators.low_bit_matmul import GEMM


def try_fuse_quantizer_prologue(rewriter: GraphRewriter, quantizer: fx.Node, prologue_ops: Sequence[OpSchema]) -> None:
    """Fuse `quantizer` into the node that computes its input, if that contains any of `prologue_ops`.

        Before: op -> [reshape] -> [layer_norm -> [reshape]] -> quantizer -> matmul
        After:  <op>_[Norm_]<quantizer> -> matmul -> [reshape]

    The graph of `rewriter` is unchanged if no kernel runs that sequence, if an intermediate result has another user, or
    if the reshape cannot move after the matmuls.
    """
    input_node, matmuls = skip_reshapes(get_input(quantizer)), get_matmul_users(quantizer)
    has_norm = input_node.target == torch.ops.aten.layer_norm.default
    source_node = skip_reshapes(get_input(input_node)) if has_norm else input_node
    if (
        not has_any_op(source_node, *prologue_ops)
        or rewriter.find_single_user(input_node) is not quantizer
        or (has_norm and rewriter.find_single_user(source_node) is not input_node)
    ):
        return
    source_shape = rewriter.get_shape(source_node)
    is_reshaped = rewriter.get_shape(get_input(quantizer)) != source_shape
    is_reshape_movable = is_token_local(quantizer) and all(
        is_row_wise_gemm(matmul) and rewriter.is_batch_first(matmul) for matmul in matmuls
    )
    norm_match = match_layer_norm(rewriter, input_node, source_shape) if has_norm else ({}, {})
    if norm_match is None or (is_reshaped and not is_reshape_movable):
        return
    norm_operands, norm_attributes = norm_match
    ops = [*get_ops(source_node), *[NORM] * has_norm, *get_ops(quantizer)]
    attributes = {**source_node.kwargs, **norm_attributes, **quantizer.kwargs}
    if not is_supported_by_kernel(ops, attributes, rewriter.get_shape(get_input(source_node))):
        return
    operands = norm_operands | get_operands(source_node) | get_external_operands(quantizer)
    fused_node = rewriter.insert_fused_op(ops, operands, attributes, quantizer)
    if is_reshaped:
        reconnect_matmuls(rewriter, matmuls, fused_node, source_shape)
    else:
        rewriter.replace_node(quantizer, fused_node)


def is_row_wise_gemm(matmul: Any) -> bool:
    """Return whether `matmul` is a GEMM with a float result that does not depend on the shape of its leading axes."""
    activation_names = ACTIVATION_OPERAND_NAMES.intersection(get_external_operands(matmul))
    return GEMM in get_ops(matmul) and activation_names <= {"residual"} and not matmul.target.has_quantized_output


def reconnect_matmuls(
    rewriter: GraphRewriter, matmuls: Sequence[fx.Node], fused_node: fx.Node, source_shape: Sequence[int]
) -> None:
    """Let GEMMs read a quantizer with other leading axes, and reshape their results to the previous shapes.

    Args:
        rewriter: Provides the graph and the insertion point, which must follow `fused_node`.
        matmuls: Nodes for which `is_row_wise_gemm` holds.
        fused_node: The new quantizer.
        source_shape: The shape of the tensor that `fused_node` quantizes.
    """
    quantizer_outputs = {
        name: rewriter.insert_call(operator.getitem, fused_node, index)
        for index, name in enumerate(QUANTIZED_OPERAND_NAMES)
    }
    for matmul in matmuls:
        rewriter.insertion_point = matmul
        shape, matmul_operands = rewriter.get_shape(matmul), get_operands(matmul) | quantizer_outputs
        if "residual" in matmul_operands:
            matmul_operands["residual"] = rewriter.insert_reshape(
                matmul_operands["residual"], [*source_shape[:-1], shape[-1]]
            )
        result = rewriter.insert_fused_op(get_ops(matmul), matmul_operands, matmul.kwargs)
        rewriter.replace_node(matmul, rewriter.insert_reshape(result, shape))
