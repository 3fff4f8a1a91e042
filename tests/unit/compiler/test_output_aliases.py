"""Tests of the export of a graph whose outputs are inputs or other outputs."""

from dataclasses import replace

import numpy as np
import onnxruntime
import torch

from camoquant.compiler.onnx.conversion import convert_to_onnx
from camoquant.compiler.pipeline import compile_graph
from camoquant.data.signature import TensorSpec
from support.graph_builder import GraphBuilder

aten = torch.ops.aten


def test_aliased_outputs_keep_the_names_of_the_signature():
    builder = GraphBuilder(2, 8)
    rectified = builder.add_call(aten.relu.default, builder.input_node)
    outputs = {"first": rectified, "repeated": rectified, "input_copy": builder.input_node}
    outputs["full_slice"] = builder.add_call(aten.slice.Tensor, builder.input_node, 1)
    graph = builder.finish_graph(tuple(outputs.values()))
    signature = replace(graph.signature, outputs=tuple(TensorSpec(name, (2, 8)) for name in outputs))
    model = convert_to_onnx(compile_graph(replace(graph, signature=signature), "fp32"), "fp32")
    image = torch.randn(3, 2, 8).numpy()
    actual = onnxruntime.InferenceSession(model.SerializeToString()).run(list(outputs), {"image": image})
    np.testing.assert_array_equal(actual, [image.clip(0), image.clip(0), image, image])
