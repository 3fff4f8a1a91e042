"""Tests of the PyTorch kernel backend on the emulator."""

import pytest
import torch

from camoquant.backends.native.plugin_library import build_emulator_library
from camoquant.backends.torch.kernel_graph import KernelGraph
from camoquant.backends.torch.kernels import KernelBindings
from camoquant.backends.torch.streams import assign_streams
from camoquant.compiler.pipeline import find_fused_nodes
from camoquant.data.batches import read_batches
from camoquant.ir.example_inputs import convert_to_tensors
from camoquant.serialization.calibrated_directory import load_calibrated_directory
from camoquant.validation.parity.kernel_parity import check_kernels


@pytest.fixture(scope="module")
def calibrated_model(blocks_directory):
    return load_calibrated_directory(blocks_directory)


@pytest.fixture
def emulator_kernels(tensorrt_include_directory):
    return KernelBindings(build_emulator_library(tensorrt_include_directory), "cpu")


@pytest.fixture
def kernel_graph(emulator_kernels, calibrated_model):
    return KernelGraph(calibrated_model.graph, emulator_kernels)


def test_kernel_graph_matches_the_simulation(kernel_graph, calibrated_model):
    image = torch.randn(2, 3, *calibrated_model.processing.size)
    expected = calibrated_model.graph.run(image)
    [actual] = kernel_graph(image)
    assert (actual - expected).std() < 0.25 * (expected[0] - expected[1]).std()


def test_parity_check_reports_only_the_faulty_kernel(kernel_graph, calibrated_model, monkeypatch):
    execute_node = kernel_graph.execute_node

    def execute_with_fault(node, args, kwargs):
        return execute_node(node, args, kwargs | ({"epsilon": 0.01} if node.meta["layer"] == "pvt.mlp.fc1" else {}))

    monkeypatch.setattr(kernel_graph, "execute_node", execute_with_fault)
    checks = check_kernels(kernel_graph, [torch.randn(1, 3, *calibrated_model.processing.size)])
    assert {check.node.partition("/")[0] for check in checks if not check.verdict} == {"pvt.mlp.fc1"}


def test_branches_off_the_critical_path_get_other_streams(kernel_graph):
    stream_by_node = assign_streams(kernel_graph.graph)
    stream_by_layer = {node.meta["layer"]: stream_by_node[node] for node, _ in find_fused_nodes(kernel_graph.graph)}
    assert stream_by_layer["stem"] == stream_by_layer["pvt.attn.sr"] == stream_by_layer["head"] == 0
    assert 0 not in (stream_by_layer["pvt.attn.q"], stream_by_layer["unmasked.ffn.project_out"])


def test_kernel_graph_computes_each_output_from_several_inputs(emulator_kernels, get_signature_artifacts):
    artifacts = get_signature_artifacts("prompt")
    calibrated_model = load_calibrated_directory(artifacts.directory)
    [batch] = read_batches(sorted(artifacts.data.iterdir())[:4], calibrated_model.processing, "Reading")
    inputs, kernel_graph = convert_to_tensors(batch.inputs), KernelGraph(calibrated_model.graph, emulator_kernels)
    for actual, expected in zip(kernel_graph(*inputs), calibrated_model.graph.compute_outputs(inputs), strict=True):
        assert (actual.dtype, actual.shape) == (torch.float32, expected.shape)
        assert (actual - expected).norm() < 0.25 * (expected - expected.roll(1, 0)).norm()
    checks = check_kernels(kernel_graph, [tensor[:1] for tensor in inputs])
    assert all(check.verdict for check in checks)
    assert {check.node.partition("/")[0] for check in checks} >= {"encoder.0", "box_encoder", "scorer"}


def test_branches_of_two_inputs_get_different_streams(emulator_kernels, get_signature_artifacts):
    calibrated_model = load_calibrated_directory(get_signature_artifacts("rgbd").directory)
    graph = KernelGraph(calibrated_model.graph, emulator_kernels).graph
    stream_by_node = assign_streams(graph)
    stream_by_layer = {node.meta["layer"]: stream_by_node[node] for node, _ in find_fused_nodes(graph)}
    assert stream_by_layer["rgb_encoder.2"] != stream_by_layer["depth_encoder.2"]
    assert stream_by_layer["head"] == 0
