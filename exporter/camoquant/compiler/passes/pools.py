"""Lowering of pooling operators and spatial reductions to channels-last ops."""

import math
import operator
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import fx

from camoquant.compiler.feature_maps import absorb_padding, expand_to_pair, is_feature_map, try_lower_feature_map_op
from camoquant.compiler.fusion_pass import define_fusion_pass
from camoquant.compiler.kernel_limits import is_supported_by_kernel
from camoquant.compiler.rewriter import GraphRewriter, is_permute
from camoquant.compiler.strided_views import NCHW_TO_NHWC, NHWC_TO_NCHW
from camoquant.ir.allowlist import DATA_MOVEMENT_OPS, POINTWISE_OPS, WIDE_RANGE_OPS
from camoquant.ir.half_precision import COMPARISON_OPS, SELECTION_OPS
from camoquant.ir.operands import get_input, get_node_arguments
from camoquant.ir.schemas.constants import VECTOR_SIZE
from camoquant.ir.schemas.op_schema import OpSchema
from camoquant.ir.schemas.operators.pools import ADAPTIVE_MEAN, WINDOW_MAX, WINDOW_MEAN

aten = torch.ops.aten
ARITHMETIC_OPS = POINTWISE_OPS | WIDE_RANGE_OPS
MIN_CHANNEL_COUNT = VECTOR_SIZE
"""The kernels vectorize over channels, so a mask or an image is faster in the runtime's own pooling."""
MAX_GLOBAL_PIXEL_COUNT = 128 * 128
"""A few thread blocks read all pixels of a global pool, so a larger feature map is first reduced to one column."""


@define_fusion_pass(is_fp16_only=True)
def lower_pools(rewriter: GraphRewriter) -> None:
    """Lower each supported pooling operator in the graph of `rewriter`.

    Before: max_pool2d([pad](x)), avg_pool2d([pad](x)) or adaptive_avg_pool2d(x)
    After:  to_nchw(op(to_nhwc(x))), where op is WindowMax, WindowMean or AdaptiveMean
    """
    for node in rewriter.visit_nodes(
        aten.max_pool2d.default, aten.avg_pool2d.default, aten.adaptive_avg_pool2d.default
    ):
        if not is_feature_map(rewriter, node) or rewriter.get_shape(node)[1] < MIN_CHANNEL_COUNT:
            continue
        if node.target == aten.adaptive_avg_pool2d.default:
            source = rewriter.insert_call(aten.permute.default, get_input(node), NCHW_TO_NHWC)
            if result := _insert_adaptive_mean(rewriter, source, rewriter.get_shape(node)[2:]):
                rewriter.replace_node(node, rewriter.insert_call(aten.permute.default, result, NHWC_TO_NCHW))
        elif node.target == aten.avg_pool2d.default:
            _lower_average_pool(rewriter, node)
        # A compared maximum has the precision of its input, which may be FP32.
        elif COMPARISON_OPS.isdisjoint(_iterate_consumer_targets(node)):
            geometry = _get_window_geometry(rewriter, node)
            source, pads = absorb_padding(get_input(node), geometry["pads"], -math.inf)
            try_lower_feature_map_op(rewriter, node, source, WINDOW_MAX, geometry | {"pads": pads})


@define_fusion_pass(is_fp16_only=True)
def lower_spatial_reductions(rewriter: GraphRewriter) -> None:
    """Lower each mean or maximum over the pixels of channels-last data in the graph of `rewriter`.

        Before: reduce(to_nchw(x), height and/or width), or reduce(x, all axes between the batch and the channels)
        After:  AdaptiveMean(x) or WindowMax(x), in the shape of the result

    A mean that feeds arithmetic is unchanged: it keeps that arithmetic in FP32, as a decomposed normalization needs.
    """
    for node in rewriter.visit_nodes(aten.mean.dim, aten.amax.default):
        source, dims, is_mean = get_input(node), get_node_arguments(node)["dim"], node.target == aten.mean.dim
        shape, float32_consumers = rewriter.get_shape(source), ARITHMETIC_OPS if is_mean else COMPARISON_OPS
        if (
            len(shape) not in (3, 4)
            or not dims
            or {rewriter.get_meta_value(value).dtype for value in (source, node)} != {torch.float32}
            or not rewriter.is_batch_first(source)
            or not float32_consumers.isdisjoint(_iterate_consumer_targets(node))
        ):
            continue
        axes, insert_pool = {axis % len(shape) for axis in dims}, _insert_adaptive_mean if is_mean else _insert_maximum
        if is_permute(source, NHWC_TO_NCHW) and axes <= {2, 3} and shape[1] >= MIN_CHANNEL_COUNT:
            output_size = [1 if axis in axes else shape[axis] for axis in (2, 3)]
            if result := insert_pool(rewriter, get_input(source), output_size):
                result = rewriter.insert_call(aten.permute.default, result, NHWC_TO_NCHW)
        elif axes == set(range(1, len(shape) - 1)) and shape[-1] >= MIN_CHANNEL_COUNT:
            feature_map = source if len(shape) == 4 else rewriter.insert_reshape(source, [*shape[:2], 1, shape[2]])
            result = insert_pool(rewriter, feature_map, [1, 1])
        else:
            continue
        if result:
            rewriter.replace_node(node, rewriter.insert_reshape(result, rewriter.get_shape(node)))


def _lower_average_pool(rewriter: GraphRewriter, node: fx.Node) -> None:
    arguments, geometry = get_node_arguments(node), _get_window_geometry(rewriter, node)
    if arguments["divisor_override"] is not None:
        return
    del geometry["dilations"]
    counted_pads = expand_to_pair(arguments["padding"]) * 2 if arguments["count_include_pad"] else [0] * 4
    source, pads = absorb_padding(get_input(node), geometry["pads"], 0)
    merged_attributes = {"pads": pads, "counted_pads": absorb_padding(get_input(node), counted_pads, 0)[1]}
    if not try_lower_feature_map_op(rewriter, node, source, WINDOW_MEAN, geometry | merged_attributes):
        # An explicit padding can be wider than the window.
        try_lower_feature_map_op(
            rewriter, node, get_input(node), WINDOW_MEAN, geometry | {"counted_pads": counted_pads}
        )


def _get_window_geometry(rewriter: GraphRewriter, node: fx.Node) -> dict[str, list[int]]:
    """Return the geometry attributes of the pooling `node`. Additional trailing padding replaces `ceil_mode`."""
    arguments = get_node_arguments(node)
    kernel_shape, padding = expand_to_pair(arguments["kernel_size"]), expand_to_pair(arguments["padding"])
    strides = expand_to_pair(arguments["stride"] or kernel_shape)
    dilations = expand_to_pair(arguments.get("dilation", [1]))
    input_size, output_size = rewriter.get_shape(get_input(node))[2:], rewriter.get_shape(node)[2:]
    trailing_pads = []
    for axis in range(2):
        covered_extent = (output_size[axis] - 1) * strides[axis] + (kernel_shape[axis] - 1) * dilations[axis] + 1
        trailing_pads.append(max(padding[axis], covered_extent - padding[axis] - input_size[axis]))
    return {"kernel_shape": kernel_shape, "strides": strides, "pads": padding + trailing_pads, "dilations": dilations}


def _insert_adaptive_mean(rewriter: GraphRewriter, source: fx.Node, output_size: list[int]) -> fx.Node | None:
    """Return the adaptive mean of the channels-last `source`, or None if no kernel supports `output_size`."""
    sizes = _list_stage_sizes(rewriter.get_shape(source)[1:3], output_size)
    return _insert_stages(rewriter, source, ADAPTIVE_MEAN, [{"size": size} for size in sizes[1:]])


def _insert_maximum(rewriter: GraphRewriter, source: fx.Node, output_size: list[int]) -> fx.Node | None:
    """Like `_insert_adaptive_mean`, for the maximum. Each extent of `output_size` is 1 or that of `source`."""
    geometry = {"strides": [1, 1], "pads": [0] * 4, "dilations": [1, 1]}
    stages = [
        {"kernel_shape": list(map(operator.floordiv, stage_input_size, stage_output_size)), **geometry}
        for stage_input_size, stage_output_size in pairwise(
            _list_stage_sizes(rewriter.get_shape(source)[1:3], output_size)
        )
    ]
    return _insert_stages(rewriter, source, WINDOW_MAX, stages)


def _list_stage_sizes(input_size: list[int], output_size: list[int]) -> list[list[int]]:
    """Return the feature map sizes of a pool from `input_size` to `output_size`, including both."""
    height, width = input_size
    is_two_stage = output_size == [1, 1] and width > 1 and height * width > MAX_GLOBAL_PIXEL_COUNT
    return [input_size, [height, 1], output_size] if is_two_stage else [input_size, output_size]


def _insert_stages(
    rewriter: GraphRewriter, source: fx.Node, op: OpSchema, stages: list[dict[str, list[int]]]
) -> fx.Node | None:
    """Apply `op` to `source` with each attribute set in `stages`. Returns None if no kernel supports one of them."""
    for attributes in stages:
        if not is_supported_by_kernel([op], attributes, rewriter.get_shape(source)):
            return None
        source = rewriter.insert_fused_op([op], {"x": source}, attributes)
    return source


def _iterate_consumer_targets(node: fx.Node) -> Iterator[Any]:
    """Yield the operators that read the elements of `node`, including those after a rearrangement or a selection."""
    worklist, visited_nodes = [node], {node}
    while worklist:
        for user in worklist.pop().users.keys() - visited_nodes:
            visited_nodes.add(user)
            yield user.target
            if user.target in (*DATA_MOVEMENT_OPS, *SELECTION_OPS, operator.getitem):
                worklist.append(user)
