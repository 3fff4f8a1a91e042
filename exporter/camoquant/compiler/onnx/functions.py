"""Assembly of the ONNX function bodies, in a form that both ONNX Runtime and TensorRT's parser read correctly."""

from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir
import onnxscript
from onnx_ir.passes.common import InlinePass, RemoveUnusedFunctionsPass

from camoquant._utils.discovery import find_instances
from camoquant.compiler.onnx import bodies
from camoquant.compiler.onnx.bodies import opset
from camoquant.ir.schemas.code_packing import PACKING, find_packing_attribute_names
from camoquant.ir.schemas.fused_schema import FusedSchema
from camoquant.ir.schemas.op_schema import OpSchema
from camoquant.ir.schemas.operators.output_quantizers import OutputOpSchema
from camoquant.serialization.onnx_file import DOMAIN, DOMAIN_VERSION

_FUNCTION_BODIES = {body.name: body for body in find_instances(bodies, onnxscript.OnnxFunction)}
"""The body of each op, which has the name of the op's schema, and the helper functions that the bodies call."""


def add_function_bodies(model: ir.Model) -> None:
    """Add a function to `model` for each custom op type, composed of the bodies of its ops in sequence."""
    nodes_by_op_type: dict[str, list[ir.Node]] = defaultdict(list)
    for node in model.graph:
        if node.domain == DOMAIN:
            nodes_by_op_type[node.op_type].append(node)
    for callers in nodes_by_op_type.values():
        _add_function(model, _compose_function(callers))
    # TensorRT does not forward attributes through nested function calls.
    InlinePass(lambda function: function.domain != DOMAIN)(model)
    RemoveUnusedFunctionsPass()(model)
    model.opset_imports.pop(opset.INLINED_OPSET.domain, None)
    for function in model.functions.values():
        function.opset_imports.pop(opset.INLINED_OPSET.domain, None)
        _prefix_value_names(function)


def _add_function(model: ir.Model, function: ir.Function) -> None:
    """Add `function` to `model`, with the bodies and helper functions that it calls."""
    model.functions[function.identifier()] = function
    for node in function.all_nodes():
        if node.domain == opset.INLINED_OPSET.domain and node.op_identifier() not in model.functions:
            callee = ir.serde.deserialize_function(_FUNCTION_BODIES[node.op_type].to_function_proto())
            for value in (*callee.inputs, *callee.outputs):
                value.type = value.shape = None  # A bare annotation would declare a float32 scalar.
            _add_function(model, callee)


def _compose_function(callers: Sequence[ir.Node]) -> ir.Function:
    """Return the function for the op type of `callers`, which also provide the attribute types."""
    example_node = callers[0]
    fused_op = FusedSchema.from_op_type(example_node.op_type)
    inputs = [ir.Value(name=name) for name in fused_op.operand_names]
    inputs_by_name = dict(zip(fused_op.operand_names, inputs, strict=True))
    values_by_name, nodes = dict(inputs_by_name), []
    if unpacking_attributes := _reference_packing_attributes(fused_op.ops[0], callers, is_quantizer=False):
        nodes.append(ir.Node(opset.INLINED_OPSET.domain, "unpack_codes", inputs[:1], unpacking_attributes))
        values_by_name["codes"] = nodes[-1].outputs[0]
    for index, op in enumerate(fused_op.ops):
        body_op = op.base if isinstance(op, OutputOpSchema) else op
        if index == fused_op.rounding_index:
            nodes.append(ir.node("CastLike", [values_by_name["x"], inputs_by_name[fused_op.dtype_operand_name]]))
            values_by_name["x"] = nodes[-1].outputs[0]
        attributes = [
            ir.RefAttr(body_name, name, example_node.attributes[name].type)
            for body_name, name in zip(body_op.attribute_names, op.attribute_names, strict=True)
            if body_name != PACKING.name
        ]
        operands = [values_by_name[name] for name in op.operand_names]
        has_multipliers = body_op.is_quantizer and PACKING in body_op.attributes
        output_names = (*op.output_names, "multipliers") if has_multipliers else op.output_names
        nodes.append(
            ir.Node(opset.INLINED_OPSET.domain, body_op.name, operands, attributes, num_outputs=len(output_names))
        )
        values_by_name.update(zip(output_names, nodes[-1].outputs, strict=True))
    if packing_attributes := _reference_packing_attributes(fused_op.ops[-1], callers, is_quantizer=True):
        operands = [values_by_name["codes"], values_by_name["multipliers"]]
        nodes.append(ir.Node(opset.INLINED_OPSET.domain, "pack_codes", operands, packing_attributes))
        values_by_name["codes"] = nodes[-1].outputs[0]
    if not fused_op.has_quantized_output:
        nodes.append(ir.node("CastLike", [values_by_name["x"], inputs_by_name[fused_op.dtype_operand_name]]))
        values_by_name["x"] = nodes[-1].outputs[0]
    outputs = [values_by_name[name] for name in fused_op.ops[-1].output_names]
    opset_imports = {"": opset.ONNX_OPSET_VERSION, opset.INLINED_OPSET.domain: DOMAIN_VERSION}
    graph = ir.Graph(inputs, outputs, nodes=nodes, opset_imports=opset_imports)
    attribute_declarations = [ir.Attr(name, ir.AttributeType.UNDEFINED, None) for name in fused_op.attribute_names]
    return ir.Function(DOMAIN, fused_op.name, graph=graph, attributes=attribute_declarations)


def _reference_packing_attributes(op: OpSchema, callers: Sequence[ir.Node], *, is_quantizer: bool) -> list[ir.Attr]:
    """Return the attributes of the stage that packs or unpacks the codes of `op`, or none if no caller needs it.

    Args:
        op: The first or the last op of `callers`. Codes between two ops are never packed.
        callers: The nodes of one op type.
        is_quantizer: Whether the stage follows a quantizer, as opposed to preceding a matmul.
    """
    names = find_packing_attribute_names(op) if op.is_quantizer == is_quantizer else None
    if not names or not any(caller.attributes.get_int(names.packing, 0) for caller in callers):
        return []
    return [ir.RefAttr(body_name, name, ir.AttributeType.INT) for body_name, name in names._asdict().items()]


def _prefix_value_names(function: ir.Function) -> None:
    """Prefix the value names in `function` with the function's name.

    TensorRT confuses a function input with any tensor of the same name in the main graph.
    """
    for node_index, node in enumerate(function):
        node.name = None
        node.metadata_props.clear()
        for output_index, value in enumerate(node.outputs):
            value.name = f"{function.name}_{node_index}_{output_index}"
    for value in function.inputs:
        value.name = f"{function.name}_{value.name}"
