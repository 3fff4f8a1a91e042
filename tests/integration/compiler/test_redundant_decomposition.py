"""Tests that the export decomposes a program only if the decomposition would change its operators."""

from collections import Counter
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch.export import ExportedProgram

from camoquant.compiler.onnx import conversion
from camoquant.compiler.pipeline import compile_graph
from camoquant.data.signature import ModelSignature, TensorSpec
from camoquant.ir.graph import Graph
from camoquant.serialization.calibrated_directory import load_calibrated_directory


@pytest.fixture
def run_decompositions_spy():
    original_method = ExportedProgram.run_decompositions
    with mock.patch.object(ExportedProgram, "run_decompositions", autospec=True, side_effect=original_method) as spy:
        yield spy


def count_nodes(model):
    """Return the number of nodes of `model` for each op type and set of attributes."""
    return Counter(
        (node.op_type, *sorted(attribute.SerializeToString() for attribute in node.attribute))
        for node in model.graph.node
    )


def test_skipping_the_decomposition_preserves_the_nodes(tiny_directory, run_decompositions_spy, monkeypatch):
    graph = compile_graph(load_calibrated_directory(tiny_directory).graph, "fp16")
    actual_model = conversion.convert_to_onnx(graph, "fp16")
    assert run_decompositions_spy.call_count == 0
    monkeypatch.setattr(conversion, "skip_redundant_decomposition", nullcontext)
    assert count_nodes(actual_model) == count_nodes(conversion.convert_to_onnx(graph, "fp16"))
    assert run_decompositions_spy.call_count == 1


def test_operator_without_a_translation_is_decomposed(run_decompositions_spy):
    graph = Graph(ModelSignature((TensorSpec("image", (4, 4)),), (TensorSpec("prediction", (4,)),)))
    graph.fx_graph.output((graph.fx_graph.call_function(torch.ops.aten.var.dim, (*graph.add_inputs(), [1])),))
    assert conversion.convert_to_onnx(graph, "fp32").graph.node and run_decompositions_spy.call_count == 1
