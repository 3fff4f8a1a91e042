"""Lowering of bilinear resizes to channels-last ops, and the selection of each resize's layout."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from camoquant.compiler.feature_maps import is_feature_map, try_lower_feature_map_op
from camoquant.compiler.fusion_pass import define_fusion_pass
from camoquant.compiler.rewriter import GraphRewriter, get_ops, is_permute
from camoquant.compiler.strided_views import NCHW_TO_NHWC, NHWC_TO_NCHW
from camoquant.ir.operands import get_input, get_node_arguments
from camoquant.ir.schemas.operators.float_ops import BILINEAR
from camoquant.ir.schemas.operators.interpolate import INTERPOLATE

aten = torch.ops.aten


@define_fusion_pass(is_fp16_only=True)
def lower_bilinear_resizes(rewriter: GraphRewriter) -> None:
    """Lower each supported bilinear resize in the graph of `rewriter`.

    Before: upsample_bilinear2d(x)
    After:  to_nchw(Bilinear(to_nhwc(x))), or the same with Interpolate
    """
    for node in rewriter.visit_nodes(aten.upsample_bilinear2d.vec):
        if not is_feature_map(rewriter, node):
            continue
        arguments, source = get_node_arguments(node), get_input(node)
        input_size, output_size = rewriter.get_shape(source)[2:], rewriter.get_shape(node)[2:]
        steps = [_compute_step(arguments, axis, input_size, output_size) for axis in range(2)]
        has_default_steps = all(
            math.isclose(step * output_extent, input_extent)
            for step, input_extent, output_extent in zip(steps, input_size, output_size, strict=True)
        )
        if has_default_steps and not arguments["align_corners"]:
            try_lower_feature_map_op(rewriter, node, source, BILINEAR, {"size": output_size})
        else:
            sampling = {"row_step": steps[0], "column_step": steps[1], "align_corners": int(arguments["align_corners"])}
            try_lower_feature_map_op(rewriter, node, source, INTERPOLATE, {"size": output_size, **sampling})


def _compute_step(
    arguments: Mapping[str, Any], axis: int, input_size: Sequence[int], output_size: Sequence[int]
) -> float:
    """Return the distance in input pixels between the outputs of PyTorch's resize, along spatial `axis`."""
    input_extent, output_extent = input_size[axis], output_size[axis]
    if arguments["align_corners"]:
        return (input_extent - 1) / (output_extent - 1) if output_extent > 1 else 0.0
    if arguments["scale_factors"] and input_extent != output_extent:
        return 1 / arguments["scale_factors"][axis]
    return input_extent / output_extent


@define_fusion_pass(is_fp16_only=True)
def select_resize_layouts(rewriter: GraphRewriter) -> None:
    """Run a resize in the graph of `rewriter` on channels-first data wherever that transposes fewer elements.

        Before: to_nchw(resize(x))
        After:  reshape(resize(reshape(to_nchw(x), [batch × channels, height, width, 1])))

    The final upsampling of a network then transposes the logits at their low resolution.
    """
    for node in rewriter.visit_nodes(BILINEAR, INTERPOLATE):
        source, user = get_input(node), next(iter(node.users))
        (_, *input_size, channel_count), output_size = rewriter.get_shape(source), rewriter.get_shape(node)[1:3]
        is_input_transposed = is_permute(source, NCHW_TO_NHWC) and len(source.users) == 1
        is_output_transposed = is_permute(user, NHWC_TO_NCHW) and len(node.users) == 1
        input_saving = math.prod(input_size) * (1 if is_input_transposed else -1)
        output_saving = math.prod(output_size) * (1 if is_output_transposed else -1)
        if channel_count == 1 or input_saving + output_saving <= 0:
            continue
        source = (
            get_input(source)
            if is_input_transposed
            else rewriter.insert_call(aten.permute.default, source, NHWC_TO_NCHW)
        )
        operands = {"x": rewriter.insert_reshape(source, [-1, *input_size, 1])}
        planes = rewriter.insert_fused_op(get_ops(node), operands, node.kwargs)
        result = rewriter.insert_reshape(planes, [-1, channel_count, *output_size])
        if is_output_transposed:
            rewriter.replace_node(user, result)
        else:
            rewriter.replace_node(node, rewriter.insert_call(aten.permute.default, result, NCHW_TO_NHWC))
