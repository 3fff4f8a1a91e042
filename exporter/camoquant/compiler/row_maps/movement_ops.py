"""The data movement ops that act on each image separately, and their evaluation on element indices.

Every tensor of such an op has a first axis whose extent is a multiple of the batch size, and static other axes. Each
image is then one contiguous range of elements, which a reshape preserves, and no other op may act on the first axis. So
the indices of one image describe the op for every batch size.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, fx

from camoquant.compiler.rewriter import GraphRewriter
from camoquant.compiler.strided_views import RESHAPE_OPS, is_full_slice
from camoquant.ir.allowlist import get_aten_operators
from camoquant.ir.graph import call_node
from camoquant.ir.half_precision import KEEPS_FLOAT32_KEY
from camoquant.ir.operands import get_input, get_node_arguments

aten = torch.ops.aten
ZERO_INDEX = -1
"""The index of an element that is zero padding."""
MAX_IMAGE_ELEMENT_COUNT = 2**26
"""Limits the memory of an index tensor."""
MAX_PIXEL_COUNT = 2**24
"""float32 represents the pixel indices up to this count exactly."""

_SHAPE_OPS = {*RESHAPE_OPS, aten.expand.default}
RESAMPLING_OPS = get_aten_operators("reflection_pad2d replication_pad2d upsample_nearest2d.vec")
_AXIS_OPS = get_aten_operators("cat flip index_select roll select.int select_scatter slice.Tensor slice_scatter")
_MOVEMENT_OPS = {
    *_SHAPE_OPS,
    *RESAMPLING_OPS,
    *_AXIS_OPS,
    *get_aten_operators("constant_pad_nd index.Tensor permute pixel_shuffle pixel_unshuffle repeat"),
}


def list_data_inputs(node: fx.Node) -> list[fx.Node]:
    """Return the inputs whose elements the movement op `node` moves."""
    if node.target in _SHAPE_OPS:
        return [get_input(node)]
    return [source for source in node.all_input_nodes if source.op != "get_attr" or source is get_input(node)]


def is_image_local_movement(rewriter: GraphRewriter, node: fx.Node) -> bool:
    """Return whether `node`, in the graph of `rewriter`, only copies float elements or zeros within each image."""
    if node.target not in _MOVEMENT_OPS or node.meta.get(KEEPS_FLOAT32_KEY):
        return False
    for value in (node, *list_data_inputs(node)):
        if getattr(rewriter.get_meta_value(value), "dtype", None) != torch.float32:
            return False
        shape = rewriter.get_image_shape(value)
        if not shape or not 0 < shape.numel() <= MAX_IMAGE_ELEMENT_COUNT:
            return False
    constants = map(rewriter.graph.get_constant, node.all_input_nodes)
    if any(constant is not None and constant.is_floating_point() for constant in constants):
        return False
    return _is_supported_call(rewriter, node)


def _is_supported_call(rewriter: GraphRewriter, node: fx.Node) -> bool:
    """Return whether the arguments of `node` leave the first axis unchanged, and pad with nothing but zeros."""
    arguments, input_shape = get_node_arguments(node), rewriter.get_meta_value(list_data_inputs(node)[0]).shape
    if is_full_slice(node):
        return True
    if node.target in _AXIS_OPS:
        axes = arguments["dims"] if "dims" in arguments else [arguments["dim"]]
        return bool(axes) and all(axis % len(input_shape) for axis in axes)
    if node.target == aten.constant_pad_nd.default:
        return arguments["value"] == 0 and not any(arguments["pad"][2 * len(input_shape) - 2 :])
    if node.target == aten.repeat.default:
        return arguments["repeats"][0] == 1
    if node.target == aten.index.Tensor:
        return arguments["indices"][0] is None
    if node.target in RESAMPLING_OPS:
        return input_shape[-2:].numel() <= MAX_PIXEL_COUNT
    return node.target not in (aten.pixel_shuffle.default, aten.pixel_unshuffle.default) or len(input_shape) > 3


def move_indices(rewriter: GraphRewriter, node: fx.Node, indices_by_node: Mapping[fx.Node, Tensor]) -> Tensor:
    """Apply a movement op to the element indices of one image.

    Args:
        rewriter: Provides the shapes and the constants.
        node: A node for which `is_image_local_movement` holds.
        indices_by_node: The indices of each data input of `node`.
    """
    indices, shape = indices_by_node[list_data_inputs(node)[0]], rewriter.get_image_shape(node)
    assert shape is not None
    if node.target in _SHAPE_OPS:
        return indices.reshape(shape) if node.target in RESHAPE_OPS else indices.expand(shape)
    if node.target == aten.constant_pad_nd.default:
        return aten.constant_pad_nd.default(indices, get_node_arguments(node)["pad"], ZERO_INDEX)
    if node.target in RESAMPLING_OPS:  # These have no integer kernels, and their rounding depends on the dtype.
        pixels = torch.arange(indices.shape[-2:].numel(), dtype=torch.float32).view(1, 1, *indices.shape[-2:])
        pixels = call_node(node, (pixels, *node.args[1:]), dict(node.kwargs))
        return indices.flatten(-2).index_select(-1, pixels.flatten().long()).view(shape)
    args, kwargs = fx.map_arg(
        (node.args, node.kwargs),
        lambda source: (
            indices_by_node[source] if source in indices_by_node else rewriter.graph.constants[source.name].cpu()
        ),
    )
    return call_node(node, args, kwargs)
