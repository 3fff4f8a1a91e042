"""Static upper bounds, valid for every input, on the magnitudes in a compiled graph. Infinity means unknown."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from camoquant.compiler.rewriter import get_fused_attributes, get_node_arguments
from camoquant.ir.allowlist import DATA_MOVEMENT_OPS
from camoquant.ir.graph import Graph
from camoquant.ir.ops.definition import BoundInputs, compute_max_magnitude, get_definition
from camoquant.ir.ops.fused_op import FusedOp
from camoquant.ir.schemas.constants import ScaleScope

aten = torch.ops.aten

MAX_INPUT_MAGNITUDE = 256.0
"""Covers both raw pixel values in 0..255 and normalized pixel values."""
NON_EXPANDING_OPS = DATA_MOVEMENT_OPS | {
    *(aten.relu.default, aten.gelu.default, aten.silu.default, aten.hardswish.default, aten._to_copy.default),
    *(aten.max_pool2d.default, aten.avg_pool2d.default, aten.adaptive_avg_pool2d.default, aten.mean.dim),
    *(aten.upsample_bilinear2d.vec, aten.upsample_nearest2d.vec, aten.grid_sampler_2d.default, aten.amax.default),
}
UNIT_RANGE_OPS = {aten.sigmoid.default, aten.tanh.default, aten.softmax.int, aten.hardsigmoid.default}

NodeShapes = Mapping[fx.Node, Sequence[int]]


def compute_magnitude_bounds(graph: Graph, shapes: NodeShapes) -> dict[fx.Node, float]:
    """Return an upper bound on the magnitude of each node of `graph`, whose tensor shapes are `shapes`.

    The bound of a quantizer applies to its codes times their row scale.
    """
    # The range of another input than the image, such as a depth map or coordinates, is unknown.
    is_image_model = len(graph.signature.inputs) == 1 and graph.signature.primary_input.is_rgb_image
    bounds = dict.fromkeys(graph.input_nodes, MAX_INPUT_MAGNITUDE if is_image_model else math.inf)
    for node in graph.fx_graph.nodes:
        if node.op == "get_attr":
            bounds[node] = compute_max_magnitude(graph.constants[node.name])
        elif node.op == "call_function":
            is_fused_op = isinstance(node.target, FusedOp)
            bound = (
                _compute_fused_op_bound(graph, node, bounds)
                if is_fused_op
                else _compute_aten_op_bound(graph, node, bounds, shapes)
            )
            bounds[node] = math.inf if math.isnan(bound) else bound
    return bounds


def has_fixed_scale(node: fx.Node) -> bool:
    """Return whether `node` contains a quantizer whose scale does not depend on the input."""
    return isinstance(node.target, FusedOp) and node.target.get_scale_scope(node.kwargs) == ScaleScope.FIXED


def has_static_output_quantizer(node: fx.Node) -> bool:
    """Return whether `node` ends with an output quantizer whose scale does not depend on the input."""
    attributes = node.target.resolve_attributes(node.kwargs) if isinstance(node.target, FusedOp) else {}
    return attributes.get("output_scope") == ScaleScope.FIXED


def _compute_aten_op_bound(graph: Graph, node: fx.Node, bounds: Mapping[fx.Node, float], shapes: NodeShapes) -> float:
    def get_bound(operand: Any) -> float:
        return bounds[operand] if isinstance(operand, fx.Node) else abs(operand or 0)

    if node.target == aten.cat.default:
        return max(map(get_bound, node.all_input_nodes))
    if node.target in (aten.slice_scatter.default, aten.select_scatter.default, aten.constant_pad_nd.default):
        return max(*map(get_bound, node.all_input_nodes), get_bound(get_node_arguments(node).get("value")))
    if node.target in NON_EXPANDING_OPS or not isinstance(node.target, torch._ops.OpOverload):  # Includes getitem.
        return max(map(get_bound, node.all_input_nodes[:1]), default=math.inf)
    if node.target in UNIT_RANGE_OPS:
        return 1.0
    arguments = get_node_arguments(node)
    if node.target == aten.hardtanh.default:
        return max(abs(arguments["min_val"]), abs(arguments["max_val"]))
    if node.target in (aten.add.Tensor, aten.sub.Tensor):
        return get_bound(arguments["self"]) + abs(arguments["alpha"]) * get_bound(arguments["other"])
    if node.target in (aten.mul.Tensor, aten.mul.Scalar):
        return get_bound(arguments["self"]) * get_bound(arguments["other"])
    if node.target == aten.matmul.default:
        left_operand, right_operand = node.all_input_nodes[0], node.all_input_nodes[-1]
        return (
            1 if left_operand.target == aten.softmax.int else shapes[left_operand][-1] * bounds[left_operand]
        ) * bounds[right_operand]
    if node.target == aten.layer_norm.default:
        weight_bound = 1.0 if arguments["weight"] is None else get_bound(arguments["weight"])
        return math.prod(arguments["normalized_shape"]) ** 0.5 * weight_bound + get_bound(arguments["bias"])
    if node.target in (aten.convolution.default, aten.linear.default) and not arguments.get("transposed"):
        weight = graph.get_constant(arguments["weight"])
        weight_bound = math.inf if weight is None else compute_max_magnitude(weight.abs().flatten(1).sum(1))
        return get_bound(arguments["input"]) * weight_bound + get_bound(arguments["bias"])
    return math.inf


def _compute_fused_op_bound(graph: Graph, node: Any, bounds: Mapping[fx.Node, float]) -> float:
    operands = dict(zip(node.target.operand_names, node.args, strict=True))
    attributes = get_fused_attributes(node)
    constants = {name: graph.constants[operand.name] for name, operand in operands.items() if operand.op == "get_attr"}
    operand_bounds = {name: bounds[operand] for name, operand in operands.items()}
    bound = bounds[node.args[0]]
    for op in node.target.ops:
        bound = get_definition(op).compute_bound(BoundInputs(bound, operand_bounds, constants, attributes))
    return bound
