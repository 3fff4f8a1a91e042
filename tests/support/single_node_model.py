"""Helpers that build and run an ONNX model with one custom node, in the format that `export` writes."""

import onnx_ir as ir
import torch

from camoquant.compiler.onnx.functions import add_function_bodies
from support.cases import convert_to_fused_op


def build_single_node_model(operator, inputs, attributes, initializer_names=()):
    """Build an ONNX model that contains one custom node and its function body.

    Args:
        operator: A `FusedOp` or a single torch operator.
        inputs: The operand tensors, in order.
        attributes: The node's attributes by name.
        initializer_names: The operands to store as initializers. The other operands become graph inputs.

    Returns:
        The serialized model, and the feed for its graph inputs.
    """

    def create_value(name, tensor):
        return ir.val(name, ir.tensor(tensor).dtype, ir.Shape(tensor.shape))

    fused_op = convert_to_fused_op(operator)
    expected = operator(*inputs, **attributes)
    input_tensors = dict(zip(fused_op.operand_names, inputs, strict=True))
    operands = {name: create_value(name, tensor) for name, tensor in input_tensors.items()}
    initializers = [operands[name] for name in initializer_names if name in operands]
    for operand in initializers:
        operand.const_value = ir.tensor(input_tensors.pop(operand.name))
    expected_outputs = expected if isinstance(expected, tuple) else [expected]
    outputs = [create_value(f"out{index}", tensor) for index, tensor in enumerate(expected_outputs)]
    node = ir.node(fused_op.name, list(operands.values()), attributes, domain="camoquant", outputs=outputs)
    graph_inputs = [operands[name] for name in input_tensors]
    opset_imports = {"": 20, "camoquant": 1}
    graph = ir.Graph(
        graph_inputs, outputs, nodes=[node], initializers=initializers, opset_imports=opset_imports, name="single_node"
    )
    add_function_bodies(model := ir.Model(graph, ir_version=10))
    return ir.to_proto(model).SerializeToString(), {name: tensor.numpy() for name, tensor in input_tensors.items()}


def run_onnx_session(session, feed):
    """Run `session` on `feed`, and return the output tensor, or a tuple if there are several outputs."""
    outputs = tuple(map(torch.from_numpy, session.run(None, feed)))
    return outputs if len(outputs) > 1 else outputs[0]
