"""Fusion of a GEMM into the depthwise convolution that reads its result, which then never reaches memory."""

import math
from typing import Any

from torch import fx

from camoquant.compiler.fusion_pass import define_fusion_pass
from camoquant.compiler.kernel_limits import H100_SM_COUNT, is_supported_by_kernel
from camoquant.compiler.quantizer_queries import has_fast_path_groups, is_on_fast_path
from camoquant.compiler.rewriter import (
    GraphRewriter,
    get_external_operands,
    get_fused_attributes,
    get_operands,
    get_ops,
    skip_reshapes,
)
from camoquant.ir.half_precision import KEEPS_FLOAT32_KEY
from camoquant.ir.operands import get_input
from camoquant.ir.schemas.constants import (
    BALANCED_GROUP_SIZE,
    DEPTHWISE_TILE_SIZE,
    MAX_GEMM_DEPTHWISE_CHANNEL_COUNT,
    MAX_TILE_PADDING_PERCENT,
    SATURATING_WARPS_PER_SM,
)
from camoquant.ir.schemas.op_schema import OpSchema
from camoquant.ir.schemas.operators.float_ops import DEPTHWISE
from camoquant.ir.schemas.operators.low_bit_matmul import GEMM
from camoquant.ir.schemas.operators.output_quantizers import OUTPUT_QUANTIZERS_BY_BASE, add_output_prefix


@define_fusion_pass(is_fp16_only=True)
def fuse_gemm_depthwise(rewriter: GraphRewriter) -> None:
    """Fuse each 3 × 3 depthwise convolution in the graph of `rewriter` with the GEMM whose result only it reads.

    Before: [Norm_]<quantizer>_LowBitGemm[_<function>] -> [reshape] -> Depthwise[_<function>_<quantizer>]
    After:  [reshape] -> [Norm_]<quantizer>_LowBitGemm[_<function>]_Depthwise[_<function>_Output<quantizer>]
    """
    for node in rewriter.visit_nodes(DEPTHWISE):
        gemm = skip_reshapes(get_input(node))
        if GEMM not in get_ops(gemm) or gemm.meta.get(KEEPS_FLOAT32_KEY) or rewriter.find_single_user(gemm) is not node:
            continue
        filter_ops, filter_tables, filter_attributes = _rename_quantizer(node)
        ops, attributes = (*get_ops(gemm), *filter_ops), {**gemm.kwargs, **filter_attributes}
        input_shape = [*rewriter.get_shape(get_input(node))[:-1], get_fused_attributes(gemm)["channels"]]
        if (
            gemm.kwargs.items() <= attributes.items()  # Two activation functions share their attributes.
            and is_supported_by_kernel(ops, attributes, input_shape)
            and _is_single_launch(rewriter, gemm, node)
        ):
            operands = get_operands(gemm) | filter_tables | {"x": rewriter.insert_reshape(get_input(gemm), input_shape)}
            rewriter.replace_node(node, rewriter.insert_fused_op(ops, operands, attributes, gemm))


def _rename_quantizer(node: fx.Node) -> tuple[tuple[OpSchema, ...], dict[str, Any], dict[str, Any]]:
    """Return the ops, tables and attributes of `node`, with an output quantizer in place of a final quantizer."""
    ops, tables, attributes = get_ops(node), get_external_operands(node), get_fused_attributes(node)
    if (quantizer := ops[-1]) not in OUTPUT_QUANTIZERS_BY_BASE:
        return ops, tables, attributes
    output_tables = add_output_prefix({name: tables.pop(name) for name in quantizer.operand_names[1:]})
    output_attributes = add_output_prefix({name: attributes.pop(name) for name in quantizer.attribute_names})
    return (*ops[:-1], OUTPUT_QUANTIZERS_BY_BASE[quantizer]), tables | output_tables, attributes | output_attributes


def _is_single_launch(rewriter: GraphRewriter, gemm: fx.Node, depthwise: fx.Node) -> bool:
    """Return whether gemm_depthwise.cu would run the nodes `gemm` and `depthwise` as one kernel at batch size 1."""
    has_quantizer, attributes = get_ops(depthwise)[-1].is_quantizer, get_fused_attributes(depthwise)
    channel_count = attributes["channels" if has_quantizer else "maps"]
    if (
        not is_on_fast_path(gemm, get_fused_attributes(gemm)["channels"])
        or (has_quantizer and not has_fast_path_groups(depthwise))
        or channel_count % BALANCED_GROUP_SIZE
        or channel_count > MAX_GEMM_DEPTHWISE_CHANNEL_COUNT
        or (shape := rewriter.get_image_shape(get_input(depthwise))) is None
    ):
        return False
    map_count, height, width, _ = shape
    tiles_per_map = math.ceil(height / DEPTHWISE_TILE_SIZE) * math.ceil(width / DEPTHWISE_TILE_SIZE)
    warp_count = map_count * tiles_per_map * channel_count // BALANCED_GROUP_SIZE
    is_padding_small = 100 * tiles_per_map * DEPTHWISE_TILE_SIZE**2 <= (100 + MAX_TILE_PADDING_PERCENT) * height * width
    return is_padding_small or warp_count <= SATURATING_WARPS_PER_SM * H100_SM_COUNT
