"""Lowering of the sampling step of deformable convolutions to the DeformablePatches op."""

import torch

from camoquant.compiler.epilogue_matching import find_infinite_nodes
from camoquant.compiler.feature_maps import is_feature_map
from camoquant.compiler.fusion_pass import define_fusion_pass
from camoquant.compiler.kernel_limits import is_supported_by_kernel
from camoquant.compiler.rewriter import GraphRewriter
from camoquant.compiler.sampling_grids import match_tap_grid
from camoquant.compiler.strided_views import NCHW_TO_NHWC
from camoquant.ir.operands import get_node_arguments
from camoquant.ir.schemas.operators.deformable import DEFORMABLE_PATCHES

aten = torch.ops.aten


@define_fusion_pass(is_fp16_only=True)
def lower_deformable_sampling(rewriter: GraphRewriter) -> None:
    """Lower each bilinear grid sampling in the graph of `rewriter` whose grid holds displaced filter taps.

        Before: grid_sampler_2d(x, normalize(tap positions + rearrange(offsets)))
        After:  rearrange(DeformablePatches(to_nhwc(x), offsets))

    The rearrangement cancels with the one that gathers the patches for the GEMM. The offsets are displacements, so
    unlike the coordinates they are accurate in FP16.
    """
    for node in rewriter.visit_nodes(aten.grid_sampler_2d.default):
        arguments = get_node_arguments(node)
        source, grid = arguments["input"], arguments["grid"]
        is_bilinear_with_zeros = arguments["interpolation_mode"] == arguments["padding_mode"] == 0
        if not is_bilinear_with_zeros or not is_feature_map(rewriter, source) or node in find_infinite_nodes(rewriter):
            continue
        _, channel_count, *input_size = rewriter.get_shape(source)
        taps = match_tap_grid(rewriter, grid, input_size, align_corners=arguments["align_corners"])
        if not taps or not is_supported_by_kernel(
            [DEFORMABLE_PATCHES], taps.geometry, [-1, *input_size, channel_count]
        ):
            continue
        offsets = taps.offsets
        if taps.is_channels_first:
            offsets = rewriter.insert_call(aten.permute.default, offsets, NCHW_TO_NHWC)
        operands = {"x": rewriter.insert_call(aten.permute.default, source, NCHW_TO_NHWC), "tap_offsets": offsets}
        patches = rewriter.insert_fused_op([DEFORMABLE_PATCHES], operands, taps.geometry)
        tap_shape = [*rewriter.get_shape(patches)[:3], *taps.geometry["kernel_shape"], channel_count]
        result = rewriter.insert_call(
            aten.permute.default, rewriter.insert_reshape(patches, tap_shape), [0, 5, 1, 3, 2, 4]
        )
        rewriter.replace_node(node, rewriter.insert_reshape(result, rewriter.get_shape(node)))
