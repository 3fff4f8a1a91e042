"""Tests of the conversion of transposed convolutions to quantizable layers, against the PyTorch module."""

import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from torch import nn

from camoquant.benchmark.session import export_float_onnx
from camoquant.benchmark.timing_calibration import calibrate_for_timing
from camoquant.frontend.capture.capture import capture_graph
from camoquant.frontend.capture.passes.transposed_convs import (
    convert_calibrated_transposed_convs,
    convert_transposed_convs,
)
from camoquant.frontend.models import load_model
from camoquant.ir.analysis.find_layers import find_layers
from camoquant.quantization.methods.rtn.config import RtnConfig
from camoquant.serialization.calibrated_directory import load_calibrated_directory
from support.graph_builder import GraphBuilder
from support.graph_comparison import assert_graphs_are_equivalent
from support.tiny import Lambda
from unit.frontend.test_capture import capture_verified_graph, create_trained_batch_norm

aten = torch.ops.aten
AXIS_GEOMETRIES = st.tuples(st.integers(1, 7), st.integers(1, 3), st.integers(0, 3), st.integers(0, 2))
"""The kernel size, the stride, the padding and the output padding."""


@settings(max_examples=40)
@given(rows=AXIS_GEOMETRIES, columns=AXIS_GEOMETRIES)
@example(rows=(2, 2, 0, 0), columns=(3, 3, 0, 0))
@example(rows=(4, 2, 1, 0), columns=(3, 2, 1, 1))
@example(rows=(3, 1, 1, 0), columns=(3, 1, 1, 0))
@example(rows=(2, 2, 0, 1), columns=(2, 2, 1, 0))
def test_conversion_preserves_the_output(rows, columns):
    kernel_shape, strides, padding, output_padding = map(list, zip(rows, columns, strict=True))
    assume(rows[3] < rows[1] and columns[3] < columns[1])
    builder = GraphBuilder(3, 8, 9)
    constants = (torch.randn(3, 2, *kernel_shape), torch.randn(2))
    geometry = (strides, padding, [1, 1], True, output_padding, 1)
    node = builder.add_call(aten.convolution.default, builder.input_node, *constants, *geometry)
    graph = builder.finish_graph(node)
    node.meta["val"] = graph.run(torch.zeros(1, 3, 8, 9))
    node.meta["layer"] = "up"
    converted_graph = convert_transposed_convs(graph, lambda _: True)
    assert_graphs_are_equivalent(graph, converted_graph, batch_sizes=[2])
    if all(kernel >= stride and pad >= output_pad for kernel, stride, pad, output_pad in (rows, columns)):
        assert [layer.name for layer in find_layers(converted_graph)[0]] == ["up"]


@pytest.mark.parametrize("static_capture_reason", [None, pytest.param("of the test", marks=pytest.mark.slow)])
def test_layers_keep_their_names_and_absorb_a_batch_norm(monkeypatch, static_capture_reason):
    monkeypatch.setattr(
        "camoquant.frontend.capture.capture.find_static_capture_reason", lambda *_: static_capture_reason
    )

    def forward(module, x):
        x = module.patch(module.norm(module.overlapping(x)).relu())
        return module.dilated(x + module.shared_norm(x))

    module = Lambda(
        forward,
        overlapping=nn.ConvTranspose2d(3, 4, 4, 2, 1, bias=False),
        norm=create_trained_batch_norm(4),
        patch=nn.ConvTranspose2d(4, 2, 2, 2),
        shared_norm=create_trained_batch_norm(2),
        dilated=nn.ConvTranspose2d(2, 1, 3, padding=2, dilation=2),
    )
    captured_graph = capture_verified_graph(module)
    graph = convert_transposed_convs(captured_graph, lambda _: True)
    assert_graphs_are_equivalent(captured_graph, graph, batch_sizes=[1, 3])
    [overlapping, patch], float_layer_reasons = find_layers(graph)
    assert (overlapping.name, overlapping.geometry.kernel_shape) == ("overlapping", [2, 2])
    assert (patch.name, patch.geometry, patch.is_convolution) == ("patch", None, True)
    assert float_layer_reasons == {"dilated": "transposed convolution"}
    assert [user.target for user in overlapping.node.users] == [aten.relu.default]


def test_float_layers_and_baselines_keep_the_transposed_conv(tmp_path):
    module = nn.Sequential(nn.ConvTranspose2d(3, 4, 3, 2, 1, 1), nn.ReLU(), nn.ConvTranspose2d(4, 1, 3, 2, 1, 1))
    captured_graph = capture_graph(float_model := load_model(module, size=8))
    calibrate_for_timing(float_model, captured_graph, RtnConfig(layers={"2": "float"}), tmp_path)
    calibrated_graph = load_calibrated_directory(tmp_path).graph
    assert find_layers(calibrated_graph) == ([], {"2": "transposed convolution"})
    [layer], float_layer_reasons = find_layers(convert_calibrated_transposed_convs(captured_graph, calibrated_graph))
    assert (layer.name, list(float_layer_reasons)) == ("0", ["2"])
    op_types = [node.op_type for node in export_float_onnx(captured_graph, "fp32").graph.node]
    assert (op_types.count("ConvTranspose"), op_types.count("Conv")) == (2, 0)


def test_transposed_conv_above_the_reduction_size_limit_is_not_converted(monkeypatch):
    monkeypatch.setattr("camoquant.ir.analysis.find_layers.MAX_REDUCTION_SIZE", 11)
    builder, geometry = GraphBuilder(3, 8, 9), ([2, 2], [1, 1], [1, 1], True, [0, 0], 1)
    node = builder.add_call(aten.convolution.default, builder.input_node, torch.randn(3, 2, 4, 4), None, *geometry)
    graph = builder.finish_graph(node)
    node.meta.update(val=graph.run(torch.zeros(1, 3, 8, 9)), layer="up")
    assert find_layers(convert_transposed_convs(graph, lambda _: True)) == ([], {"up": "transposed convolution"})
