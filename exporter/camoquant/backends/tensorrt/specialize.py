"""Specialization of inlined function bodies for their attribute values.

A function body has no branches, so it computes every variant and selects one by its attributes. TensorRT-RTX would
compile that arithmetic into kernels, and it stores about 130 KB of source for each distinct kernel in the engine.
"""

import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes import common
from onnxscript import optimizer

MAX_FOLDED_ELEMENT_COUNT = 2**20


def specialize_model(model: ir.Model) -> None:
    """Fold the constants of `model` in place, and remove the nodes that become identities."""
    _fold_constants(model)
    for node in list(model.graph):
        if (operand := _find_passthrough_operand(node)) and _has_same_shape(operand, node.outputs[0]):
            node.outputs[0].replace_all_uses_with(operand)
    common.RemoveUnusedNodesPass()(model)


def _fold_constants(model: ir.Model) -> None:
    def should_fold_node(node: ir.Node) -> bool | None:
        """Exclude DequantizeLinear, which keeps the weights in int8, and Split, on which the optimizer warns."""
        return False if node.op_type in ("DequantizeLinear", "Split") else None

    size_limits = {"input_size_limit": MAX_FOLDED_ELEMENT_COUNT, "output_size_limit": MAX_FOLDED_ELEMENT_COUNT}
    optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=should_fold_node, **size_limits)


def _find_passthrough_operand(node: ir.Node) -> ir.Value | None:
    """Return the operand that `node` passes through, apart from broadcasting."""
    if node.op_type not in ("Where", "Pad", "Mul") or node.outputs[0].is_graph_output():
        return None
    first_constant, second_constant = map(_get_constant, node.inputs[:2])
    if node.op_type == "Where" and first_constant is not None and first_constant.size == 1:
        return node.inputs[1 if first_constant.item() else 2]
    if node.op_type == "Pad" and second_constant is not None and not second_constant.any():
        return node.inputs[0]
    if node.op_type == "Mul" and second_constant is not None and (second_constant == 1).all():
        return node.inputs[0]
    return None


def _has_same_shape(operand: ir.Value, result: ir.Value) -> bool:
    """Return whether `operand`, which broadcasts to `result`, already has the shape of `result`.

    Dynamic extents derive from the batch size, so they are equal.
    """
    return None not in (shapes := (_get_extents(operand), _get_extents(result))) and shapes[0] == shapes[1]


def _get_extents(value: ir.Value) -> list[int] | None:
    """Return the shape with -1 for each dynamic extent, or None if it is unknown."""
    return None if value.shape is None else [extent if isinstance(extent, int) else -1 for extent in value.shape]


def _get_constant(value: ir.Value | None) -> NDArray | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()
