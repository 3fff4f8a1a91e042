"""Guards that propagate every FP16 overflow to the output, where the runtime reports it.

Most operators propagate an infinity or a NaN. A max pool, an unfused ReLU, a comparison or a quantizer with a fixed
scale can drop one. A guard sums a tensor in FP32, and sets the output to NaN if the sum is not finite. Guards cost
kernel launches, so a tensor gets none if it is provably within the FP16 range, or if its overflow already propagates to
the output or to another guard.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from camoquant.compiler.magnitude_bounds import (
    NON_EXPANDING_OPS,
    compute_magnitude_bounds,
    has_fixed_scale,
    has_static_output_quantizer,
)
from camoquant.compiler.rewriter import get_node_arguments, get_operands, has_any_op
from camoquant.compiler.row_maps.table import DROPS_ELEMENTS_KEY
from camoquant.ir.allowlist import DATA_MOVEMENT_OPS, MATMUL_OPS, NORMALIZATION_OPS, WIDE_RANGE_OPS
from camoquant.ir.graph import Graph
from camoquant.ir.half_precision import infer_float16_meta_values
from camoquant.ir.ops.fused_op import FusedOp
from camoquant.ir.passes.graph_pass import define_graph_pass
from camoquant.ir.schemas.operators.activation import ACTIVATION
from camoquant.ir.schemas.operators.deformable import DEFORMABLE_PATCHES
from camoquant.ir.schemas.operators.depthwise_conv import DEPTHWISE_CONV
from camoquant.ir.schemas.operators.interpolate import INTERPOLATE
from camoquant.ir.schemas.operators.pointwise import POINTWISE_SCHEMAS
from camoquant.ir.schemas.operators.pools import ADAPTIVE_MEAN, WINDOW_MAX, WINDOW_MEAN
from camoquant.ir.schemas.registry import QUANTIZER_SCHEMAS

aten = torch.ops.aten
MAX_FLOAT16 = torch.finfo(torch.half).max
SLICED_SOURCES_KEY = "sliced_sources"
"""The key in `node.meta` of the names of the inputs of which a pointwise program leaves channels unread."""


def _get_overload_packets(names: str) -> set[Any]:
    return {getattr(aten, name) for name in names.split()}


NAN_PROPAGATING_OPS = _get_overload_packets(
    "abs add cat cos expand flip gelu hardswish mish mul neg permute pixel_shuffle pixel_unshuffle repeat reshape roll "
    "sigmoid silu sin squeeze sub tanh unsqueeze adaptive_avg_pool2d"
) | {target.overloadpacket for target in NORMALIZATION_OPS | MATMUL_OPS | WIDE_RANGE_OPS}
"""A NaN anywhere in an input gives a NaN in the result."""
SAMPLING_OPS = _get_overload_packets(
    "avg_pool2d convolution div grid_sampler_2d leaky_relu prelu upsample_bicubic2d upsample_bilinear2d "
    "upsample_nearest2d"
) | {target.overloadpacket for target in DATA_MOVEMENT_OPS}
"""A NaN in the first input gives a NaN in the result, unless the result does not depend on that element."""
SAMPLING_SCHEMAS = (DEFORMABLE_PATCHES, DEPTHWISE_CONV, INTERPOLATE, WINDOW_MAX, WINDOW_MEAN)
"""The same for fused ops: a stride can skip pixels."""
FULLY_READ_OPERAND_NAMES = ("residual", "tap_offsets")
"""The operands whose every NaN reaches the result of a fused op that can drop one of another operand."""
SUBSET_OPS = _get_overload_packets(
    "gather index index_select select select_scatter slice slice_scatter split_with_sizes"
)
"""Data movement operators whose used results can omit elements of the first input."""
NAN_DROPPING_OPS = _get_overload_packets("amax amin clamp max_pool2d maximum minimum relu")
"""Operators that can drop a NaN, but order an infinity like the large value that overflowed."""
SATURATING_OPS = _get_overload_packets("hardsigmoid hardtanh sigmoid tanh")
"""Operators that return the correct finite result for an infinity."""
INFINITY_ABSORBING_OPS = SATURATING_OPS | _get_overload_packets("exp scaled_dot_product_attention softmax sym_size")


@define_graph_pass()
def add_overflow_guards(graph: Graph) -> None:
    """Insert a guard into `graph` for each possible FP16 overflow that would not propagate to the output.

    Before: output
    After:  where(isfinite(sum(guarded_1) + sum(guarded_2) + ...), output, NaN)
    """
    meta_values = infer_float16_meta_values(graph)
    meta_tensors = {node: meta_value for node, meta_value in meta_values.items() if isinstance(meta_value, Tensor)}
    bounds = compute_magnitude_bounds(graph, {node: tensor.shape for node, tensor in meta_tensors.items()})

    def has_dtype(node: fx.Node, dtype: torch.dtype) -> bool:
        return node in meta_tensors and meta_tensors[node].dtype == dtype

    def can_overflow(node: fx.Node) -> bool:
        is_narrowing = any(
            has_dtype(source, torch.float) and bounds[source] > MAX_FLOAT16 for source in node.all_input_nodes[:1]
        )
        is_expanding = node.target not in NON_EXPANDING_OPS and node.target != operator.getitem
        return has_dtype(node, torch.half) and bounds[node] > MAX_FLOAT16 and (is_narrowing or is_expanding)

    def can_produce_nan(node: fx.Node) -> bool:
        if isinstance(node.target, FusedOp) and node.target.rounding_index is not None:
            # It rounds an unbounded result to FP16, and an infinity gives a NaN sum or dynamic scale.
            return not has_static_output_quantizer(node)
        # ONNX Runtime's CPU provider runs standard nodes and their guards in FP32, so the overflow first occurs here.
        is_parametric = has_any_op(node, ACTIVATION, *POINTWISE_SCHEMAS)  # An infinite operand can give NaN.
        sources = [
            source
            for source in node.all_input_nodes[: None if is_parametric else 1]
            if not isinstance(source.target, FusedOp) and source not in infinite_nodes
        ]
        is_dynamic = (
            isinstance(node.target, FusedOp)
            and node.target.has_any_op(*QUANTIZER_SCHEMAS)
            and not has_fixed_scale(node)
        )
        return (is_dynamic or is_parametric) and any(
            has_dtype(source, torch.half) and bounds[source] > MAX_FLOAT16 for source in sources
        )

    def find_uncovered_origins() -> set[fx.Node]:
        nan_covered_nodes, infinity_covered_nodes = _find_covered_nodes(graph, {*graph.output_nodes, *guarded_nodes})
        return (nan_origins - nan_covered_nodes) | (infinity_origins - infinity_covered_nodes)

    for node in graph.nodes:
        if has_any_op(node, *POINTWISE_SCHEMAS):
            node.meta[SLICED_SOURCES_KEY] = _list_sliced_sources(node, meta_tensors)
    guarded_nodes: list[fx.Node] = []
    infinite_nodes = find_intentional_infinities(graph, meta_tensors)
    infinity_origins = {node for node in graph.nodes if can_overflow(node) and node not in infinite_nodes}
    nan_origins = set(filter(can_produce_nan, graph.nodes))
    while uncovered_origins := find_uncovered_origins():
        # A guard on the last float tensor that the overflow propagates to covers the most other origins.
        path = [max(uncovered_origins)]
        while users := [
            user for user in path[-1].users if _propagates_every_nan(user, path[-1]) and user not in infinite_nodes
        ]:
            path.append(max(users))
        float16_nodes = [node for node in path if has_dtype(node, torch.half)]
        guarded_nodes.append((float16_nodes or path)[-1])
    if guarded_nodes:
        _insert_guards(graph, guarded_nodes, meta_tensors)


def find_intentional_infinities(graph: Graph, meta_tensors: dict[fx.Node, Tensor]) -> set[fx.Node]:
    """Return the nodes that may hold an infinity by design, from a mask value or a logarithm, and cannot be guarded."""
    infinite_nodes = {node for node in graph.fx_graph.find_nodes(op="get_attr") if meta_tensors[node].isinf().any()}
    for node in graph.nodes:
        scalars = [leaf for leaf in pytree.tree_leaves((node.args, node.kwargs)) if isinstance(leaf, float)]
        has_infinite_input = any(map(math.isinf, scalars)) or infinite_nodes & set(node.all_input_nodes)
        is_float = node not in meta_tensors or meta_tensors[node].is_floating_point()
        is_finite = (
            not has_any_op(node, ADAPTIVE_MEAN, WINDOW_MAX, WINDOW_MEAN)
            if isinstance(node.target, FusedOp)
            else _get_overload_packet(node) in INFINITY_ABSORBING_OPS
        )
        if _get_overload_packet(node) == aten.log or (has_infinite_input and is_float and not is_finite):
            infinite_nodes.add(node)
    return infinite_nodes


def _find_covered_nodes(graph: Graph, checked_nodes: set[fx.Node]) -> tuple[set[fx.Node], set[fx.Node]]:
    """Return the nodes whose NaN propagates to `checked_nodes`, and the nodes whose infinity does or is harmless."""
    nan_covered_nodes, infinity_covered_nodes = set(checked_nodes), set(checked_nodes)
    # A node before a crop is covered, as its unread elements are harmless. It does not cover its inputs, in which
    # another user can read those elements.
    uncropped_nodes = set(checked_nodes)
    for node in reversed(graph.nodes):
        users = [user for user in node.users if user.target != aten.sym_size.int]
        if any(user in uncropped_nodes and _propagates_every_nan(user, node) for user in users):
            nan_covered_nodes.add(node)
            uncropped_nodes.add(node)
        elif all(user in nan_covered_nodes and _propagates_sampled_nan(user, node) for user in users):
            nan_covered_nodes.add(node)
            if any(user in uncropped_nodes and not _drops_elements(user, node) for user in users):
                uncropped_nodes.add(node)
        if node in nan_covered_nodes or all(
            _is_infinity_covered(user, node, nan_covered_nodes, infinity_covered_nodes) for user in users
        ):
            infinity_covered_nodes.add(node)
    return nan_covered_nodes, infinity_covered_nodes


def _is_infinity_covered(
    user: fx.Node, source: fx.Node, nan_covered_nodes: set[fx.Node], infinity_covered_nodes: set[fx.Node]
) -> bool:
    is_infinity_preserved = (
        _get_overload_packet(user) in NAN_DROPPING_OPS
        or user.target in DATA_MOVEMENT_OPS
        or user.target == operator.getitem
    )
    return (
        _get_overload_packet(user) in SATURATING_OPS
        or (is_infinity_preserved and user in infinity_covered_nodes)
        or (user in nan_covered_nodes and _propagates_sampled_nan(user, source))
    )


def _propagates_every_nan(user: fx.Node, source: fx.Node) -> bool:
    """Return whether a NaN in any element of `source` produces a NaN in the result of `user`."""
    if isinstance(user.target, FusedOp):
        can_drop_nan = has_fixed_scale(user) or _drops_elements(user, source) or has_any_op(user, *SAMPLING_SCHEMAS)
        return source in map(get_operands(user).get, FULLY_READ_OPERAND_NAMES) or not can_drop_nan
    if user.target == aten._to_copy.default:
        return getattr(user.kwargs.get("dtype"), "is_floating_point", True)
    return _get_overload_packet(user) in NAN_PROPAGATING_OPS or (
        user.target == operator.getitem and isinstance(source.target, FusedOp)
    )


def _propagates_sampled_nan(user: fx.Node, source: fx.Node) -> bool:
    """Return whether a NaN in each element of `source` that `user` reads produces a NaN in the result of `user`."""
    if isinstance(user.target, FusedOp) and not has_fixed_scale(user):
        return True
    is_sampling = _get_overload_packet(user) in SAMPLING_OPS or user.target == operator.getitem
    return _propagates_every_nan(user, source) or (is_sampling and user.all_input_nodes[0] is source)


def _list_sliced_sources(node: Any, meta_tensors: dict[fx.Node, Tensor]) -> list[str]:
    """Return the names of the inputs of which the pointwise program in `node` does not read every channel."""
    sources = node.args[: node.kwargs["operand_count"]]
    unread_channels = {source.name: set(range(meta_tensors[source].shape[-1])) for source in sources}
    for source, start in zip(sources, node.kwargs["channel_offsets"], strict=False):
        unread_channels[source.name].difference_update(range(start, start + node.kwargs["output_channels"]))
    return [name for name, channels in unread_channels.items() if channels]


def _drops_elements(node: fx.Node, source: fx.Node) -> bool:
    """Return whether `node` can omit elements of `source`, as a slice, a negative padding or a row map does."""
    if source.name in node.meta.get(SLICED_SOURCES_KEY, ()):
        return True
    if node.target == aten.constant_pad_nd.default:
        return min(get_node_arguments(node)["pad"], default=0) < 0
    has_cropping_map = any(operand.meta.get(DROPS_ELEMENTS_KEY) for operand in node.all_input_nodes)
    return has_cropping_map or _get_overload_packet(node) in SUBSET_OPS


def _get_overload_packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _insert_guards(graph: Graph, guarded_nodes: Sequence[fx.Node], meta_tensors: dict[fx.Node, Tensor]) -> None:
    fx_graph = graph.fx_graph
    insert_call = fx_graph.call_function
    total_sum = None
    for node in sorted(guarded_nodes):
        with fx_graph.inserting_before(node.next):
            node_sum = insert_call(aten.sum.dim_IntList, (node, list(range(meta_tensors[node].ndim))))
            total_sum = node_sum if total_sum is None else insert_call(aten.add.Tensor, (total_sum, node_sum))
    with fx_graph.inserting_before(fx_graph.output_node()):
        is_finite = insert_call(
            aten.lt.Scalar, (insert_call(aten.abs.default, (total_sum,)), torch.finfo(torch.float).max)
        )
        nan = graph.add_constant("nan", torch.tensor(torch.nan))
        for result in dict.fromkeys(graph.output_nodes):
            fx_graph.output_node().replace_input_with(result, insert_call(aten.where.self, (is_finite, result, nan)))
