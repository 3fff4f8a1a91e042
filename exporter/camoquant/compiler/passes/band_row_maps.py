"""Fusion of row maps into band layers.

A row map acts within one image, but a band layer sees each window as a separate feature map. These passes therefore
stack the windows of an image vertically, which changes no tile and no address.
"""

import operator

from torch import fx

from camoquant.compiler.fusion_pass import check_quantizers_are_separate, define_fusion_pass, forbid_ops
from camoquant.compiler.kernel_limits import is_supported_by_kernel
from camoquant.compiler.passes.hoist_row_maps import find_output_map
from camoquant.compiler.quantizer_prologues import reconnect_matmuls
from camoquant.compiler.quantizer_queries import get_matmul_users
from camoquant.compiler.rewriter import GraphRewriter, get_external_operands, get_operands, get_ops, skip_reshapes
from camoquant.ir.half_precision import KEEPS_FLOAT32_KEY
from camoquant.ir.operands import get_input
from camoquant.ir.ops import get_quantizer_node
from camoquant.ir.ops.fused_op import QUANTIZED_OPERAND_NAMES
from camoquant.ir.schemas.fusion_patterns import PATTERNS_BY_SEQUENCE
from camoquant.ir.schemas.operators.bands import BAND_GEMM, DCT_BAND_QUANTIZER
from camoquant.ir.schemas.operators.float_ops import NORM
from camoquant.ir.schemas.operators.row_maps import GATHER_ROWS
from camoquant.ir.schemas.operators.scatter_rows import SCATTER_ROWS


@define_fusion_pass(preconditions=[forbid_ops(NORM), check_quantizers_are_separate])
def fuse_band_scatters(rewriter: GraphRewriter) -> None:
    """Fuse each permutation of whole rows in the graph of `rewriter` into the band GEMM that precedes it.

        Before: DctBandQuantize -> LowBitBandGemm -> movement ops
        After:  [reshape] -> DctBandQuantize -> LowBitBandGemm_ScatterRows -> [reshape]

    A band layer mixes rows, so `hoist_row_maps` cannot move the permutation. A residual can then join the epilogue.
    """
    for gemm in rewriter.visit_nodes(BAND_GEMM):
        quantizer = get_quantizer_node(gemm)
        if (
            get_ops(quantizer) + get_ops(gemm) != (DCT_BAND_QUANTIZER, BAND_GEMM)
            or quantizer.meta.get(KEEPS_FLOAT32_KEY)
            or get_matmul_users(quantizer) != [gemm]
            or not (shape := _get_stacked_shape(rewriter, get_input(quantizer)))
            or not (row_map := find_output_map(rewriter, gemm))
            or len(row_map.entries.unique()) != row_map.source_segment_counts[0]
        ):
            continue
        rewriter.insertion_point = result = row_map.nodes[-1]
        operands = get_operands(quantizer) | {"x": rewriter.insert_reshape(get_input(quantizer), shape)}
        codes = rewriter.insert_fused_op([DCT_BAND_QUANTIZER], operands, quantizer.kwargs, quantizer)
        operands = get_operands(gemm) | {
            name: rewriter.insert_call(operator.getitem, codes, index)
            for index, name in enumerate(QUANTIZED_OPERAND_NAMES)
        }
        operands["row_destinations"] = row_map.entries.flatten().argsort().int()
        fused_node = rewriter.insert_fused_op([BAND_GEMM, SCATTER_ROWS], operands, gemm.kwargs, gemm)
        rewriter.replace_node(result, rewriter.insert_reshape(fused_node, rewriter.get_shape(result)))


@define_fusion_pass(is_fp16_only=True, preconditions=[check_quantizers_are_separate])
def fuse_band_gathers(rewriter: GraphRewriter) -> None:
    """Fuse each separate GatherRows node in the graph of `rewriter` into the band quantizer that is its only user.

    Before: [Norm_]GatherRows[_Norm] -> [reshape] -> [Norm_]DctBandQuantize -> matmul
    After:  [Norm_]GatherRows_[Norm_]DctBandQuantize -> matmul -> [reshape]
    """
    for node in rewriter.visit_nodes(DCT_BAND_QUANTIZER):
        source = skip_reshapes(get_input(node))
        ops = get_ops(source) + get_ops(node)
        if (
            GATHER_ROWS not in get_ops(source)
            or ops not in PATTERNS_BY_SEQUENCE
            or rewriter.find_single_user(source) is not node
            or not (shape := _get_stacked_shape(rewriter, get_input(node)))
        ):
            continue
        attributes = {**source.kwargs, **node.kwargs, "grid": shape[1:3]}
        if is_supported_by_kernel(ops, attributes, rewriter.get_shape(get_input(source))):
            fused_node = rewriter.insert_fused_op(ops, get_operands(source) | get_external_operands(node), attributes)
            reconnect_matmuls(rewriter, get_matmul_users(node), fused_node, shape)


def _get_stacked_shape(rewriter: GraphRewriter, feature_maps: fx.Node) -> list[int] | None:
    """Return the shape of `feature_maps` with those of one image stacked, or None if images are not the first axis."""
    if (image_shape := rewriter.get_image_shape(feature_maps)) is None:
        return None
    window_count, height, width, channel_count = image_shape
    return [-1, window_count * height, width, channel_count]
