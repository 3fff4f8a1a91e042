"""The probe: ONNX models in which each custom node and each float subgraph of a file reads only graph inputs.

The inputs are the reference implementation's values, so an error in one node cannot propagate to another. The probe is
split into segments to bound the memory of its inputs and expected outputs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import onnx
from numpy.typing import NDArray
from onnx import helper
from torch import Tensor

from camoquant.backends.torch.runner import NamedTensors
from camoquant.ir.ops.fused_op import ACTIVATION_OPERAND_NAMES, QUANTIZED_OPERAND_NAMES, FusedOp
from camoquant.validation.parity.comparators import TensorComparator, compare_float_subgraph_outputs, create_comparators
from camoquant.validation.parity.onnx_graph import OnnxGraph, OnnxNode, iterate_input_names
from camoquant.validation.parity.standard_ops import upcast_float16
from camoquant.validation.parity.tolerances import Tolerances


class ProbeOutput(NamedTuple):
    """The check of one output of a probe segment."""

    node_name: str
    """The custom node, or the model output, to report if the check fails."""
    expected: Tensor
    comparator: TensorComparator


@dataclass
class ProbeSegment:
    """The nodes, inputs and expected outputs of one probe model."""

    graph: OnnxGraph
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    feed: dict[str, NDArray] = field(default_factory=dict)
    outputs: dict[str, ProbeOutput] = field(default_factory=dict)
    """By output name, in execution order."""
    original_names: dict[str, str] = field(default_factory=dict)
    """For each value that a node of the segment computes, the file's name of the value with the same type."""

    @property
    def byte_count(self) -> int:
        """The total size of the inputs and the expected outputs."""
        input_byte_count = sum(array.nbytes for array in self.feed.values())
        return input_byte_count + sum(output.expected.nbytes for output in self.outputs.values())

    def create_model(self) -> onnx.ModelProto:
        """Return the segment as a model with static input shapes, and only the constants and functions it uses."""
        source_model = self.graph.model
        model = onnx.ModelProto(ir_version=source_model.ir_version, opset_import=source_model.opset_import)
        graph = model.graph
        graph.name = "probe"
        graph.node.extend(self.nodes)
        for name, array in self.feed.items():
            graph.input.append(
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            )
        for name, original_name in self.original_names.items():
            value_info = self.graph.value_infos.get(original_name)
            if name in self.outputs:
                is_constant = original_name in self.graph.constants
                element_type = (
                    helper.np_dtype_to_tensor_dtype(self.graph.constants[original_name].numpy().dtype)
                    if is_constant
                    else self.graph.value_infos[original_name].type.tensor_type.elem_type
                )
                graph.output.append(helper.make_tensor_value_info(name, element_type, None))
            elif value_info:
                graph.value_info.add(name=name, type=value_info.type)
        input_names = {name for node in self.nodes for name in iterate_input_names(node)}
        graph.initializer.extend(tensor for tensor in source_model.graph.initializer if tensor.name in input_names)
        op_types = {node.op_type for node in self.nodes}
        model.functions.extend(function for function in source_model.functions if function.name in op_types)
        return model


def generate_probe_segments(
    graph: OnnxGraph, inputs: NamedTensors, tolerances: Tolerances, max_byte_count: float
) -> Iterator[ProbeSegment]:
    """Evaluate a file's nodes with their reference implementations, and yield the probe's segments in order.

    Args:
        graph: The file's graph.
        inputs: A batch for each input of `graph`.
        tolerances: The tolerances of the file's precision.
        max_byte_count: A segment ends at the first node at which its `byte_count` reaches this limit.
    """
    builder = _ProbeBuilder(graph, tolerances)
    values = {name: _Value(upcast_float16(tensor), {}, set()) for name, tensor in graph.constants.items()}
    values |= {name: _Value(tensor, {name: tensor}, set()) for name, tensor in inputs.items()}
    for node in graph.nodes:
        graph.execute_node(node, values, builder.execute_node)
        if isinstance(node.target, FusedOp) and builder.segment.byte_count >= max_byte_count:
            yield builder.segment
            builder.segment = ProbeSegment(graph)
    for name in graph.output_names:
        builder.add_float_subgraph(name, name, values[name])
    yield builder.segment


class _Value(NamedTuple):
    """A value of the file, with the float subgraph that computes it. The subgraph's inputs live as long as it does."""

    tensor: Any
    subgraph_inputs: dict[str, Tensor]
    """The model inputs and the custom nodes' outputs that the subgraph reads, in their declared dtypes."""
    subgraph_nodes: set[OnnxNode]


class _ProbeBuilder:
    """An executor that adds the checks of each custom node to the current segment."""

    def __init__(self, graph: OnnxGraph, tolerances: Tolerances) -> None:
        self.segment = ProbeSegment(graph)
        self._graph = graph
        self._tolerances = tolerances
        self._node_indices = {node: index for index, node in enumerate(graph.nodes)}

    def execute_node(self, node: OnnxNode, inputs: Sequence[_Value]) -> list[_Value]:
        if isinstance(node.target, FusedOp):
            return self._add_custom_node(node, node.target, inputs)
        subgraph_inputs = {name: tensor for value in inputs for name, tensor in value.subgraph_inputs.items()}
        subgraph_nodes = {node}.union(*(value.subgraph_nodes for value in inputs))
        outputs = node.compute_outputs([value.tensor for value in inputs])
        return [_Value(output, subgraph_inputs, subgraph_nodes) for output in outputs]

    def add_float_subgraph(self, node_name: str, value_name: str, value: _Value) -> None:
        """Add the standard nodes that compute a value, and a check against their FP32 evaluation.

        Args:
            node_name: The consumer of the value, which a failure is reported at.
            value_name: The value's name in the file.
            value: The value and its subgraph.
        """
        segment = self.segment
        segment.feed |= {name: tensor.numpy() for name, tensor in value.subgraph_inputs.items()}
        for node in sorted(value.subgraph_nodes, key=self._node_indices.__getitem__):
            if node.proto.output[0] not in segment.original_names:
                segment.nodes.append(node.proto)
                segment.original_names |= {name: name for name in node.proto.output if name}
        comparator = partial(compare_float_subgraph_outputs, tolerances=self._tolerances)
        self._add_output(value_name, value_name, ProbeOutput(node_name, upcast_float16(value.tensor), comparator))

    def _add_custom_node(self, node: OnnxNode, fused_op: FusedOp, inputs: Sequence[_Value]) -> list[_Value]:
        segment, node_index = self.segment, self._node_indices[node]
        probe_node = onnx.NodeProto()
        probe_node.CopyFrom(node.proto)
        operands = [value.tensor for value in inputs]
        for index, (operand_name, name) in enumerate(zip(fused_op.operand_names, node.input_names, strict=True)):
            if operand_name in ACTIVATION_OPERAND_NAMES:
                if operand_name not in QUANTIZED_OPERAND_NAMES:
                    self.add_float_subgraph(node.name, name, inputs[index])
                operands[index] = self._graph.cast_to_declared_dtype(name, operands[index]).contiguous()
                probe_node.input[index] = f"node_{node_index}:{operand_name}"
                segment.feed[probe_node.input[index]] = operands[index].numpy()
            elif fused_op.rounding_index is not None:  # It rounds an intermediate to the dtype of the bias.
                operands[index] = self._graph.cast_to_declared_dtype(name, operands[index])
        segment.nodes.append(probe_node)
        comparators = create_comparators(fused_op, operands, node.attributes, self._tolerances)
        outputs = []
        for index, (name, expected) in enumerate(zip(node.proto.output, node.compute_outputs(operands), strict=True)):
            probe_node.output[index] = probe_name = f"{name}:computed"
            segment.original_names[probe_name] = name
            self._add_output(probe_name, name, ProbeOutput(node.name, expected, comparators[index]))
            tensor = self._graph.cast_to_declared_dtype(name, expected)
            outputs.append(_Value(tensor, {name: tensor}, set()))
        return outputs

    def _add_output(self, probe_name: str, original_name: str, output: ProbeOutput) -> None:
        """Output the segment's value `probe_name`, which has the type of the file's `original_name`, as `output`."""
        output_name = f"probe_output_{len(self.segment.outputs)}"
        self.segment.nodes.append(helper.make_node("Identity", [probe_name], [output_name], output_name))
        self.segment.original_names[output_name] = original_name
        self.segment.outputs[output_name] = output
