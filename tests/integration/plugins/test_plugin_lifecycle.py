"""Tests that run custom nodes through the plugin life cycle: create, serialize, recreate and enqueue."""

import math

import numpy as np
import pytest
import torch
from onnx import helper, numpy_helper
from torch.utils import _pytree as pytree

from camoquant.compiler.onnx.conversion import PLUGIN_ATTRIBUTES
from camoquant.ir.ops.fused_op import ACTIVATION_OPERAND_NAMES, FusedOp
from camoquant.serialization.calibrated_directory import load_calibrated_directory
from camoquant.serialization.onnx_file import list_custom_nodes, load_onnx
from camoquant.validation.parity.onnx_graph import OnnxGraph
from camoquant.validation.parity.probe import generate_probe_segments
from camoquant.validation.parity.tolerances import TOLERANCES
from support.cases import assert_matches_reference
from support.fused_op_cases import generate_fused_op_case
from support.fused_op_parameters import list_fused_op_parameters
from support.guard_pages import copy_with_guard_pages
from support.markers import parametrize_deployment_artifacts
from support.plugin_harness import run_plugin


def generate_node_cases(calibrated_directory, onnx_files, precision, batch_size):
    """Yield each custom node with its inputs, its preallocated outputs, and (comparator, expected) for each output."""
    calibrated_model = load_calibrated_directory(calibrated_directory)
    model = load_onnx(onnx_files[precision]).model
    images = np.random.default_rng(batch_size).standard_normal(
        (batch_size, 3, *calibrated_model.processing.size), np.float32
    )
    inputs = {"image": torch.from_numpy(images)}
    [segment] = generate_probe_segments(OnnxGraph(model), inputs, TOLERANCES[precision], math.inf)
    probe_model = segment.create_model()
    probe_outputs = {
        node.input[0]: segment.outputs[node.name] for node in probe_model.graph.node if node.name in segment.outputs
    }
    initializers = {tensor.name: numpy_helper.to_array(tensor) for tensor in probe_model.graph.initializer}
    tensors = {name: torch.tensor(array) for name, array in (initializers | segment.feed).items()}
    for node in list_custom_nodes(probe_model):
        inputs = [copy_with_guard_pages(tensors[name]) for name in node.input]
        probe_checks = [probe_outputs[name] for name in node.output]
        fused_op = FusedOp.from_op_type(node.op_type)
        dtypes = (
            [torch.int8, torch.float32]
            if fused_op.has_quantized_output
            else [inputs[fused_op.operand_names.index(fused_op.dtype_operand_name)].dtype]
        )
        outputs = [
            copy_with_guard_pages(torch.full_like(check.expected, 99, dtype=dtype))
            for check, dtype in zip(probe_checks, dtypes, strict=True)
        ]
        yield node, inputs, outputs, [(check.comparator, check.expected) for check in probe_checks]


# test_onnxruntime_operators.py runs the FP32 files of the slow cases on the same kernels.
@parametrize_deployment_artifacts(
    ["precision", "batch_size"], [("fp16", 1), ("fp32", 3)], slow_cases=[("axisq", "fp32", 3), ("auto", "fp32", 3)]
)
def test_every_node_of_an_exported_file_matches_the_simulation(
    tensorrt_include_directory, deployment_artifacts, precision, batch_size
):
    for node, inputs, outputs, comparisons in generate_node_cases(*deployment_artifacts, precision, batch_size):
        assert run_plugin(tensorrt_include_directory, node, inputs, outputs) is None, node.name
        for output, (comparator, expected) in zip(outputs, comparisons, strict=True):
            assert comparator(output, expected), node.name


def create_plugin_case(op_type):
    """Return an ONNX node of `op_type`, its inputs, its preallocated outputs and its attributes."""
    fused_op, operands, attributes = generate_fused_op_case(
        op_type, feature_map_shape=None if "Band" in op_type or "Patches" in op_type else (2, 3, 4)
    )
    node = helper.make_node(op_type, [], [], **attributes, **PLUGIN_ATTRIBUTES)
    expected = fused_op(*operands, **attributes)
    return (
        node,
        [copy_with_guard_pages(tensor) for tensor in operands],
        pytree.tree_map(lambda tensor: copy_with_guard_pages(torch.full_like(tensor, 99)), expected),
        attributes,
    )


@pytest.mark.parametrize("op_type", list_fused_op_parameters())
def test_every_fused_op_has_a_plugin(tensorrt_include_directory, op_type):
    node, inputs, outputs, attributes = create_plugin_case(op_type)
    assert run_plugin(tensorrt_include_directory, node, inputs, pytree.tree_leaves(outputs)) is None
    assert_matches_reference(FusedOp.from_op_type(op_type), inputs, attributes, outputs)


@pytest.mark.parametrize(
    "op_type", ["Norm_BalancedQuantize_LowBitGemm_Add", "BalancedQuantize", "BiasedTokenAttention"]
)
def test_constants_need_no_vector_alignment(tensorrt_include_directory, op_type):
    node, inputs, outputs, attributes = create_plugin_case(op_type)
    fused_op = FusedOp.from_op_type(op_type)
    misaligned_inputs = [
        tensor
        if operand_name in ACTIVATION_OPERAND_NAMES
        else tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
        for operand_name, tensor in zip(fused_op.operand_names, inputs, strict=True)
    ]
    assert any(tensor.data_ptr() % 16 for tensor in misaligned_inputs)
    assert run_plugin(tensorrt_include_directory, node, misaligned_inputs, pytree.tree_leaves(outputs)) is None
    assert_matches_reference(fused_op, inputs, attributes, outputs)


@pytest.mark.parametrize(
    "op_type",
    [
        "Norm_DctBandQuantize",
        "Depthwise_GeluGate_ChannelQuantize",
        "Norm_ChannelQuantize_LowBitGemm_Add",
        "LowBitConv_Add",
        "LowBitBandGemm_Add",
        "BiasedTokenAttention",
        "MaskedChannelAttention",
    ],
)
def test_operand_with_invalid_shape_or_dtype_is_rejected(tensorrt_include_directory, op_type):
    node, inputs, outputs, _ = create_plugin_case(op_type)

    def run_with_input(index, tensor):
        return run_plugin(
            tensorrt_include_directory,
            node,
            [*inputs[:index], tensor, *inputs[index + 1 :]],
            pytree.tree_leaves(outputs),
        )

    for index, tensor in enumerate(inputs):
        axis = 1 if tensor.ndim > 1 else 0
        if index:
            assert run_with_input(index, tensor.narrow(axis, 1, tensor.shape[axis] - 1)) in (
                "configurePlugin",
                "getOutputShapes",
            )
        assert (
            run_with_input(index, tensor.to(torch.int32 if tensor.dtype == torch.int8 else torch.int8))
            == "supportsFormatCombination"
        )
    node.attribute.remove(next(attribute for attribute in node.attribute if "plugin" not in attribute.name))
    assert run_with_input(0, inputs[0]) == "createPlugin"


@pytest.mark.parametrize(
    ("changes", "failed_method", "message"),
    [
        ({"bits": 9}, "createPlugin", "bits=9 must be an integer from 1 to 8."),
        ({"rotation": 3}, "configurePlugin", "rotation=3 must be a power of two that divides channels="),
    ],
)
def test_plugin_logs_the_invalid_attribute(tensorrt_include_directory, capfd, changes, failed_method, message):
    _, inputs, outputs, attributes = create_plugin_case("BalancedQuantize")
    node = helper.make_node("BalancedQuantize", [], [], **attributes | changes, **PLUGIN_ATTRIBUTES)
    assert run_plugin(tensorrt_include_directory, node, inputs, pytree.tree_leaves(outputs)) == failed_method
    assert f"camoquant BalancedQuantize: {message}" in capfd.readouterr().err
