"""Recognition of the grid of a `grid_sample` call as the displaced filter taps of a deformable convolution.

Models spell the grid with many combinations of slices, permutes and normalizations. Each coordinate is then an affine
function of one element of the offsets, which three evaluations determine exactly.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from camoquant.compiler.rewriter import GraphRewriter
from camoquant.compiler.row_maps.movement_ops import is_image_local_movement, list_data_inputs, move_indices
from camoquant.compiler.strided_views import NCHW_TO_NHWC
from camoquant.ir.allowlist import get_aten_operators
from camoquant.ir.graph import call_node
from camoquant.ir.half_precision import KEEPS_FLOAT32_KEY
from camoquant.ir.ops.deformable import compute_tap_positions

aten = torch.ops.aten
DIVISION_OPS = get_aten_operators("div.Scalar div.Tensor")
AFFINE_OPS = DIVISION_OPS | get_aten_operators("add.Scalar add.Tensor mul.Scalar mul.Tensor sub.Scalar sub.Tensor")
COORDINATE_RTOL = 1e-6
"""Covers the FP32 rounding of a constant, relative to the extent of the feature map."""


class TapGrid(NamedTuple):
    """A grid that holds the taps of each output pixel as one patch, displaced by the result of `offsets`."""

    offsets: fx.Node
    is_channels_first: bool
    """Whether `offsets` has its (vertical, horizontal) pairs on axis 1 instead of axis 3."""
    geometry: dict[str, list[int]]
    """The attributes of DeformablePatches."""


def match_tap_grid(
    rewriter: GraphRewriter, grid: fx.Node, input_size: list[int], *, align_corners: bool
) -> TapGrid | None:
    """Return the taps that a sampling grid describes, or None if it is another grid.

    Args:
        rewriter: Provides the graph.
        grid: The normalized (horizontal, vertical) coordinates, as [batch, height, width, 2].
        input_size: The (height, width) of the sampled feature map.
        align_corners: Whether -1 and 1 are the centers of the corner pixels, instead of their outer edges.
    """
    grid_shape, extents = rewriter.get_image_shape(grid), torch.tensor(input_size, dtype=torch.float64)
    if grid_shape is None or grid_shape[0] != 1:
        return None
    for offsets, nodes in reversed(_list_affine_sources(rewriter, grid)):
        shape = rewriter.get_image_shape(offsets)
        if shape is None or len(shape) != 4 or shape[0] != 1 or shape.numel() != grid_shape.numel():
            continue
        element_indices = torch.arange(shape.numel(), dtype=torch.float64).view(shape)
        positions, unit_response, index_response = (
            (
                _evaluate_nodes(rewriter, nodes, offsets, probe)[0].flip(-1) * (extents - int(align_corners))
                + extents
                - 1
            )
            / 2
            for probe in (element_indices * 0, element_indices * 0 + 1, element_indices)
        )
        slopes = unit_response - positions
        if not ((slopes - 1).abs() <= COORDINATE_RTOL).all():
            continue
        read_indices = ((index_response - positions) / slopes).round()
        for is_channels_first in (False, True):
            expected_indices = (element_indices.permute(NCHW_TO_NHWC) if is_channels_first else element_indices)[0]
            if geometry := _match_geometry(positions, read_indices, expected_indices, input_size):
                return TapGrid(offsets, is_channels_first, geometry)
    return None


def _list_affine_sources(rewriter: GraphRewriter, grid: fx.Node) -> list[tuple[fx.Node, list[fx.Node]]]:
    """Return each node that `grid` is an affine rearrangement of, with the nodes after it in topological order."""
    sources, nodes, frontier = [], [], {grid}
    while operands := _list_affine_operands(rewriter, node := max(frontier)):
        nodes.append(node)
        frontier = frontier - {node} | set(operands)
        if len(frontier) == 1:
            sources.append((max(frontier), nodes[::-1]))
    return sources


def _list_affine_operands(rewriter: GraphRewriter, node: fx.Node) -> list[fx.Node]:
    """Return the activations that `node` moves, or shifts or scales by constants. Empty for any other node."""
    if is_image_local_movement(rewriter, node):
        return [] if node.target == aten.constant_pad_nd.default else list_data_inputs(node)
    if node.target not in AFFINE_OPS or node.meta.get(KEEPS_FLOAT32_KEY):
        return []
    operands = [argument for argument in node.args if isinstance(argument, fx.Node) and argument.op != "get_attr"]
    if len(operands) != 1 or (node.target in DIVISION_OPS and operands[0] is not node.args[0]):
        return []
    is_float32 = getattr(rewriter.get_meta_value(operands[0]), "dtype", None) == torch.float32
    return operands if is_float32 and rewriter.get_shape(operands[0]) == rewriter.get_shape(node) else []


def _evaluate_nodes(rewriter: GraphRewriter, nodes: list[fx.Node], source: fx.Node, probe: Tensor) -> Tensor:
    """Return the result of the last of `nodes` for one image, if `source` has the value `probe`."""
    values: dict[fx.Node, Any] = {source: probe}
    for node in nodes:
        if node.target in AFFINE_OPS:
            args = fx.map_arg(node.args, lambda operand: rewriter.graph.get_value(operand, values).cpu())
            values[node] = call_node(node, args, dict(node.kwargs))
        else:
            values[node] = move_indices(rewriter, node, values)
    return values[nodes[-1]]


def _match_geometry(
    positions: Tensor, read_indices: Tensor, expected_indices: Tensor, input_size: list[int]
) -> dict[str, list[int]] | None:
    """Return the geometry of the convolution whose taps a grid holds, or None if there is none.

    Args:
        positions: The (row, column) that the grid samples for zero offsets, as [grid height, grid width, 2].
        read_indices: The index of the offset that each coordinate reads, in the same shape.
        expected_indices: The indices of the offsets, as [output height, output width, 2 × taps].
        input_size: The (height, width) of the sampled feature map.
    """
    output_size = expected_indices.shape[:2]
    if any(positions.shape[axis] % output_size[axis] for axis in range(2)):
        return None
    kernel_shape = [positions.shape[axis] // output_size[axis] for axis in range(2)]
    positions, read_indices = (
        tensor.reshape(output_size[0], kernel_shape[0], output_size[1], kernel_shape[1], 2).transpose(1, 2)
        for tensor in (positions, read_indices)
    )
    if not torch.equal(read_indices.flatten(2), expected_indices):
        return None
    origin = positions[0, 0, 0, 0]

    def get_step(axis: int) -> int:
        next_position = positions.movedim(axis, 0)[1, 0, 0, 0] if positions.shape[axis] > 1 else origin + 1
        return round(float((next_position - origin)[axis % 2]))

    end_positions = positions[-1, -1, -1, -1].round().long() + 1
    geometry = {
        "kernel_shape": kernel_shape,
        "strides": [get_step(0), get_step(1)],
        "pads": [*(-origin.round().long()).tolist(), *(end_positions - torch.tensor(input_size)).clamp(min=0).tolist()],
        "dilations": [get_step(2), get_step(3)],
    }
    errors = (positions - compute_tap_positions(output_size, **geometry)).abs()
    # Unread pixels at the end must be too few for another window, because the geometry determines the output size.
    is_complete = all(input_size[axis] - end_positions[axis] < geometry["strides"][axis] for axis in range(2))
    return geometry if is_complete and (errors <= COORDINATE_RTOL * torch.tensor(input_size)).all() else None
