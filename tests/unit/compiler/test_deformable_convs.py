"""Tests of the lowering of deformable convolutions, against ATen's grid sampling on identical inputs."""

import math

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from camoquant.compiler.pipeline import compile_graph
from support.deformable_graphs import add_tap_sampling
from support.graph_builder import GraphBuilder
from support.graph_comparison import assert_graphs_are_equivalent
from unit.compiler.test_fusion_passes import add_nchw_permute, list_op_names
from unit.compiler.test_spatial_passes import create_pairs

aten = torch.ops.aten
INPUT_SIZE = (9, 11)


def compile_sampling(
    kernel_shape=(3, 3), strides=(1, 1), padding=(1, 1), dilations=(1, 1), channel_count=8, crop=0, **options
):
    """Compile a sampling whose offsets are a convolution of its input, check the output, and return the op names."""
    builder = GraphBuilder(*INPUT_SIZE, channel_count)
    x, tap_count = add_nchw_permute(builder, builder.input_node), math.prod(kernel_shape)
    weight = torch.randn(2 * tap_count, channel_count, *kernel_shape) / tap_count**0.5
    arguments = (weight, None, list(strides), list(padding), list(dilations), False, [0, 0], 1)
    height, width = aten.convolution.default(torch.zeros(1, channel_count, *INPUT_SIZE), *arguments).shape[2:]
    offsets, height = builder.add_call(aten.convolution.default, x, *arguments), height - crop
    offsets = builder.add_call(aten.slice.Tensor, offsets, 2, 0, height) if crop else offsets
    geometry = {"kernel_shape": kernel_shape, "strides": strides, "padding": padding, "dilations": dilations}
    taps = add_tap_sampling(
        builder, x, offsets, input_size=INPUT_SIZE, output_size=(height, width), **geometry, **options
    )
    taps = builder.add_reshape(taps, -1, channel_count, height, kernel_shape[0], width, kernel_shape[1])
    graph = builder.finish_graph(builder.add_permute(taps, 0, 2, 4, 3, 5, 1))
    compiled_graph = compile_graph(graph, "fp16")
    assert_graphs_are_equivalent(graph, compiled_graph, batch_sizes=[2])
    return list_op_names(compiled_graph)


@settings(max_examples=5)
@given(
    kernel_shape=create_pairs(1, 3),
    strides=create_pairs(1, 3),
    padding=create_pairs(0, 2),
    dilations=create_pairs(1, 2),
    align_corners=st.booleans(),
)
@example(kernel_shape=[3, 2], strides=[2, 3], padding=[2, 1], dilations=[2, 3], align_corners=True)
def test_sampling_of_any_geometry_is_one_node_without_a_guard(kernel_shape, strides, padding, dilations, align_corners):
    actual = compile_sampling(kernel_shape, strides, padding, dilations, align_corners=align_corners)
    assert actual == ["permute", "convolution", "permute", "DeformablePatches"]


@pytest.mark.parametrize(
    "options",
    [
        {"offset_scale": 1.001},
        {"shift": 0.01},
        {"shift": 2.0},
        {"offset_axes": (1, 0)},
        {"modes": (0, 1)},
        {"modes": (2, 0)},
        {"channel_count": 4},
        {"crop": 2},
    ],
    ids=str,
)
def test_other_sampling_stays_a_standard_node(options):
    assert "grid_sampler_2d" in compile_sampling(**options)
