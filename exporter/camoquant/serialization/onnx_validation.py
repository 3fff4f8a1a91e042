"""Validation of the node attributes of an ONNX graph."""

from typing import Any

import onnx

from camoquant._utils.errors import ArtifactError
from camoquant.ir.schemas.shapes import Shape
from camoquant.serialization.attributes import CustomNode, validate_custom_node, validate_standard_attributes


def get_node_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """Return the attribute values of `node` by name."""
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def validate_graph(source_file: object, graph: onnx.GraphProto, custom_domain: str) -> None:
    """Raise `ArtifactError` for an attribute that is out of range or contradicts the graph's stored shapes.

    Args:
        source_file: The file to name in error messages.
        graph: The graph to validate.
        custom_domain: The operator domain of camoquant's nodes.
    """
    value_infos = {value.name: value for value in (*graph.input, *graph.value_info, *graph.output)}
    initializers = {tensor.name: tensor for tensor in graph.initializer}

    def get_shape(name: str) -> Shape | None:
        if name in initializers:
            return list(initializers[name].dims)
        return (
            [axis.dim_value or None for axis in value_infos[name].type.tensor_type.shape.dim]
            if name in value_infos
            else None
        )

    quantizers: dict[str, CustomNode] = {}
    for node in graph.node:
        try:
            attributes = get_node_attributes(node)
        except ValueError as error:
            raise ArtifactError(
                f"{source_file} is damaged: node {node.name} has an invalid attribute: {error}"
            ) from error
        if node.domain != custom_domain:
            validate_standard_attributes(source_file, node.name or node.op_type, attributes)
            continue
        first_input, first_output = next(iter(node.input), ""), next(iter(node.output), "")
        shapes = [get_shape(name) for name in node.input]
        quantizer = quantizers.get(first_input)
        custom_node = CustomNode(node.name, node.op_type, attributes, shapes, get_shape(first_output), quantizer)
        if validate_custom_node(source_file, custom_node).has_quantized_output:
            quantizers[first_output] = custom_node
