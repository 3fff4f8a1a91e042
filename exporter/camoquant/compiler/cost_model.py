"""A static cost model: the kernel launch count and the activation memory traffic of a model on an H100."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from camoquant._utils.options import Precision
from camoquant.compiler.strided_views import RESHAPE_OPS
from camoquant.ir.graph import Graph, call_node
from camoquant.ir.half_precision import cast_arguments
from camoquant.ir.ops.fused_op import FusedOp
from camoquant.ir.schemas.constants import MAX_CLUSTER_ATTENTION_TOKEN_COUNT
from camoquant.ir.schemas.op_schema import OpKind
from camoquant.ir.schemas.operators.pointwise import POINTWISE_SCHEMAS
from camoquant.ir.schemas.operators.row_maps import CONCAT_ROWS
from camoquant.ir.schemas.shapes import Shape
from camoquant.serialization.onnx_file import DOMAIN, get_node_attributes

ZERO_COST_OP_TYPES = ("Constant", "Flatten", "Identity", "Reshape", "Shape", "Squeeze", "Unsqueeze")


def find_compute_nodes(model: onnx.ModelProto) -> list[tuple[onnx.NodeProto, int]]:
    """Return each compute node of `model` with its launch count, excluding reshapes, constants and shape arithmetic."""
    activation_names, compute_nodes = {value.name for value in model.graph.input}, []
    types = {value.name: value.type.tensor_type for value in (*model.graph.input, *model.graph.value_info)}
    for node in model.graph.node:
        if node.op_type == "Shape" or activation_names.isdisjoint(node.input):
            continue
        activation_names.update(node.output)
        if node.domain == DOMAIN:
            input_shape = (
                [axis.dim_value or None for axis in types[node.input[0]].shape.dim] if node.input[0] in types else []
            )
            launch_count = count_node_launches(
                FusedOp.from_op_type(node.op_type), get_node_attributes(node), input_shape
            )
            compute_nodes.append((node, launch_count))
        elif node.op_type not in ZERO_COST_OP_TYPES:
            compute_nodes.append((node, 1))
    return compute_nodes


def count_node_launches(fused_op: FusedOp, attributes: Mapping[str, Any], input_shape: Shape) -> int:
    """Return the launch count of a node of `fused_op` and `attributes`, whose first operand has `input_shape`."""
    is_channel_attention = fused_op.has_kind(OpKind.ATTENTION) and fused_op.ops[0].has_reduction_launch
    token_count = input_shape[1] if is_channel_attention and input_shape else None
    has_one_cluster_per_head = token_count is not None and token_count <= MAX_CLUSTER_ATTENTION_TOKEN_COUNT
    return 1 if has_one_cluster_per_head else fused_op.count_launches(attributes)


def count_activation_bytes(graph: Graph, precision: Precision) -> int:
    """Return the activation bytes that `graph` reads and writes per image at `precision`, excluding temporaries."""
    total_byte_count = 0

    def accumulate_byte_count(node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        nonlocal total_byte_count
        args = cast_arguments(node, args) if precision == "fp16" else args
        result = call_node(node, args, kwargs)
        if isinstance(node.target, FusedOp):
            total_byte_count += _count_tensor_bytes(result) + _count_bytes_read(node.target, args, kwargs)
        elif (
            isinstance(node.target, torch._ops.OpOverload)
            and node.target not in RESHAPE_OPS
            and _count_tensor_bytes(result)
        ):
            source_value_pairs = zip(pytree.tree_leaves(node.args), pytree.tree_leaves(args), strict=False)
            read_byte_count = _count_tensor_bytes(
                [
                    value
                    for source_node, value in source_value_pairs
                    if isinstance(source_node, fx.Node) and source_node.op != "get_attr"
                ]
            )
            total_byte_count += _count_tensor_bytes(result) + (
                min(read_byte_count, _count_tensor_bytes(result)) if node.target.is_view else read_byte_count
            )
        return result

    graph.run_on_meta_tensors(1, accumulate_byte_count)
    return total_byte_count


def _count_bytes_read(fused_op: FusedOp, operands: Sequence[Tensor], attributes: dict[str, Any]) -> int:
    activations = [
        tensor for operand, tensor in zip(fused_op.operands, operands, strict=True) if not operand.is_constant
    ]
    if fused_op.has_kind(OpKind.ATTENTION):
        return _count_tensor_bytes(activations[3:]) + _count_tensor_bytes(
            [operand[..., : attributes["heads"] * attributes["head_size"]] for operand in activations[:3]]
        )
    if fused_op.has_any_op(*POINTWISE_SCHEMAS):  # A tensor can be several operands.
        activations = list({id(tensor): tensor for tensor in activations}.values())
    if fused_op.has_any_op(CONCAT_ROWS):  # The remaining source operands are not read.
        activations = activations[: attributes["source_count"]]
    if fused_op.has_kind(OpKind.OUTPUT_QUANTIZER):
        # With two launches, the first writes the float result to the workspace and the second reads it.
        *_, quantizer_execution = fused_op.execute_ops(operands, attributes)
        workspace_byte_count = 2 * _count_tensor_bytes(quantizer_execution.operands[0])
        return _count_tensor_bytes(activations) + workspace_byte_count * (fused_op.count_launches(attributes) - 1)
    return _count_tensor_bytes(activations) * fused_op.count_launches(attributes)


def _count_tensor_bytes(values: Any) -> int:
    return sum(
        math.prod(leaf.shape) * leaf.element_size() for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor)
    )
