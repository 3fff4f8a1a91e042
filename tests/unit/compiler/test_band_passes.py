"""Tests of the fusions of band layers and static quantizers, through the whole pipeline."""

import pytest
import torch

from camoquant.compiler.pipeline import compile_graph, find_fused_nodes
from support.band_graphs import add_band_layer, add_channel_layer, add_merged_windows, add_shifted_windows
from support.graph_builder import GraphBuilder
from support.graph_comparison import assert_graphs_are_equivalent

aten = torch.ops.aten


def add_layer_norm(builder, x):
    return builder.add_call(aten.layer_norm.default, x, [64], torch.rand(64) + 0.5, torch.randn(64), 0.01)


def add_window_block(builder, x):
    windows = add_band_layer(builder, add_shifted_windows(builder, add_layer_norm(builder, x)))
    return builder.add_call(aten.add.Tensor, add_merged_windows(builder, add_band_layer(builder, windows)), x)


def add_normalized_windows(builder, x):
    windows = add_band_layer(builder, add_layer_norm(builder, add_shifted_windows(builder, x)))
    return add_merged_windows(builder, windows)


def add_windows_with_two_users(builder, x):
    windows = add_shifted_windows(builder, x)
    return builder.add_call(aten.add.Tensor, add_band_layer(builder, windows), windows)


def add_crop(builder, x):
    rolled = builder.add_call(aten.roll.default, add_band_layer(builder, x), [1], [1])
    return builder.add_call(aten.slice.Tensor, rolled, 1, 0, 3)


def add_repeated_rows(builder, x):
    return builder.add_call(aten.index_select.default, add_band_layer(builder, x), 1, torch.tensor([1, 1, 3, 0]))


def add_band_mlp(builder, x, shape=(4, 6), tile=(2, 3), **first_options):
    hidden = add_band_layer(builder, x, "LowBitBandGemm_Gelu", **first_options)
    hidden = builder.add_reshape(builder.add_reshape(hidden, -1, 24, 64), -1, *shape, 64)
    return add_band_layer(builder, hidden, tile=tile)


def add_channel_mlp(builder, x, **first_options):
    hidden = add_channel_layer(builder, x, "LowBitGemm_Relu", **first_options)
    return add_channel_layer(builder, add_channel_layer(builder, hidden, "LowBitGemm_Gelu"))


def add_mixed_mlp(builder, x):
    hidden = builder.add_call(aten.relu.default, builder.add_linear(add_layer_norm(builder, x)))
    return add_channel_layer(builder, hidden)


def add_filtered_bands(builder, x):
    return add_band_layer(builder, builder.add_call(aten.gelu.default, builder.add_depthwise(x)))


def compile_nodes(add_nodes, **options):
    """Return the graph that `add_nodes` builds with `options`, its compiled copy, and that copy's op types."""
    builder = GraphBuilder(4, 6, 64)
    source = builder.add_call(aten.tanh.default, builder.add_linear(builder.input_node))
    graph = builder.finish_graph(add_nodes(builder, source, **options))
    compiled_graph = compile_graph(graph, "fp16")
    op_types = " ".join(fused_op.name for _, fused_op in find_fused_nodes(compiled_graph)[1:])
    for name, abbreviation in {"DctBandQuantize": "Dct", "ChannelQuantize": "Q", "LowBit": ""}.items():
        op_types = op_types.replace(name, abbreviation)
    return graph, compiled_graph, op_types


@pytest.mark.parametrize(
    ("add_nodes", "expected_op_types"),
    [
        (add_window_block, "Norm_GatherRows_Dct BandGemm Dct BandGemm_ScatterRows_Add"),
        (add_normalized_windows, "GatherRows_Norm_Dct BandGemm_ScatterRows"),
        (add_band_mlp, "Dct BandGemm_Gelu_OutputDct BandGemm"),
        (add_channel_mlp, "Q_Gemm_Relu_OutputQ Gemm_Gelu_OutputQ Gemm"),
        (add_filtered_bands, "Depthwise_Gelu_Dct BandGemm"),
    ],
)
def test_pattern_is_fused_and_preserves_the_output(add_nodes, expected_op_types):
    graph, compiled_graph, op_types = compile_nodes(add_nodes)
    assert op_types == expected_op_types
    assert_graphs_are_equivalent(graph, compiled_graph, batch_sizes=(1, 3))


@pytest.mark.parametrize(
    ("add_nodes", "options", "unexpected_name"),
    [
        (add_windows_with_two_users, {}, "GatherRows_Dct"),
        (add_crop, {}, "ScatterRows"),
        (add_repeated_rows, {}, "ScatterRows"),
        (add_band_mlp, {"tile": (4, 3)}, "Output"),
        (add_band_mlp, {"shape": (8, 3)}, "Output"),
        (add_band_mlp, {"col_scale": 1000.0}, "Output"),
        (add_channel_mlp, {"col_scale": 1000.0}, "Relu_Output"),
        (add_mixed_mlp, {}, "Output"),
    ],
)
def test_near_miss_is_not_fused(add_nodes, options, unexpected_name):
    assert unexpected_name not in compile_nodes(add_nodes, **options)[2]


@pytest.mark.parametrize("add_nodes", [add_band_mlp, add_channel_mlp])
def test_static_output_quantizer_needs_no_overflow_guard(add_nodes):
    builder = GraphBuilder(4, 6, 64)
    output = add_nodes(builder, builder.input_node)
    graph = compile_graph(builder.finish_graph(builder.add_call(aten.amax.default, output, [-1])), "fp16")
    assert any("Output" in fused_op.name for _, fused_op in find_fused_nodes(graph))
    assert graph.output_nodes[0].target == aten.amax.default
