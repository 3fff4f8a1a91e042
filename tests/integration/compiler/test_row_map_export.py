"""Tests of the ONNX file of a graph with row maps, against its calibrated graph."""

import onnx
import pytest
import torch
from onnx import numpy_helper

from camoquant.compiler.onnx.conversion import convert_to_onnx
from camoquant.compiler.pipeline import compile_graph, find_fused_nodes
from camoquant.ir.analysis.ranges import record_range
from camoquant.ir.ops import get_torch_operator
from camoquant.validation.parity.directory_parity import find_directory_mismatches
from camoquant.validation.parity.onnx_graph import OnnxGraph
from support.graph_builder import GraphBuilder
from support.row_map_graphs import add_window_block


@pytest.fixture(scope="module")
def exported_window_block():
    """Return a calibrated graph with padded and shifted windows, its FP16 ONNX model and an input."""
    torch.manual_seed(0)
    builder = GraphBuilder(3, 5, 64)
    graph = builder.finish_graph(add_window_block(builder, builder.add_linear(builder.input_node), (3, 5)))
    for node, fused_op in find_fused_nodes(graph):
        node.target = get_torch_operator(fused_op.name)
    graph.run(image := torch.randn(2, 3, 5, 64), executor=record_range)
    return graph, convert_to_onnx(compile_graph(graph, "fp16"), "fp16"), image


def test_hoisted_map_matches_the_calibrated_graph(exported_window_block):
    graph, model, image = exported_window_block
    assert "GatherRows_TokenGroupQuantize_LowBitGemm_Add" in [node.op_type for node in model.graph.node]
    assert find_directory_mismatches(OnnxGraph(model), graph, {"image": image}, "fp16") == []


@pytest.mark.parametrize("table_index", [0, 1])
def test_incorrect_table_is_reported(exported_window_block, table_index):
    graph, original_model, image = exported_window_block
    model = onnx.load_from_string(original_model.SerializeToString())
    table = [tensor for tensor in model.graph.initializer if tensor.name.endswith(".row_map")][table_index]
    table.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(table)[::-1].copy(), table.name))
    assert find_directory_mismatches(OnnxGraph(model), graph, {"image": image}, "fp16")
