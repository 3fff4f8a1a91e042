"""Validation of the attributes of a stored node. The kernels index and divide by them. No torch is needed here."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from camoquant._utils.errors import ArtifactError
from camoquant.ir.schemas.fused_schema import FusedSchema
from camoquant.ir.schemas.op_schema import OpKind
from camoquant.ir.schemas.operators.output_quantizers import OUTPUT_PREFIX
from camoquant.ir.schemas.shapes import Shape
from camoquant.ir.schemas.validation import find_violation

MAX_STANDARD_EXTENT = 2**24
STANDARD_ATTRIBUTE_MINIMUMS = {"strides": 1, "dilations": 1, "kernel_shape": 1, "pads": -MAX_STANDARD_EXTENT}
"""The minimum value of each window attribute of the standard ONNX convolution and pooling operators."""


class CustomNode(NamedTuple):
    """A custom node of a calibrated directory or an ONNX file. Fields that the file omits are None or empty."""

    name: str
    op_type: str
    attributes: Mapping[str, Any]
    operand_shapes: Sequence[Shape | None]
    output_shape: Shape | None = None
    quantizer: "CustomNode | None" = None
    """The quantizer node whose codes this node reads."""


def validate_custom_node(source_file: object, node: CustomNode) -> FusedSchema:
    """Return the schema of `node`, or raise ArtifactError if `node` violates it. The file `source_file` stores it."""
    prefix = f"{source_file} is damaged: node {node.name}"
    try:
        schema = FusedSchema.from_op_type(node.op_type)
    except KeyError:
        raise ArtifactError(f"{prefix} has the type {node.op_type}, which this release does not know.") from None
    if len(schema.operands) != len(node.operand_shapes):
        raise ArtifactError(f"{prefix} has {len(node.operand_shapes)} operands, but expected {len(schema.operands)}.")
    shapes = {name: shape for name, shape in zip(schema.operand_names, node.operand_shapes, strict=True) if shape}
    if message := find_violation(schema, node.attributes, shapes, output_shape=node.output_shape):
        raise ArtifactError(f"{prefix} has an invalid attribute or shape. {message}")
    if node.quantizer:
        _validate_code_layout(prefix, node, node.quantizer)
    return schema


def _validate_code_layout(prefix: str, node: CustomNode, quantizer: CustomNode) -> None:
    # The unprefixed attributes of a node with an output quantizer describe the codes that its own matmul reads.
    has_output_quantizer = FusedSchema.from_op_type(quantizer.op_type).has_kind(OpKind.OUTPUT_QUANTIZER)
    for name in ("channels", "packing"):
        actual = node.attributes.get(name, 0)
        expected = quantizer.attributes.get(OUTPUT_PREFIX + name if has_output_quantizer else name, 0)
        if actual != expected:
            raise ArtifactError(
                f"{prefix} has {name}={actual}, but expected the {name}={expected} of its quantizer {quantizer.name}."
            )


def validate_standard_attributes(source_file: object, node_name: str, attributes: Mapping[str, Any]) -> None:
    """Raise ArtifactError if a standard ONNX node has a window attribute that is out of range.

    Args:
        source_file: The file that stores the node.
        node_name: The node's name in the error message.
        attributes: The node's attributes.
    """
    for name, minimum in STANDARD_ATTRIBUTE_MINIMUMS.items():
        values = attributes.get(name, [])
        if not isinstance(values, list) or not all(
            isinstance(value, int) and minimum <= value <= MAX_STANDARD_EXTENT for value in values
        ):
            raise ArtifactError(
                f"{source_file} is damaged: node {node_name} has {name}={values!r}, but expected only integers from "
                f"{minimum} to {MAX_STANDARD_EXTENT}."
            )
