"""Conversion of data movement to GatherRows and ConcatRows, as the prologue of a quantizer or as a separate node."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from camoquant.compiler.epilogue_matching import HAS_FLOAT32_RESULT_KEY
from camoquant.compiler.fusion_pass import check_quantizers_are_separate, define_fusion_pass
from camoquant.compiler.kernel_limits import is_supported_by_kernel
from camoquant.compiler.passes.norms import match_layer_norm
from camoquant.compiler.quantizer_prologues import is_row_wise_gemm, reconnect_matmuls
from camoquant.compiler.quantizer_queries import get_matmul_users, is_token_local
from camoquant.compiler.rewriter import (
    GraphRewriter,
    get_external_operands,
    get_operands,
    get_ops,
    has_any_op,
    skip_reshapes,
)
from camoquant.compiler.row_maps.movement_ops import is_image_local_movement
from camoquant.compiler.row_maps.table import RowMap
from camoquant.compiler.row_maps.tracing import collect_movement_nodes, trace_row_map
from camoquant.compiler.strided_views import RESHAPE_OPS
from camoquant.ir.allowlist import MATMUL_OPS
from camoquant.ir.half_precision import KEEPS_FLOAT32_KEY
from camoquant.ir.operands import get_input, get_node_arguments
from camoquant.ir.schemas.constants import MAX_ROW_MAP_SOURCE_COUNT, VECTOR_SIZE
from camoquant.ir.schemas.fusion_patterns import PATTERNS_BY_SEQUENCE
from camoquant.ir.schemas.op_schema import OpKind
from camoquant.ir.schemas.operators.float_ops import NORM
from camoquant.ir.schemas.operators.row_maps import CONCAT_ROWS, GATHER_ROWS
from camoquant.ir.schemas.registry import PER_TOKEN_QUANTIZER_SCHEMAS

aten = torch.ops.aten
SLOW_MOVEMENT_OPS = (aten.permute.default, aten.roll.default)
"""Ops that are worth replacing alone. A roll exports as several nodes, and no runtime fuses a transpose."""


@define_fusion_pass(is_fp16_only=True, preconditions=[check_quantizers_are_separate])
def fuse_concatenations(rewriter: GraphRewriter) -> None:
    """Let each per-token quantizer in the graph of `rewriter` read the parts of a concatenation directly.

    Before: several tensors -> movement ops -> quantizer
    After:  several tensors -> ConcatRows_<quantizer>
    """
    for node in rewriter.visit_nodes(*PER_TOKEN_QUANTIZER_SCHEMAS):
        _, sources = collect_movement_nodes(rewriter, get_input(node))
        if len(sources) == 1 or (CONCAT_ROWS, *get_ops(node)) not in PATTERNS_BY_SEQUENCE:
            continue
        row_map = trace_row_map(rewriter, get_input(node), max_source_count=MAX_ROW_MAP_SOURCE_COUNT)
        if row_map and row_map.op is CONCAT_ROWS and _is_float16(row_map):
            _fuse_into_quantizer(rewriter, row_map, node)


@define_fusion_pass(preconditions=[check_quantizers_are_separate])
def fuse_row_maps(rewriter: GraphRewriter) -> None:
    """Let each per-token quantizer in the graph of `rewriter` read its input through a row map.

    Before: x -> movement ops or GatherRows -> [Norm_]<quantizer> -> matmul
    After:  x -> GatherRows_[Norm_]<quantizer> -> matmul -> [reshape]
    """
    for node in rewriter.visit_nodes(*PER_TOKEN_QUANTIZER_SCHEMAS):
        source, ops = get_input(node), (GATHER_ROWS, *get_ops(node))
        if ops not in PATTERNS_BY_SEQUENCE:
            continue
        if get_ops(source) == (GATHER_ROWS,):
            operands = get_operands(source) | get_external_operands(node)
            rewriter.replace_node(node, rewriter.insert_fused_op(ops, operands, {**source.kwargs, **node.kwargs}))
        elif row_map := trace_row_map(rewriter, source, allow_scalar_segments=True):
            _fuse_into_quantizer(rewriter, row_map, node)


@define_fusion_pass(is_fp16_only=True)
def lower_remaining_row_maps(rewriter: GraphRewriter) -> None:
    """Replace each remaining subgraph of movement ops next to a fused op in the graph of `rewriter` with one node.

        Before: [Norm ->] movement ops [-> layer_norm]
        After:  GatherRows, ConcatRows, Norm_GatherRows or GatherRows_Norm

    Movement between standard operators is unchanged, because the runtime can fuse it with them.
    """
    for node in rewriter.visit_nodes():
        if not is_image_local_movement(rewriter, node) or not _is_last_movement(rewriter, node):
            continue
        if not _is_worth_lowering(*collect_movement_nodes(rewriter, node)):
            continue
        row_map = trace_row_map(rewriter, node, max_source_count=MAX_ROW_MAP_SOURCE_COUNT)
        if not row_map or not _is_float16(row_map) or not _is_worth_lowering(row_map.nodes, row_map.sources):
            continue
        if row_map.is_identity:
            rewriter.replace_node(node, rewriter.insert_reshape(row_map.sources[0], rewriter.get_shape(node)))
        elif is_supported_by_kernel([row_map.op], row_map.attributes, row_map.input_shape):
            _replace_with_separate_node(rewriter, row_map)


def _is_float16(row_map: RowMap) -> bool:
    """Return whether an FP16 model holds all sources and intermediate results of `row_map` in FP16."""
    return not any(
        node.meta.get(HAS_FLOAT32_RESULT_KEY) or node.meta.get(KEEPS_FLOAT32_KEY)
        for node in (*row_map.sources, *row_map.nodes)
    )


def _fuse_into_quantizer(rewriter: GraphRewriter, row_map: RowMap, quantizer: fx.Node) -> None:
    """Make `row_map` the prologue of `quantizer`, if a kernel runs it and the matmuls accept its output shape."""
    input_shape = rewriter.get_shape(get_input(quantizer))
    if row_map.is_identity:
        operands = get_operands(quantizer) | {"x": rewriter.insert_reshape(row_map.sources[0], input_shape)}
        rewriter.replace_node(quantizer, rewriter.insert_fused_op(get_ops(quantizer), operands, quantizer.kwargs))
        return
    quantizers = {
        user for node in row_map.nodes for user in node.users if has_any_op(user, *PER_TOKEN_QUANTIZER_SCHEMAS)
    }
    if not _list_removed_ops(row_map.nodes, quantizers):
        return  # Another op needs the result in memory, and reading it from there is faster.
    ops, attributes = (row_map.op, *get_ops(quantizer)), {**row_map.attributes, **quantizer.kwargs}
    image_shape, matmuls = rewriter.get_image_shape(get_input(quantizer)), get_matmul_users(quantizer)
    assert image_shape is not None
    is_shape_preserved = image_shape[0] == 1 and input_shape == row_map.output_shape
    # A scale per image is shared along the first axis, which must then keep its extent.
    is_reshapable = (image_shape[0] == 1 or is_token_local(quantizer)) and all(map(is_row_wise_gemm, matmuls))
    if not (is_shape_preserved or is_reshapable) or not is_supported_by_kernel(ops, attributes, row_map.input_shape):
        return
    operands = row_map.insert_operands(rewriter) | get_external_operands(quantizer)
    fused_node = rewriter.insert_fused_op(ops, operands, attributes)
    if is_shape_preserved:
        rewriter.replace_node(quantizer, fused_node)
    else:
        reconnect_matmuls(rewriter, matmuls, fused_node, row_map.output_shape)


def _is_last_movement(rewriter: GraphRewriter, node: fx.Node) -> bool:
    """Return whether a user of `node` cannot continue its row map."""
    return not all(
        is_image_local_movement(rewriter, user) and not _splits_vectors(rewriter, user) for user in node.users
    )


def _splits_vectors(rewriter: GraphRewriter, node: fx.Node) -> bool:
    """Return whether `node` is a channel slice with a step, or a concatenation that leaves a partial vector."""
    if node.target not in (aten.slice.Tensor, aten.cat.default):
        return False
    arguments, shape = get_node_arguments(node), rewriter.get_shape(node)
    if arguments["dim"] not in (-1, len(shape) - 1):
        return False
    return arguments["step"] > 1 if node.target == aten.slice.Tensor else shape[-1] % VECTOR_SIZE > 0


def _iterate_consumers(node: fx.Node) -> Iterator[fx.Node]:
    """Yield the users of `node`, skipping reshapes and multiplications by a scalar."""
    for user in node.users:
        is_scaling = user.target in (aten.mul.Tensor, aten.mul.Scalar) and len(user.all_input_nodes) == 1
        if is_scaling or user.target in RESHAPE_OPS:
            yield from _iterate_consumers(user)
        else:
            yield user


def _list_removed_ops(nodes: Sequence[fx.Node], consumers: set[fx.Node]) -> list[object]:
    """Return the ops of the movement `nodes`, except reshapes, that are dead once `consumers` stop reading them."""
    removed_nodes: set[fx.Node] = set()
    for node in reversed(nodes):
        if all(user in removed_nodes or user in consumers for user in node.users):
            removed_nodes.add(node)
    return [node.target for node in removed_nodes if node.target not in RESHAPE_OPS]


def _is_worth_lowering(nodes: Sequence[fx.Node], sources: Sequence[fx.Node]) -> bool:
    """Return whether one node is faster than the movement ops `nodes`, which read `sources`."""
    targets = _list_removed_ops(nodes, {*nodes[-1].users})
    consumers: list[Any] = list(_iterate_consumers(nodes[-1]))
    # Runtimes fuse the head transposes into their attention kernels, whose masks can hold intentional infinities.
    if any(consumer.target in MATMUL_OPS for consumer in consumers):
        return False
    is_next_to_fused_ops = all(get_ops(skip_reshapes(source)) for source in sources) or all(
        get_ops(consumer) and not consumer.target.has_kind(OpKind.ATTENTION) for consumer in consumers
    )
    return is_next_to_fused_ops and (len(targets) > 1 or any(target in SLOW_MOVEMENT_OPS for target in targets))


def _replace_with_separate_node(rewriter: GraphRewriter, row_map: RowMap) -> None:
    """Replace the nodes of `row_map` with one node. A GatherRows node includes an adjacent LayerNorm."""
    result, source = row_map.nodes[-1], skip_reshapes(row_map.sources[0])
    ops, operands, attributes = [row_map.op], row_map.insert_operands(rewriter), row_map.attributes
    user, *other_users = result.users
    if row_map.op is GATHER_ROWS and get_ops(source) == (NORM,):
        if rewriter.get_shape(source)[-1] == row_map.segment_size:
            tokens = rewriter.insert_reshape(get_input(source), row_map.input_shape)
            operands = get_operands(source) | operands | {"x": tokens}
            ops, attributes = [NORM, GATHER_ROWS], {**source.kwargs, **attributes}
    elif row_map.op is GATHER_ROWS and not other_users and not user.meta.get(KEEPS_FLOAT32_KEY):
        rewriter.insertion_point = user
        if norm_match := match_layer_norm(rewriter, user, rewriter.get_shape(result)):
            result, ops = user, [GATHER_ROWS, NORM]
            operands, attributes = norm_match[0] | operands, norm_match[1] | attributes
        rewriter.insertion_point = result
    fused_node = rewriter.insert_fused_op(ops, operands, attributes)
    rewriter.replace_node(result, rewriter.insert_reshape(fused_node, rewriter.get_shape(result)))
