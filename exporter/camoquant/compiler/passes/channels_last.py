"""Propagation of the channels-last layout between layers, so that inverse transposes become adjacent and cancel."""

import operator
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, fx

from camoquant.compiler.fusion_pass import define_fusion_pass
from camoquant.compiler.rewriter import (
    GraphRewriter,
    is_call_to,
    is_permute,
)
from camoquant.compiler.row_maps.movement_ops import RESAMPLING_OPS, is_image_local_movement
from camoquant.compiler.strided_views import NCHW_TO_NHWC, NHWC_TO_NCHW, RESHAPE_OPS, is_full_slice, resolve_view
from camoquant.ir.allowlist import POINTWISE_OPS
from camoquant.ir.graph import call_node
from camoquant.ir.operands import get_input, get_node_arguments
from camoquant.ir.schemas.constants import VECTOR_SIZE

aten = torch.ops.aten
LAYOUT_AGNOSTIC_OPS = POINTWISE_OPS - {aten.prelu.default}
AXIS_OPS = (aten.cat.default, aten.constant_pad_nd.default, aten.slice.Tensor)
REDUCTION_OPS = (aten.amax.default, aten.amin.default, aten.mean.dim, aten.sum.dim_IntList)


@define_fusion_pass()
def propagate_channels_last(rewriter: GraphRewriter) -> None:
    """Sink NHWC-to-NCHW permutes in the graph of `rewriter` below the ops that run in either layout.

        Before: to_nhwc(op(to_nchw(x)))
        After:  op(x)

    These are pointwise ops, concatenations, slices, padding, nearest upsampling and reductions over the channels.
    Splits are first rewritten as slices. Slices that keep every element are removed, and sequences of reshapes and
    permutes are canonicalized.
    """
    for node in rewriter.visit_nodes(operator.getitem):
        if is_call_to(get_input(node), aten.split_with_sizes.default):
            rewriter.replace_node(node, _convert_split_to_slice(rewriter, *node.args))
    for node in rewriter.visit_nodes():
        if is_full_slice(node):
            rewriter.replace_node(node, get_input(node))
        elif node.target in (*RESHAPE_OPS, aten.permute.default):
            rewriter.replace_node(node, _canonicalize_view(rewriter, node))
        elif _is_channel_reduction(node):
            rewriter.replace_node(node, _insert_channel_reduction(rewriter, node))
        elif _is_pixel_resampling(rewriter, node):
            rewriter.replace_node(node, _insert_pixel_selection(rewriter, node))
        elif node.target in (*LAYOUT_AGNOSTIC_OPS, *AXIS_OPS) and _should_run_channels_last(rewriter, node):
            rewriter.replace_node(
                node,
                rewriter.insert_call(aten.permute.default, _insert_channels_last_call(rewriter, node), NHWC_TO_NCHW),
            )


@define_fusion_pass()
def convert_unit_permutes(rewriter: GraphRewriter) -> None:
    """Replace each permute in the graph of `rewriter` that only moves axes of extent 1 with a reshape, which is free.

    Examples are the layout changes of a single-channel map and of a global mean.
    """
    for node in rewriter.visit_nodes(aten.permute.default):
        shape, permutation = rewriter.get_shape(node), get_node_arguments(node)["dims"]
        moved_axes = [axis % len(shape) for axis, extent in zip(permutation, shape, strict=True) if extent != 1]
        if moved_axes == sorted(moved_axes) and shape.count(-1) <= 1 and 0 not in shape:
            rewriter.replace_node(node, rewriter.insert_reshape(get_input(node), shape))


def _is_channel_reduction(node: fx.Node) -> bool:
    """Return whether `node` reduces the channels of data that is channels-last before a permute."""
    if node.target not in REDUCTION_OPS or not is_permute(get_input(node), NHWC_TO_NCHW):
        return False
    arguments = get_node_arguments(node)
    return arguments["dim"] in ([1], [-3]) and arguments.get("dtype") is None


def _insert_channel_reduction(rewriter: GraphRewriter, node: fx.Node) -> fx.Node:
    keepdim = get_node_arguments(node)["keepdim"]
    result = rewriter.insert_call(node.target, get_input(get_input(node)), [3], keepdim)
    return rewriter.insert_call(aten.permute.default, result, NHWC_TO_NCHW) if keepdim else result


def _is_pixel_resampling(rewriter: GraphRewriter, node: fx.Node) -> bool:
    """Return whether `node` copies pixels of channels-last data that a row map can load as whole vectors."""
    return (
        node.target in RESAMPLING_OPS
        and is_permute(get_input(node), NHWC_TO_NCHW)
        and is_image_local_movement(rewriter, node)
        and rewriter.get_shape(node)[1] % VECTOR_SIZE == 0
    )


def _insert_pixel_selection(rewriter: GraphRewriter, node: fx.Node) -> fx.Node:
    """Insert an equivalent of the resampling `node` that selects rows and then columns of its channels-last input."""
    result = get_input(get_input(node))
    _, height, width, _ = rewriter.get_shape(result)
    pixels = torch.arange(height * width, dtype=torch.float32).view(1, 1, height, width)
    pixels = call_node(node, (pixels, *node.args[1:]), dict(node.kwargs))[0, 0].long()
    for axis, indices in ((1, pixels[:, 0] // width), (2, pixels[0] % width)):
        result = rewriter.insert_call(aten.index_select.default, result, axis, indices)
    return rewriter.insert_call(aten.permute.default, result, NHWC_TO_NCHW)


def _convert_split_to_slice(rewriter: GraphRewriter, split_node: Any, index: Any) -> fx.Node:
    arguments = get_node_arguments(split_node)
    if not all(isinstance(split_size, int) for split_size in arguments["split_sizes"]):
        return rewriter.insert_call(operator.getitem, split_node, index)
    offsets = [0, *accumulate(arguments["split_sizes"])]
    index %= len(offsets) - 1
    return rewriter.insert_call(
        aten.slice.Tensor, arguments["self"], arguments["dim"], offsets[index], offsets[index + 1]
    )


def _canonicalize_view(rewriter: GraphRewriter, node: fx.Node) -> fx.Node:
    """Return an equivalent of `node`: a reshape if element order is preserved, or a reshape and a permute to NCHW.

    Any other view is returned unchanged.
    """
    shape, view = rewriter.get_shape(node), resolve_view(rewriter, node)
    if is_permute(node, NCHW_TO_NHWC) and is_permute(get_input(node), NHWC_TO_NCHW):
        return _convert_to_channels_last(rewriter, get_input(node))
    if view.base is node or shape.count(-1) > 1 or 0 in shape:
        return node
    if (
        len(shape) == 4
        and view.is_reshape_of_base(*NCHW_TO_NHWC)
        and (is_permute(node, NHWC_TO_NCHW) or not view.is_reshape_of_base())
    ):
        return rewriter.insert_call(
            aten.permute.default,
            rewriter.insert_reshape(view.base, [shape[axis] for axis in NCHW_TO_NHWC]),
            NHWC_TO_NCHW,
        )
    return rewriter.insert_reshape(view.base, shape) if view.is_reshape_of_base() else node


def _should_run_channels_last(rewriter: GraphRewriter, node: fx.Node) -> bool:
    """Return whether at least half of the activation elements that `node` reads are channels-last (any, for cat)."""
    tensor_inputs = [
        input_node for input_node in node.all_input_nodes if isinstance(rewriter.get_meta_value(input_node), Tensor)
    ]
    activations = [
        input_node
        for input_node in tensor_inputs
        if input_node.op != "get_attr" and rewriter.get_meta_value(input_node).ndim
    ]
    if not activations or any(rewriter.get_meta_value(input_node).ndim != 4 for input_node in (*activations, node)):
        return False
    channels_last_element_count = sum(
        rewriter.get_meta_value(input_node).numel()
        for input_node in activations
        if is_permute(input_node, NHWC_TO_NCHW)
    )
    return channels_last_element_count > 0 and (
        node.target == aten.cat.default
        or 2 * channels_last_element_count
        >= sum(rewriter.get_meta_value(activation).numel() for activation in activations)
    )


def _convert_to_channels_last(rewriter: GraphRewriter, source: Any) -> Any:
    if isinstance(source, list):
        return [_convert_to_channels_last(rewriter, item) for item in source]
    if not isinstance(source, fx.Node) or not getattr(rewriter.get_meta_value(source), "ndim", 0):
        return source
    if is_permute(source, NHWC_TO_NCHW):
        return get_input(source)
    if (constant := rewriter.graph.get_constant(source)) is not None:
        return rewriter.insert_constant(constant[(None,) * (4 - constant.ndim)].permute(NCHW_TO_NHWC))
    if source.target == aten.expand.default and get_input(source).op == "get_attr":
        constant_node, sizes = (
            _convert_to_channels_last(rewriter, get_input(source)),
            get_node_arguments(source)["size"],
        )
        return rewriter.insert_call(source.target, constant_node, [sizes[axis] for axis in NCHW_TO_NHWC])
    return _canonicalize_view(rewriter, rewriter.insert_call(aten.permute.default, source, NCHW_TO_NHWC))


def _insert_channels_last_call(rewriter: GraphRewriter, node: fx.Node) -> fx.Node:
    if node.target in LAYOUT_AGNOSTIC_OPS:
        kwargs = {name: _convert_to_channels_last(rewriter, value) for name, value in node.kwargs.items()}
        return rewriter.insert_call(
            node.target, *(_convert_to_channels_last(rewriter, value) for value in node.args), **kwargs
        )
    if node.target == aten.constant_pad_nd.default:
        source, pads, fill_value = get_node_arguments(node).values()
        pads = [*pads, *[0] * (6 - len(pads))]  # Pairs for the width, the height, the channels and the batch.
        return rewriter.insert_call(
            node.target, _convert_to_channels_last(rewriter, source), [*pads[4:6], *pads[:4], *pads[6:]], fill_value
        )
    source, axis, *remaining_arguments = get_node_arguments(node).values()
    return rewriter.insert_call(
        node.target, _convert_to_channels_last(rewriter, source), NHWC_TO_NCHW[axis], *remaining_arguments
    )
