"""Lowering of function bodies to int8 weights and integer matmuls, for a native engine.

A function body unpacks its weights to float32 and calls MatMul, which TensorRT would fold into float32 constants. Both
operands contain integers in -128..127, so QuantizeLinear and DequantizeLinear at scale 1 are exact, and make TensorRT
store int8 weights and accumulate in int32. The parser rejects a second call to a function that contains those
operators, so the functions are inlined first.
"""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from numpy.typing import NDArray
from onnx_ir.passes import common

from camoquant._utils.errors import ArtifactError
from camoquant.backends.tensorrt.specialize import specialize_model
from camoquant.ir.schemas.code_packing import PACKING, CodePacking, find_packing_attribute_names
from camoquant.ir.schemas.expressions import pad_channel_count
from camoquant.ir.schemas.fused_schema import FusedSchema
from camoquant.serialization.onnx_file import DOMAIN, PACKED_WEIGHT_SUFFIXES


def lower_to_integer_matmuls(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return an equivalent of `model` that contains only standard operators."""
    ir_model = ir.from_proto(model)
    graph = ir_model.graph
    custom_inputs = (value for node in graph if node.domain == DOMAIN for value in node.inputs if value)
    packed_weights = {value for value in custom_inputs if str(value.name).endswith(PACKED_WEIGHT_SUFFIXES)}
    for function in ir_model.functions.values():
        for index, node in enumerate(function):  # The inliner takes quadratic time to name nodes that have no name.
            node.name = f"{function.name}_{index}"
    _disable_packing(graph)
    common.InlinePass()(ir_model)
    ir_model.opset_imports.pop(DOMAIN, None)

    constants = set(graph.initializers.values())
    weight_sources = {value: value for value in packed_weights}
    scale = _add_initializer(graph, "camoquant.unit_scale", np.array(1, np.float32))
    zero_point = _add_initializer(graph, "camoquant.zero_point", np.array(0, np.int8))
    for index, node in enumerate(list(graph)):
        inputs = [value for value in node.inputs if value]
        weight_source = next((weight_sources[value] for value in inputs if value in weight_sources), None)
        if constants.issuperset(inputs):
            constants.update(node.outputs)
            weight_sources |= dict.fromkeys(node.outputs, weight_source) if weight_source else {}
        elif weight_source and node.op_type == "MatMul":
            codes, weights = inputs
            int8_weights = _add_initializer(
                graph, f"{weight_source.name}.int8.{index}", _evaluate_int8_weights(ir_model, weights, weight_source)
            )
            quantize_node = ir.node("QuantizeLinear", [codes, scale, zero_point])
            dequantize_nodes = [
                ir.node("DequantizeLinear", [operand, scale, zero_point])
                for operand in (quantize_node.outputs[0], int8_weights)
            ]
            graph.insert_before(node, [quantize_node, *dequantize_nodes])
            for input_index, dequantize_node in enumerate(dequantize_nodes):
                node.replace_input_with(input_index, dequantize_node.outputs[0])
    ir.passes.Sequential(common.RemoveUnusedNodesPass(), common.NameFixPass())(ir_model)
    specialize_model(ir_model)
    common.NameFixPass()(ir_model)
    return ir.to_proto(ir_model)


def _disable_packing(graph: ir.Graph) -> None:
    """Keep the codes between the custom nodes of `graph` in int8, which TensorRT's matmuls read directly."""
    for node in graph:
        last_op = FusedSchema.from_op_type(node.op_type).ops[-1] if node.domain == DOMAIN else None
        names = find_packing_attribute_names(last_op) if last_op and last_op.is_quantizer else None
        if not names or not node.attributes.get_int(names.packing, 0):
            continue
        codes = node.outputs[0]
        if not codes.is_graph_output() and all(reader.domain == DOMAIN for reader in codes.consumers()):
            for target, name in ({node: names.packing} | dict.fromkeys(codes.consumers(), PACKING.name)).items():
                target.attributes[name] = ir.AttrInt64(name, CodePacking.NONE.value)
            if codes.shape is not None:
                codes.shape = ir.Shape([*codes.shape[:-1], pad_channel_count(node.attributes[names.channels].as_int())])


def _add_initializer(graph: ir.Graph, name: str, array: NDArray) -> ir.Value:
    value = ir.val(name, const_value=ir.tensor(array, name=name))
    graph.register_initializer(value)
    return value


def _evaluate_int8_weights(model: ir.Model, weights: ir.Value, packed_weights: ir.Value) -> NDArray[np.int8]:
    """Run the constant subgraph from `packed_weights` to `weights`. Evaluating one layer at a time bounds memory."""
    nodes: dict[ir.Node, None] = {}
    initializers: dict[ir.Value, None] = {}

    def collect_dependencies(value: ir.Value) -> None:
        if (producer := value.producer()) is None:
            initializers[value] = None
        elif producer not in nodes:
            for operand in filter(None, producer.inputs):
                collect_dependencies(operand)
            nodes[producer] = None

    collect_dependencies(weights)
    output_info = onnx.helper.make_tensor_value_info(str(weights.name), onnx.TensorProto.FLOAT, None)
    tensors = [ir.serde.serialize_tensor(value.const_value) for value in initializers if value.const_value]
    graph = onnx.helper.make_graph(list(map(ir.serde.serialize_node, nodes)), "weights", [], [output_info], tensors)
    opsets = [onnx.helper.make_opsetid("", model.opset_imports[""])]
    subgraph_model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=model.ir_version)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(subgraph_model.SerializeToString(), options, ["CPUExecutionProvider"])
    [weight_values] = session.run(None, {})
    if not np.array_equal(int8_values := weight_values.astype(np.int8), weight_values):
        raise ArtifactError(
            f"{packed_weights.name} unpacks to {weight_values.min()}..{weight_values.max()}, which exceeds int8."
        )
    return int8_values
