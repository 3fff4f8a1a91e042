"""Tests of the passes that make feature maps channels-last, against the ATen operators on identical inputs."""

import math

import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from camoquant.compiler.pipeline import compile_graph
from support.graph_builder import GraphBuilder
from support.graph_comparison import assert_graphs_are_equivalent
from unit.compiler.test_fusion_passes import (
    add_decomposed_norm,
    add_depthwise_conv_node,
    add_layer_norm,
    add_nchw_permute,
    apply_passes,
    list_op_names,
)

aten = torch.ops.aten
CLEANUP_PASSES = ["propagate_channels_last"]


def create_pairs(minimum, maximum):
    return st.lists(st.integers(minimum, maximum), min_size=2, max_size=2)


def rewrite_graph(pass_names, add_nodes, input_shape=(9, 10, 8)):
    """Apply passes to `add_nodes(builder, x)` for a channels-first `x`, check the output, and return the op names."""
    builder = GraphBuilder(*input_shape)
    graph = builder.finish_graph(add_nodes(builder, add_nchw_permute(builder, builder.input_node)))
    rewritten_graph = apply_passes(graph, pass_names)
    assert_graphs_are_equivalent(graph, rewritten_graph, batch_sizes=[2])
    return [name for name in list_op_names(rewritten_graph) if name != "permute"]


def rewrite_call(pass_name, target, *arguments, pad_arguments=None, input_shape=(9, 10, 8)):
    """Like `rewrite_graph`, for one call of `target` after an optional constant padding."""

    def add_nodes(builder, x):
        x = builder.add_call(aten.constant_pad_nd.default, x, *pad_arguments) if pad_arguments else x
        return builder.add_call(target, x, *arguments)

    return rewrite_graph([pass_name], add_nodes, input_shape)


@settings(max_examples=8)
@given(
    kernel_shape=create_pairs(1, 5),
    strides=create_pairs(1, 3),
    padding=create_pairs(0, 3),
    dilations=create_pairs(1, 2),
    explicit_pads=st.lists(st.integers(0, 2), min_size=4, max_size=4),
)
@example(kernel_shape=[3, 3], strides=[1], padding=[0], dilations=[1], explicit_pads=[1, 1, 1, 1])
def test_depthwise_conv_of_any_geometry_is_lowered(kernel_shape, strides, padding, dilations, explicit_pads):
    arguments = (torch.randn(8, 1, *kernel_shape), torch.randn(8), strides, padding, dilations, False, [0, 0], 8)
    actual = rewrite_call("lower_depthwise_convs", aten.convolution.default, *arguments, pad_arguments=[explicit_pads])
    assert actual in (["DepthwiseConv"], ["Depthwise"]) and (len(strides) == 2 or actual == ["Depthwise"])


@pytest.mark.parametrize(
    ("weight_shape", "is_transposed", "pad_arguments", "expected"),
    [
        ((16, 1, 5, 5), False, None, ["convolution"]),
        ((8, 1, 5, 5), True, None, ["convolution"]),
        ((8, 1, 5, 5), False, [[1, 1], 0.5], ["constant_pad_nd", "DepthwiseConv"]),
        ((8, 1, 5, 5), False, [[1, -1]], ["constant_pad_nd", "DepthwiseConv"]),
        ((8, 1, 5, 5), False, [[0, 0, 0, 0, 1, -1]], ["constant_pad_nd", "DepthwiseConv"]),
    ],
)
def test_near_miss_of_a_depthwise_conv_is_kept(weight_shape, is_transposed, pad_arguments, expected):
    arguments = (torch.randn(weight_shape), None, [1, 1], [2, 2], [1, 1], is_transposed, [0, 0], 8)
    actual = rewrite_call("lower_depthwise_convs", aten.convolution.default, *arguments, pad_arguments=pad_arguments)
    assert actual == expected


def test_norm_with_a_second_user_is_not_fused_into_the_filter():
    def add_nodes(builder, _):
        norm_node = add_layer_norm(builder, add_depthwise_conv_node(builder, builder.input_node))
        return builder.add_linear(norm_node, residual=norm_node)

    actual = rewrite_graph(["fuse_depthwise_quantizers"], add_nodes, (4, 6, 64))
    assert actual == ["DepthwiseConv", "layer_norm", "TokenGroupQuantize", "LowBitGemm_Add"]


def test_norm_before_a_filter_is_not_fused_into_it():
    def add_nodes(builder, _):
        return builder.add_linear(add_depthwise_conv_node(builder, add_layer_norm(builder, builder.input_node)))

    actual = rewrite_graph(["fuse_depthwise_quantizers", "fuse_norms"], add_nodes, (4, 6, 64))
    assert actual == ["layer_norm", "DepthwiseConv_TokenGroupQuantize", "LowBitGemm"]


WINDOWS = {"kernel_shape": create_pairs(2, 4), "strides": create_pairs(1, 4), "padding": create_pairs(0, 1)}


@settings(max_examples=10)
@given(**WINDOWS, dilations=create_pairs(1, 2), ceil_mode=st.booleans(), has_explicit_pad=st.booleans())
@example(kernel_shape=[2], strides=[], padding=[0], dilations=[1], ceil_mode=True, has_explicit_pad=False)
def test_max_pool_is_lowered(kernel_shape, strides, padding, dilations, ceil_mode, has_explicit_pad):
    arguments = (kernel_shape, strides, padding, dilations, ceil_mode)
    pad_arguments = [[0, 1, 0, 0], -math.inf] if has_explicit_pad else None
    assume(not has_explicit_pad or not (ceil_mode or padding[1]))  # A window would hold only the padding.
    assert rewrite_call("lower_pools", aten.max_pool2d.default, *arguments, pad_arguments=pad_arguments) == [
        "WindowMax"
    ]


@settings(max_examples=12)
@given(**WINDOWS, ceil_mode=st.booleans(), count_include_pad=st.booleans(), explicit_pads=create_pairs(0, 2))
@example(kernel_shape=[3], strides=[2], padding=[1], ceil_mode=True, count_include_pad=True, explicit_pads=[0, 0])
@example(kernel_shape=[4], strides=[3], padding=[1], ceil_mode=True, count_include_pad=False, explicit_pads=[1, 0])
def test_average_pool_is_lowered(kernel_shape, strides, padding, ceil_mode, count_include_pad, explicit_pads):
    arguments = (kernel_shape, strides, padding, ceil_mode, count_include_pad)
    actual = rewrite_call("lower_pools", aten.avg_pool2d.default, *arguments, pad_arguments=[explicit_pads])
    assert actual[-1] == "WindowMean"


@pytest.mark.parametrize(
    ("input_shape", "output_size", "node_count"), [((9, 10, 8), [6, 3], 1), ((130, 128, 8), [1, 1], 2)]
)
def test_adaptive_pool_is_lowered(input_shape, output_size, node_count):
    actual = rewrite_call("lower_pools", aten.adaptive_avg_pool2d.default, output_size, input_shape=input_shape)
    assert actual == ["AdaptiveMean"] * node_count


def test_near_miss_of_a_pool_is_kept():
    def add_comparison(builder, x):
        maxima = builder.add_call(aten.max_pool2d.default, x, [3], [1], [1])
        return builder.add_call(aten.where.self, builder.add_call(aten.eq.Tensor, x, maxima), x, torch.tensor(0.0))

    assert rewrite_graph(["lower_pools"], add_comparison) == ["max_pool2d", "eq", "where"]
    assert rewrite_call("lower_pools", aten.avg_pool2d.default, [2], [2], [0], False, True, 3) == ["avg_pool2d"]
    assert rewrite_call("lower_pools", aten.max_pool2d.default, [2], input_shape=(4, 4, 1)) == ["max_pool2d"]
    actual = rewrite_call("lower_pools", aten.max_pool2d.default, [2], pad_arguments=[[1, 1], 0])
    assert actual == ["constant_pad_nd", "WindowMax"]


@pytest.mark.parametrize(
    ("axes", "keepdim", "expected"),
    [([2, 3], False, "AdaptiveMean"), ([-1], True, "AdaptiveMean"), ([2], False, "AdaptiveMean"), ([0], True, "mean")],
)
def test_spatial_mean_is_lowered(axes, keepdim, expected):
    assert rewrite_call("lower_spatial_reductions", aten.mean.dim, axes, keepdim) == [expected]


@pytest.mark.parametrize(
    ("input_shape", "axes", "node_count"), [((9, 10, 8), [2, 3], 1), ((9, 10, 8), [2], 1), ((130, 128, 8), [2, 3], 2)]
)
def test_spatial_maximum_is_lowered(input_shape, axes, node_count):
    actual = rewrite_call("lower_spatial_reductions", aten.amax.default, axes, input_shape=input_shape)
    assert actual == ["WindowMax"] * node_count


def test_channel_reduction_without_keepdim_needs_no_permute():
    builder = GraphBuilder(3, 5, 8)
    graph = builder.finish_graph(builder.add_call(aten.mean.dim, add_nchw_permute(builder, builder.input_node), [1]))
    rewritten_graph = apply_passes(graph, CLEANUP_PASSES)
    assert list_op_names(rewritten_graph) == ["mean"]
    assert_graphs_are_equivalent(graph, rewritten_graph, batch_sizes=[2])


def test_mean_over_tokens_is_lowered_unless_it_feeds_arithmetic():
    def add_token_mean(builder, _):
        return builder.add_call(aten.mean.dim, builder.add_reshape(builder.input_node, -1, 90, 8), [1])

    def add_centering(builder, x):
        return builder.add_call(aten.sub.Tensor, x, builder.add_call(aten.mean.dim, x, [2, 3], True))

    assert rewrite_graph(["lower_spatial_reductions"], add_token_mean) == ["AdaptiveMean"]
    assert rewrite_graph(["lower_spatial_reductions"], add_centering) == ["mean", "sub"]


@settings(max_examples=12)
@given(
    input_size=create_pairs(1, 7),
    channel_count=st.sampled_from([1, 3, 8]),
    align_corners=st.booleans(),
    scale_factors=st.lists(st.sampled_from([0.5, 1.1, 1.3, 2.0, 2.5]), min_size=2, max_size=2),
)
@example(input_size=[3, 7], channel_count=3, align_corners=False, scale_factors=[1.1, 1.3])
@example(input_size=[3, 2], channel_count=8, align_corners=True, scale_factors=[0.5, 2.5])
def test_resize_is_lowered_in_either_layout(input_size, channel_count, align_corners, scale_factors):
    assume(all(extent * factor >= 1 for extent, factor in zip(input_size, scale_factors, strict=True)))
    actual = rewrite_graph(
        ["lower_bilinear_resizes", *CLEANUP_PASSES, "select_resize_layouts", "convert_unit_permutes"],
        lambda builder, x: builder.add_call(aten.upsample_bilinear2d.vec, x, None, align_corners, scale_factors),
        (*input_size, channel_count),
    )
    assert actual in (["Bilinear"], ["Interpolate"])


@pytest.mark.parametrize(
    ("output_size", "expected"), [([2, 2], ["Bilinear", "permute"]), ([16, 16], ["permute", "Bilinear"])]
)
def test_resize_of_an_image_transposes_the_smaller_map(output_size, expected):
    builder = GraphBuilder(3, 8, 8)
    resize_node = builder.add_call(aten.upsample_bilinear2d.vec, builder.input_node, output_size, False, None)
    graph = builder.finish_graph(builder.add_permute(resize_node, 0, 2, 3, 1))
    rewritten_graph = apply_passes(graph, ["lower_bilinear_resizes", *CLEANUP_PASSES, "select_resize_layouts"])
    assert_graphs_are_equivalent(graph, rewritten_graph, batch_sizes=[2])
    assert list_op_names(rewritten_graph) == expected


def test_instance_norm_is_lowered_only_with_input_statistics():
    arguments = (torch.rand(8), None, torch.randn(8), torch.rand(8) + 1)
    target = aten.instance_norm.default
    assert rewrite_call("lower_group_norms", target, *arguments[:2], None, None, True, 0.1, 0.01, False) == [
        "GroupNorm"
    ]
    assert rewrite_call("lower_group_norms", target, *arguments, False, 0.1, 0.01, False) == ["instance_norm"]


@pytest.mark.parametrize(
    ("options", "is_recomposed"),
    [
        ({"correction": 0}, True),
        ({"axis": 3, "variance_axis": -1}, True),
        ({"correction": 1}, False),
        ({"variance_axis": 2}, False),
        ({"axis": 2, "variance_axis": 2}, False),
        ({"exponent": 4}, False),
    ],
)
def test_only_a_layer_norm_is_recomposed(options, is_recomposed):
    actual = rewrite_graph(
        ["recompose_layer_norms"], lambda builder, x: add_decomposed_norm(builder, x, **options), (3, 5, 64)
    )
    assert ("layer_norm" in actual) == is_recomposed == ("mean" not in actual)


@pytest.mark.parametrize(
    ("target", "arguments"),
    [
        (aten.constant_pad_nd.default, ([1, 2, 0, 1], 0.5)),
        (aten.constant_pad_nd.default, ([0, 0, 1, 0, 2, -1],)),
        (aten.amax.default, ([1], True)),
        (aten.mean.dim, ([-3], True)),
    ],
)
def test_padding_and_channel_reductions_run_channels_last(target, arguments):
    builder = GraphBuilder(3, 5, 8)
    result = builder.add_call(target, add_nchw_permute(builder, builder.input_node), *arguments)
    graph = builder.finish_graph(builder.add_permute(result, 0, 2, 3, 1))
    rewritten_graph = apply_passes(graph, CLEANUP_PASSES)
    assert list_op_names(rewritten_graph) == [target.overloadpacket.__name__]
    assert_graphs_are_equivalent(graph, rewritten_graph, batch_sizes=[2])


def test_pool_that_skips_pixels_does_not_cover_an_overflow_that_another_user_drops():
    def count_guards(has_comparison):
        builder = GraphBuilder(5, 5, 64)
        x = add_nchw_permute(builder, builder.add_depthwise(builder.input_node))
        result = builder.add_call(aten.max_pool2d.default, x, [2])
        if has_comparison:
            mask = builder.add_call(aten.gt.Scalar, builder.add_call(aten.amax.default, x, [2, 3], True), 0)
            result = builder.add_call(aten.mul.Tensor, result, mask)
        return list_op_names(compile_graph(builder.finish_graph(result), "fp16")).count("sum")

    assert (count_guards(False), count_guards(True)) == (0, 1)


def test_pool_of_masked_values_is_not_guarded():
    builder = GraphBuilder(8, 8, 8)
    x = add_nchw_permute(builder, builder.input_node)
    masked_values = builder.add_call(aten.add.Tensor, x, torch.full((8, 8), -math.inf).triu())
    maxima = builder.add_call(aten.max_pool2d.default, masked_values, [2, 2])
    graph = builder.finish_graph(builder.add_call(aten.relu.default, builder.add_call(aten.exp.default, maxima)))
    compiled_graph = compile_graph(graph, "fp16")
    assert "WindowMax" in list_op_names(compiled_graph)
    assert_graphs_are_equivalent(graph, compiled_graph, batch_sizes=[2])


@pytest.mark.parametrize(
    ("target", "arguments"),
    [
        (aten.upsample_nearest2d.vec, (None, [2.0, 2.0])),
        (aten.upsample_nearest2d.vec, ([13, 7], None)),
        (aten.reflection_pad2d.default, ([1, 2, 0, 3],)),
        (aten.replication_pad2d.default, ([2, 0, 1, 1],)),
    ],
)
def test_resampling_of_whole_vectors_runs_channels_last(target, arguments):
    assert rewrite_call("propagate_channels_last", target, *arguments) == ["index_select", "index_select"]
    actual = rewrite_call("propagate_channels_last", target, *arguments, input_shape=(9, 10, 3))
    assert actual == [target.overloadpacket.__name__]
