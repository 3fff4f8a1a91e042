"""Hoisting of a permutation or selection of rows from after a GEMM to before its quantizer."""

import dataclasses
import operator

from torch import fx

from camoquant.compiler.fusion_pass import check_quantizers_are_separate, define_fusion_pass, forbid_ops
from camoquant.compiler.kernel_limits import is_supported_by_kernel
from camoquant.compiler.quantizer_queries import get_matmul_users, is_token_local
from camoquant.compiler.rewriter import GraphRewriter, get_operands, get_ops, has_any_op
from camoquant.compiler.row_maps.movement_ops import is_image_local_movement, list_data_inputs
from camoquant.compiler.row_maps.table import RowMap
from camoquant.compiler.row_maps.tracing import trace_row_map
from camoquant.ir.half_precision import KEEPS_FLOAT32_KEY
from camoquant.ir.operands import get_input
from camoquant.ir.ops import get_quantizer_node
from camoquant.ir.ops.fused_op import QUANTIZED_OPERAND_NAMES
from camoquant.ir.schemas.operators.float_ops import NORM
from camoquant.ir.schemas.operators.low_bit_matmul import GEMM
from camoquant.ir.schemas.operators.row_maps import GATHER_ROWS
from camoquant.ir.schemas.registry import PER_TOKEN_QUANTIZER_SCHEMAS


@define_fusion_pass(preconditions=[forbid_ops(NORM), check_quantizers_are_separate])
def hoist_row_maps(rewriter: GraphRewriter) -> None:
    """Move each map of whole rows in the graph of `rewriter` above the per-token layer that precedes it.

        Before: x -> quantizer -> LowBitGemm -> movement ops
        After:  x -> GatherRows -> quantizer -> LowBitGemm -> [reshape]

    `fuse_row_maps` then makes the map a prologue, and the ops after it can join the GEMM's epilogue. The map is not
    composed with one before the quantizer, because `validate` reads the order of the GEMM's rows from its table.
    """
    for gemm in rewriter.visit_nodes(GEMM):
        quantizer = get_quantizer_node(gemm)
        if (
            get_ops(gemm) != (GEMM,)
            or len(get_ops(quantizer)) != 1
            or quantizer.meta.get(KEEPS_FLOAT32_KEY)
            or get_matmul_users(quantizer) != [gemm]
            or not is_token_local(quantizer)
            or not (output_map := find_output_map(rewriter, gemm))
        ):
            continue
        row_map = dataclasses.replace(
            output_map, sources=[get_input(quantizer)], segment_size=rewriter.get_shape(get_input(quantizer))[-1]
        )
        attributes = row_map.attributes
        if not is_supported_by_kernel([GATHER_ROWS], attributes, row_map.input_shape):
            continue
        rewriter.insertion_point = result = row_map.nodes[-1]
        rows = rewriter.insert_fused_op([GATHER_ROWS], row_map.insert_operands(rewriter), attributes, quantizer)
        codes = rewriter.insert_fused_op(
            get_ops(quantizer), get_operands(quantizer) | {"x": rows}, quantizer.kwargs, quantizer
        )
        operands = get_operands(gemm) | {
            name: rewriter.insert_call(operator.getitem, codes, index)
            for index, name in enumerate(QUANTIZED_OPERAND_NAMES)
        }
        hoisted_gemm = rewriter.insert_fused_op([GEMM], operands, gemm.kwargs, gemm)
        rewriter.replace_node(result, rewriter.insert_reshape(hoisted_gemm, rewriter.get_shape(result)))


def find_output_map(rewriter: GraphRewriter, gemm: fx.Node) -> RowMap | None:
    """Return the longest map that is the only user of `gemm`, and whose rows are at most as many rows of `gemm`."""
    chain, channel_count = [gemm], rewriter.get_shape(gemm)[-1]
    while len(chain[-1].users) == 1:
        [user] = chain[-1].users
        if not is_image_local_movement(rewriter, user) or len(list_data_inputs(user)) > 1:
            break
        chain.append(user)
    if any(has_any_op(user, *PER_TOKEN_QUANTIZER_SCHEMAS) for user in chain[-1].users):
        return None  # That quantizer reads through the map at no cost.
    for result in reversed(chain[1:]):
        if rewriter.get_shape(result)[-1] != channel_count or not (row_map := trace_row_map(rewriter, result)):
            continue
        if (
            list(row_map.sources) == [gemm]
            and row_map.segment_size == channel_count
            and row_map.entries.numel() <= row_map.source_segment_counts[0]
            and row_map.entries.min() >= 0
        ):
            return row_map
    return None
