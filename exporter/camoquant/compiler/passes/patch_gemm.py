"""Fusion of a patch quantizer into its GEMM, whose thread block clusters split each patch by tokens."""

import math

from torch import fx

from camoquant.compiler.fusion_pass import define_fusion_pass
from camoquant.compiler.kernel_limits import H100_SM_COUNT, can_merge_nodes
from camoquant.compiler.quantizer_queries import (
    get_matmul_users,
    has_order_statistics,
    is_on_fast_path,
    is_patch_quantizer,
)
from camoquant.compiler.rewriter import EXAMPLE_BATCH_SIZES, GraphRewriter, get_fused_attributes, get_ops
from camoquant.ir.half_precision import KEEPS_FLOAT32_KEY
from camoquant.ir.operands import get_input
from camoquant.ir.schemas.constants import (
    FAST_PATH_GROUP_LANES,
    MAX_CLUSTER_SIZE,
    MAX_PATCH_GEMM_BLOCKS_PER_SM,
    MMA_M,
    WARP_SIZE,
    WEIGHT_TILE_K,
)
from camoquant.ir.schemas.operators.low_bit_matmul import GEMM
from camoquant.ir.schemas.operators.row_maps import GATHER_ROWS

MAX_COLUMN_COUNT = 384
"""The output channels whose 8-bit weight rings fit in the shared memory of one block."""


@define_fusion_pass(is_fp16_only=True)
def fuse_patch_gemm(rewriter: GraphRewriter) -> None:
    """Fuse each patch quantizer in the graph of `rewriter` into the GEMM that is its only user, if that has few rows.

    Before: Norm_GatherRows_<quantizer> -> LowBitGemm
    After:  Norm_GatherRows_<quantizer>_LowBitGemm
    """
    for quantizer in rewriter.visit_nodes(GATHER_ROWS):
        users = get_matmul_users(quantizer) if is_patch_quantizer(quantizer) else []
        if len(users) != 1 or get_ops(gemm := users[0]) != (GEMM,) or gemm.meta.get(KEEPS_FLOAT32_KEY):
            continue
        if can_merge_nodes(rewriter, quantizer, gemm) and _is_single_launch(rewriter, quantizer, gemm):
            rewriter.merge_nodes(quantizer, gemm)


def _is_single_launch(rewriter: GraphRewriter, quantizer: fx.Node, gemm: fx.Node) -> bool:
    """Return whether patch_gemm.cu would run `quantizer` and `gemm` as one kernel at batch size 1."""
    token_channel_count = rewriter.get_shape(get_input(quantizer))[-1]
    *row_shape, column_count = rewriter.get_meta_value(gemm).shape
    tokens_per_row = get_fused_attributes(quantizer)["segments"]
    tokens_per_block = max(tokens_per_row // MAX_CLUSTER_SIZE, 2 if token_channel_count % WEIGHT_TILE_K else 1)
    block_count = math.ceil(math.prod(row_shape) / EXAMPLE_BATCH_SIZES[0] / MMA_M) * tokens_per_row // tokens_per_block
    return (
        is_on_fast_path(quantizer, tokens_per_block * token_channel_count)
        and not has_order_statistics(quantizer)
        and tokens_per_block <= min(tokens_per_row // 2, WARP_SIZE // FAST_PATH_GROUP_LANES)
        and block_count <= MAX_PATCH_GEMM_BLOCKS_PER_SM * H100_SM_COUNT
        and column_count <= MAX_COLUMN_COUNT
    )
