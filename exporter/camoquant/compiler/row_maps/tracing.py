"""The search for a subgraph of movement ops that one `RowMap` describes."""

import math
from collections.abc import Collection

import torch
from torch import Tensor, fx

from camoquant.compiler.rewriter import GraphRewriter, skip_reshapes
from camoquant.compiler.row_maps.movement_ops import ZERO_INDEX, is_image_local_movement, list_data_inputs, move_indices
from camoquant.compiler.row_maps.table import RowMap, convert_to_entries, enumerate_source_elements, find_segment_size
from camoquant.compiler.strided_views import RESHAPE_OPS
from camoquant.ir.schemas.constants import ROW_MAP_SOURCE_STRIDE, VECTOR_SIZE

aten = torch.ops.aten


def collect_movement_nodes(
    rewriter: GraphRewriter, result: fx.Node, boundary: Collection[fx.Node] = ()
) -> tuple[list[fx.Node], list[fx.Node]]:
    """Return the movement ops that compute a node, and the other nodes that they read, both in topological order.

    Args:
        rewriter: Provides the graph.
        result: The last node.
        boundary: Nodes that count as sources even if they are movement ops.
    """
    nodes, sources, worklist = set(), set(), [result]
    while worklist:
        node = worklist.pop()
        if node in boundary or not is_image_local_movement(rewriter, node):
            sources.add(node)
        elif node not in nodes:
            nodes.add(node)
            worklist += list_data_inputs(node)
    return sorted(nodes), sorted(sources)


def trace_row_map(
    rewriter: GraphRewriter, result: fx.Node, *, max_source_count: int = 1, allow_scalar_segments: bool = False
) -> RowMap | None:
    """Return the map of the movement ops that compute a node, or None if no op other than a reshape qualifies.

    The subgraph starts with all preceding movement ops, and loses its earliest ones until it qualifies.

    Args:
        rewriter: Provides the graph.
        result: The last node.
        max_source_count: The maximum number of tensors that the map reads.
        allow_scalar_segments: Whether a map of one model input may have segments that are not whole vectors. Kernels
            load those element by element, which only pays for the few channels of an image.
    """
    boundary: set[fx.Node] = set()
    while True:
        nodes, sources = collect_movement_nodes(rewriter, result, boundary)
        moving_nodes = [node for node in nodes if node.target not in RESHAPE_OPS]
        if not moving_nodes or rewriter.get_meta_value(result).ndim < 2:
            return None
        if len(sources) > max_source_count:
            boundary.add(next(node for node in nodes if len(list_data_inputs(node)) > 1))
            continue
        is_scalar_allowed = allow_scalar_segments and [source.op for source in sources] == ["placeholder"]
        if not is_scalar_allowed and rewriter.get_shape(result)[-1] % VECTOR_SIZE:
            return None
        row_map, indices = _compute_row_map(rewriter, nodes, sources)
        if is_scalar_allowed or row_map.segment_size % VECTOR_SIZE == 0:
            return row_map
        source = sources[_find_unaligned_source(indices, row_map)]
        boundary.add(
            next(node for node in moving_nodes if source in collect_movement_nodes(rewriter, node, boundary)[1])
        )


def _compute_row_map(rewriter: GraphRewriter, nodes: list[fx.Node], sources: list[fx.Node]) -> tuple[RowMap, Tensor]:
    """Return the map of `nodes`, which read `sources`, and the element indices of its result."""
    indices_by_node, element_counts = {}, []
    for source_index, source in enumerate(sources):
        shape = rewriter.get_image_shape(source)
        assert shape is not None
        indices_by_node[source] = enumerate_source_elements(source_index, shape)
        element_counts.append(shape.numel())
    for node in nodes:
        indices_by_node[node] = move_indices(rewriter, node, indices_by_node)
    indices = indices_by_node[nodes[-1]]
    indices_by_node.clear()
    # A LayerNorm can only be fused before the map if each of its tokens is one segment.
    norm_sizes = [
        rewriter.get_shape(source)[-1]
        for source in map(skip_reshapes, sources)
        if source.target == aten.layer_norm.default
    ]
    segment_size = find_segment_size(indices, math.gcd(*element_counts, *norm_sizes))
    segment_counts = [element_count // segment_size for element_count in element_counts]
    return RowMap(nodes, sources, segment_counts, convert_to_entries(indices, segment_size), segment_size), indices


def _find_unaligned_source(indices: Tensor, row_map: RowMap) -> int:
    """Return the index of a source of `row_map` whose vectors are split or unaligned in the element `indices`."""
    if len(row_map.sources) == 1:
        return 0
    vectors = indices.reshape(-1, VECTOR_SIZE)
    expected = vectors[:, :1] // VECTOR_SIZE * VECTOR_SIZE + torch.arange(VECTOR_SIZE, dtype=torch.int32)
    is_unaligned = ((vectors != expected) & (vectors != ZERO_INDEX)).flatten()
    return max(int(vectors.flatten()[is_unaligned.byte().argmax()]), 0) // ROW_MAP_SOURCE_STRIDE
