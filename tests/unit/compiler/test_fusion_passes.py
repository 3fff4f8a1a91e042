"""Tests of each fusion pass alone, against the unfused nodes on identical inputs.

A new pass needs a function with `@register_case`, and should have an entry in `FAULTS`.
"""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from camoquant.compiler.fusion_pass import run_fusion_passes
from camoquant.compiler.pipeline import FUSION_PASSES
from camoquant.compiler.rewriter import GraphRewriter
from camoquant.ir.ops.fused_op import FusedOp
from support.band_graphs import add_band_layer, add_merged_windows
from support.deformable_graphs import add_tap_sampling
from support.fused_op_cases import generate_fused_op_case
from support.graph_builder import GraphBuilder
from support.graph_comparison import assert_graphs_are_equivalent
from support.pointwise_cases import create_product_attributes
from support.row_map_graphs import add_patch_gemm
from unit.strategies import SEEDS

aten = torch.ops.aten
PASSES_BY_NAME = {fusion_pass.name: fusion_pass for fusion_pass in FUSION_PASSES}
QUANTIZER = "TokenGroupQuantize"
LINEAR = f"{QUANTIZER} LowBitGemm"


class PassCase(NamedTuple):
    pass_name: str
    add_nodes: Callable
    """Takes a `GraphBuilder` and its channels-last input, by default [batch, 4, 6, 64]. Returns the output node."""
    expected_op_names: list[str]
    """The result of `list_op_names` after the pass."""
    following_pass_names: tuple[str, ...]
    """For a pass that only annotates nodes, the passes that read the annotation."""

    def build_graph(self, input_shape=(4, 6, 64), **options):
        """Return the graph for an input of shape [batch, *input_shape]. `options` are passed to `add_nodes`."""
        builder = GraphBuilder(*input_shape)
        return builder.finish_graph(self.add_nodes(builder, builder.input_node, **options))


CASES: dict[str, PassCase] = {}


def register_case(pass_name, expected_op_names, following_pass_names=()):
    def add_case(add_nodes):
        case = PassCase(pass_name, add_nodes, expected_op_names.split(), following_pass_names)
        CASES[add_nodes.__name__.removeprefix("add_")] = case
        return add_nodes

    return add_case


def add_nchw_permute(builder, source):
    return builder.add_permute(source, 0, 3, 1, 2)


def add_layer_norm(builder, source, channel_count=64, epsilon=0.01):
    weight, bias = torch.rand(channel_count) + 0.5, torch.randn(channel_count)
    return builder.add_call(aten.layer_norm.default, source, [channel_count], weight, bias, epsilon)


def add_head_split(builder, source, head_size=32, token_count=24):
    """Return `source` as [sequences, heads, tokens, head size]."""
    return builder.add_permute(builder.add_reshape(source, -1, token_count, 64 // head_size, head_size), 0, 2, 1, 3)


def add_projections(builder, x):
    quantizer_outputs = builder.add_quantizer(x)
    return [builder.add_gemm(quantizer_outputs) for _ in range(3)]


@register_case("lower_depthwise_convs", "permute permute Depthwise permute")
def add_depthwise_conv(builder, x, channel_count=64, has_bias=True):
    constants = (torch.randn(channel_count, 1, 3, 3), torch.randn(channel_count) if has_bias else None)
    geometry = ([1, 1], [1, 1], [1, 1], False, [0, 0], channel_count)
    return builder.add_call(aten.convolution.default, add_nchw_permute(builder, x), *constants, *geometry)


@register_case("lower_bilinear_resizes", "permute permute Bilinear permute")
def add_bilinear_resize(builder, x, output_size=(7, 9)):
    return builder.add_call(aten.upsample_bilinear2d.vec, add_nchw_permute(builder, x), list(output_size), False, None)


@register_case("select_resize_layouts", "permute Interpolate")
def add_final_resize(builder, x):
    attributes = {"size": [7, 11], "row_step": 0.5, "column_step": 0.5, "align_corners": 1}
    return add_nchw_permute(builder, builder.add_fused_op("Interpolate", x, **attributes))


@register_case("lower_pools", "permute permute WindowMax permute")
def add_max_pool(builder, x):
    return builder.add_call(aten.max_pool2d.default, add_nchw_permute(builder, x), [3, 3], [2, 2], [1, 1])


@register_case("lower_spatial_reductions", "AdaptiveMean")
def add_global_mean(builder, x):
    return builder.add_call(aten.mean.dim, x, [1, 2])


@register_case("lower_deformable_sampling", "slice permute permute DeformablePatches permute")
def add_flow_warp(builder, x):
    offsets = add_nchw_permute(builder, builder.add_call(aten.slice.Tensor, x, 3, 0, 2))
    return add_tap_sampling(builder, add_nchw_permute(builder, x), offsets, input_size=(4, 6), output_size=(4, 6))


@register_case("decompose_short_sums", "Depthwise slice slice slice add add")
def add_short_sum(builder, x, row_count=3, axis=2, keepdim=False):
    rows = builder.add_reshape(builder.add_depthwise(x), -1, 24 // row_count, row_count, 64)
    return builder.add_call(aten.sum.dim_IntList, rows, [axis], keepdim)


@register_case("lower_group_norms", "permute permute GroupNorm permute")
def add_group_norm(builder, x):
    weight, bias = torch.rand(64) + 0.5, torch.randn(64)
    return builder.add_call(aten.group_norm.default, add_nchw_permute(builder, x), 4, weight, bias, 0.01)


def add_decomposed_norm(builder, x, axis=1, variance_axis=1, exponent=2, correction=None):
    """Normalize the channels-first `x`, with `var` and `rsqrt` if `correction` is set, else with `pow` and `sqrt`."""
    centered = builder.add_call(aten.sub.Tensor, x, builder.add_call(aten.mean.dim, x, [axis], True))
    if correction is None:
        squares = builder.add_call(aten.pow.Tensor_Scalar, centered, exponent)
        variance = builder.add_call(aten.mean.dim, squares, [variance_axis], True)
    else:
        variance = builder.add_call(aten.var.correction, x, [variance_axis], correction=correction, keepdim=True)
    root, scale = (aten.sqrt, aten.div) if correction is None else (aten.rsqrt, aten.mul)
    deviation = builder.add_call(root.default, builder.add_call(aten.add.Tensor, variance, 0.01))
    scaled = builder.add_call(
        aten.mul.Tensor, torch.rand(64, 1, 1), builder.add_call(scale.Tensor, centered, deviation)
    )
    return builder.add_call(aten.add.Tensor, scaled, torch.randn(64, 1, 1))


@register_case("recompose_layer_norms", "permute permute layer_norm permute")
def add_channels_first_norm(builder, x):
    return add_decomposed_norm(builder, add_nchw_permute(builder, x))


@register_case("convert_unit_permutes", "slice permute")
def add_single_channel_permutes(builder, x):
    return builder.add_permute(add_nchw_permute(builder, builder.add_call(aten.slice.Tensor, x, 3, 0, 1)), 0, 1, 3, 2)


@register_case("propagate_channels_last", "mul slice slice cat slice")
def add_channels_first_region(builder, x):
    scale_node = builder.add_call(aten.mul.Tensor, add_nchw_permute(builder, x), torch.randn(64, 1, 6))
    split_node = builder.add_call(aten.split_with_sizes.default, scale_node, [24, 40], 1)
    concat_node = builder.add_call(
        aten.cat.default, [builder.add_call(operator.getitem, split_node, i) for i in (1, 0)], 1
    )
    return builder.add_permute(builder.add_call(aten.slice.Tensor, concat_node, 3, 1, 4), 0, 2, 3, 1)


@register_case("fuse_token_attention", f"{LINEAR} LowBitGemm LowBitGemm TokenAttention permute")
def add_sdpa(builder, x):
    operands = [add_head_split(builder, projection) for projection in add_projections(builder, x)]
    return builder.add_call(aten.scaled_dot_product_attention.default, *operands)


@register_case("fuse_token_attention", f"{LINEAR} LowBitGemm LowBitGemm BiasedTokenAttention permute")
def add_window_attention(builder, x):
    """Three windows of 8 tokens, with a scale factor both before and after the bias."""
    query, key, value = (add_head_split(builder, source, token_count=8) for source in add_projections(builder, x))
    query = builder.add_call(aten.mul.Tensor, query, 0.25)
    attention_scores = builder.add_call(aten.matmul.default, query, builder.add_permute(key, 0, 1, 3, 2))
    attention_scores = builder.add_call(
        aten.div.Tensor, builder.add_call(aten.add.Tensor, attention_scores, torch.randn(2, 8, 8)), 1.5
    )
    attention_scores = builder.add_call(
        aten.add.Tensor, builder.add_reshape(attention_scores, -1, 3, 2, 8, 8), torch.randn(3, 1, 8, 8)
    )
    probabilities = builder.add_call(aten.softmax.int, builder.add_reshape(attention_scores, -1, 2, 8, 8), -1)
    return builder.add_call(aten.matmul.default, probabilities, value)


@register_case("fuse_channel_attention", f"{LINEAR} LowBitGemm LowBitGemm ChannelAttention permute")
def add_channel_attention(builder, x, mask=None):
    def add_l2_normalize(source):
        vector_norm = builder.add_call(aten.linalg_vector_norm.default, source, 2, [-1], True)
        return builder.add_call(aten.div.Tensor, source, builder.add_call(aten.clamp.default, vector_norm, 1e-12))

    projections = add_projections(builder, x)
    if mask is not None:
        projections[:2] = [builder.add_call(aten.mul.Tensor, projection, mask) for projection in projections[:2]]
    query, key, value = (builder.add_permute(add_head_split(builder, source, 16), 0, 1, 3, 2) for source in projections)
    transposed_key = builder.add_permute(add_l2_normalize(key), 0, 1, 3, 2)
    scores = builder.add_call(aten.matmul.default, add_l2_normalize(query), transposed_key)
    scores = builder.add_call(aten.mul.Tensor, scores, torch.rand(4, 1, 1) + 1)
    return builder.add_call(aten.matmul.default, builder.add_call(aten.softmax.int, scores, -1), value)


@register_case("fuse_channel_attention", f"slice {LINEAR} LowBitGemm LowBitGemm MaskedChannelAttention permute")
def add_masked_channel_attention(builder, x):
    return add_channel_attention(builder, x, mask=builder.add_call(aten.slice.Tensor, x, 3, 0, 1))


def add_attention_node(builder, sources):
    operands = [builder.add_reshape(source, -1, 24, 64) for source in sources]
    return builder.add_fused_op("TokenAttention", *operands, heads=2, head_size=32, starts=[0, 0, 0], scale=0.2)


@register_case("fuse_qkv_projections", f"{LINEAR} TokenAttention")
def add_qkv_projections(builder, x):
    return add_attention_node(builder, add_projections(builder, x))


@register_case("fuse_qkv_projections", f"{LINEAR} TokenAttention")
def add_kv_projections(builder, x):
    quantizer_outputs = builder.add_quantizer(x)
    return add_attention_node(builder, [x, builder.add_gemm(quantizer_outputs), builder.add_gemm(quantizer_outputs)])


@register_case("fuse_qkv_projections", f"{LINEAR} Depthwise TokenAttention")
def add_filtered_qkv_projections(builder, x):
    return add_attention_node(builder, [builder.add_depthwise(source) for source in add_projections(builder, x)])


@register_case("mark_float32_nodes", f"{LINEAR} exp add", following_pass_names=("fuse_residuals",))
def add_float32_residual(builder, x):
    return builder.add_call(aten.add.Tensor, builder.add_linear(x), builder.add_call(aten.exp.default, x))


@register_case("fold_constant_factors", LINEAR)
def add_channel_factor(builder, x):
    return builder.add_call(aten.mul.Tensor, builder.add_linear(x), torch.linspace(0.5, 2, 64))


@register_case("fuse_residuals", f"sigmoid {LINEAR}_Add")
def add_residual(builder, x):
    residual = builder.add_reshape(builder.add_call(aten.sigmoid.default, x), -1, 24, 64)
    return builder.add_call(aten.add.Tensor, residual, builder.add_reshape(builder.add_linear(x), -1, 24, 64))


@register_case("fuse_gates", "Depthwise_GeluGate")
def add_gelu_gate(builder, x, channel_count=64):
    source, gate_channel_count = builder.add_depthwise(x, channel_count), channel_count // 2
    gate, values = (
        builder.add_call(aten.slice.Tensor, source, 3, start, start + gate_channel_count)
        for start in (0, gate_channel_count)
    )
    return builder.add_call(aten.mul.Tensor, builder.add_call(aten.gelu.default, gate), values)


@register_case("fuse_activations", f"{LINEAR}_Gelu {LINEAR}_Add_Relu Depthwise_Gelu")
def add_activations(builder, x):
    hidden_activations = builder.add_call(aten.gelu.default, builder.add_linear(x))
    hidden_activations = builder.add_call(aten.relu.default, builder.add_linear(hidden_activations, residual=x))
    return builder.add_call(aten.gelu.default, builder.add_depthwise(hidden_activations))


@register_case("fuse_activations", f"{LINEAR}_Activation Depthwise_Activation")
def add_parametric_activations(builder, x):
    hidden_activations = builder.add_call(aten.silu.default, builder.add_linear(x))
    return builder.add_call(aten.hardswish.default, builder.add_depthwise(hidden_activations))


@register_case("decompose_prelus", "permute clamp mul relu add leaky_relu")
def add_prelus(builder, x):
    hidden_activations = builder.add_call(aten.prelu.default, add_nchw_permute(builder, x), torch.randn(64))
    return builder.add_call(aten.prelu.default, hidden_activations, torch.tensor([0.25]))


@register_case("lower_pointwise_programs", f"{LINEAR} Depthwise Pointwise2")
def add_sigmoid_gate(builder, x):
    values = builder.add_linear(x)
    gate = builder.add_call(aten.sigmoid.default, builder.add_depthwise(values))
    return builder.add_call(aten.mul.Tensor, values, gate)


@register_case("fuse_pointwise_quantizers", f"Depthwise Pointwise2_{LINEAR}_Add")
def add_program_quantizer(builder, x):
    program = builder.add_fused_op("Pointwise2", *[builder.add_depthwise(x)] * 2, **create_product_attributes(64))
    tokens, residual = (builder.add_reshape(source, -1, 24, 64) for source in (program, x))
    return builder.add_linear(tokens, residual=residual)


@register_case("fuse_depthwise_quantizers", f"Depthwise_{LINEAR}")
def add_depthwise_quantizer(builder, x):
    return builder.add_linear(builder.add_depthwise(x))


@register_case("fuse_depthwise_quantizers", f"Depthwise_{LINEAR}_Add")
def add_reshaped_depthwise_quantizer(builder, x):
    tokens, residual = (builder.add_reshape(source, -1, 24, 64) for source in (builder.add_depthwise(x), x))
    return builder.add_linear(tokens, residual=residual)


def add_depthwise_conv_node(builder, x):
    geometry = {"kernel_shape": [5, 5], "strides": [1, 1], "pads": [2, 2, 2, 2], "dilations": [1, 1]}
    return builder.add_fused_op("DepthwiseConv", x, torch.randn(26, 64) / 5, maps=64, **geometry)


@register_case("fuse_depthwise_quantizers", f"DepthwiseConv_Norm_{LINEAR}")
def add_normalized_depthwise_quantizer(builder, x):
    tokens = builder.add_reshape(add_depthwise_conv_node(builder, x), -1, 24, 64)
    return builder.add_linear(add_layer_norm(builder, tokens))


@register_case("fuse_row_maps", f"GatherRows_{LINEAR}")
def add_patches(builder, x, grid_shape=(1, 3), patch_shape=(4, 2), channel_count=64):
    (row_count, column_count), (patch_height, patch_width) = grid_shape, patch_shape
    patches = builder.add_reshape(x, -1, row_count, patch_height, column_count, patch_width, channel_count)
    patches = builder.add_permute(patches, 0, 1, 3, 2, 4, 5)
    feature_count = patch_height * patch_width * channel_count
    return builder.add_linear(builder.add_reshape(patches, -1, *grid_shape, feature_count), feature_count)


@register_case("hoist_row_maps", f"GatherRows {LINEAR}")
def add_roll_after_gemm(builder, x):
    return builder.add_call(aten.roll.default, builder.add_linear(x), [1, 2], [1, 2])


@register_case("fuse_concatenations", f"relu ConcatRows_{LINEAR}")
def add_concatenation(builder, x):
    return builder.add_linear(builder.add_call(aten.cat.default, [builder.add_call(aten.relu.default, x), x], 3), 128)


@register_case("lower_remaining_row_maps", "Depthwise GatherRows")
def add_roll_after_depthwise(builder, x):
    return builder.add_call(aten.roll.default, builder.add_depthwise(x), [1], [2])


@register_case("fuse_norms", f"Norm_{LINEAR}")
def add_norm_before_quantizer(builder, x, token_count=24, channel_count=64, epsilon=0.01):
    norm_node = add_layer_norm(builder, x, channel_count, epsilon)
    return builder.add_linear(builder.add_reshape(norm_node, -1, token_count, channel_count), channel_count)


@register_case("lower_remaining_norms", f"{LINEAR} Norm")
def add_norm_after_gemm(builder, x):
    return add_layer_norm(builder, builder.add_linear(x))


@register_case("fuse_quantize_gemm", f"sigmoid {QUANTIZER}_LowBitGemm_Add")
def add_quantizer_and_gemm(builder, x):
    return builder.add_linear(x, residual=builder.add_call(aten.sigmoid.default, x))


@register_case("fuse_output_quantizers", f"{LINEAR}_Gelu_Output{QUANTIZER} LowBitGemm")
def add_mlp(builder, x):
    gemm = builder.add_linear(x)
    gemm.target = FusedOp.from_op_type("LowBitGemm_Gelu")
    return builder.add_linear(gemm)


@register_case("fuse_band_scatters", "DctBandQuantize LowBitBandGemm_ScatterRows")
def add_band_layer_on_windows(builder, x):
    return add_merged_windows(builder, add_band_layer(builder, builder.add_reshape(x, -1, 2, 3, 64)))


@register_case("fuse_band_gathers", "GatherRows_DctBandQuantize LowBitBandGemm")
def add_band_layer_on_gathered_rows(builder, x):
    attributes = {"grid": [4, 6], "segments": 1, "segment_size": 64, "period_stride": 0}
    table = torch.randperm(24).int()[:, None]
    rows = builder.add_fused_op("GatherRows", builder.add_reshape(x, -1, 24, 64), table, **attributes)
    return add_band_layer(builder, builder.add_reshape(rows, -1, 2, 3, 64))


@register_case("fuse_patch_gemm", f"Norm_GatherRows_{QUANTIZER}_LowBitGemm")
def add_patch_quantizer_and_gemm(builder, x):
    return add_patch_gemm(builder, x, [2, 3], 4, 64)


def add_normalized_gemm(builder, source):
    fused_op, (_, *tables), attributes = generate_fused_op_case(
        f"Norm_{QUANTIZER}_LowBitGemm", torch.float32, channel_count=64, output_channel_count=64, token_group_options={}
    )
    return builder.add_call(fused_op, source, *tables, **attributes)


@register_case("fuse_gemm_depthwise", f"Norm_{QUANTIZER}_LowBitGemm_Depthwise")
def add_gemm_and_depthwise(builder, x):
    return builder.add_depthwise(add_normalized_gemm(builder, x))


@register_case(
    "fuse_patch_gemm",
    f"Norm_GatherRows_{QUANTIZER}_LowBitGemm_OutputNorm_Output{QUANTIZER}_OutputLowBitGemm",
    ("fuse_output_gemms",),
)
def add_patch_gemm_and_next_layer(builder, x):
    return add_normalized_gemm(builder, add_patch_gemm(builder, x, [2, 3], 4, 64))


def list_op_names(graph):
    """Return the operator name of each node of `graph`, except reshapes and getitem calls."""
    return [
        node.target.name if isinstance(node.target, FusedOp) else node.target.overloadpacket.__name__
        for node in graph.nodes
        if node.target not in (aten.reshape.default, operator.getitem)
    ]


def apply_passes(graph, pass_names, create_rewriter=GraphRewriter):
    rewritten_graph = graph.copy()
    run_fusion_passes(create_rewriter(rewritten_graph), [PASSES_BY_NAME[name] for name in pass_names])
    return rewritten_graph


def test_every_pass_in_the_pipeline_has_a_case():
    assert {name for case in CASES.values() for name in (case.pass_name, *case.following_pass_names)} == set(
        PASSES_BY_NAME
    )


def assert_pass_result(case_name, is_supported=True, **graph_options):
    """Assert that the pass of `case_name` gives the expected ops and preserves the output.

    Args:
        case_name: A key of `CASES`.
        is_supported: Whether the shapes are within the kernel's limits. If not, the pass must keep the original ops.
        **graph_options: The arguments of `PassCase.build_graph`.
    """
    case = CASES[case_name]
    graph = case.build_graph(**graph_options)
    rewritten_graph = apply_passes(graph, [case.pass_name, *case.following_pass_names])
    assert list_op_names(rewritten_graph) == (case.expected_op_names if is_supported else list_op_names(graph))
    assert list_op_names(apply_passes(graph, case.following_pass_names)) != case.expected_op_names
    assert_graphs_are_equivalent(graph, rewritten_graph)


@pytest.mark.parametrize("case_name", CASES)
def test_pass_rewrites_its_pattern_and_preserves_the_output(case_name):
    assert_pass_result(case_name)


@pytest.mark.parametrize(
    ("options", "is_supported"),
    [({"axis": -2, "keepdim": True}, True), ({"row_count": 6}, False), ({"row_count": 8, "axis": 1}, False)],
)
def test_only_a_sum_of_few_adjacent_rows_is_decomposed(options, is_supported):
    assert_pass_result("short_sum", is_supported, **options)


def test_expanded_constant_is_transposed_at_compile_time():
    builder = GraphBuilder(4, 6, 64)
    batch_size = builder.add_call(aten.sym_size.int, builder.input_node, 0)
    positions = builder.add_call(aten.expand.default, torch.randn(2, 4, 1), [batch_size, -1, -1, 6])
    parts = builder.add_call(aten.cat.default, [positions, add_nchw_permute(builder, builder.input_node)], 1)
    graph = builder.finish_graph(builder.add_permute(parts, 0, 2, 3, 1))
    rewritten_graph = apply_passes(graph, ["propagate_channels_last"])
    assert list_op_names(rewritten_graph) == ["sym_size", "expand", "cat"]
    assert_graphs_are_equivalent(graph, rewritten_graph)


SPATIAL_SHAPES = st.tuples(st.integers(1, 9), st.integers(1, 9))
CHANNEL_COUNTS = st.integers(1, 12).map(lambda vector_count: 8 * vector_count)
"""Multiples of the kernels' vector size."""


@settings(max_examples=10)
@given(input_size=SPATIAL_SHAPES, channel_count=CHANNEL_COUNTS, has_bias=st.booleans(), seed=SEEDS)
@example(input_size=(2, 2), channel_count=8, has_bias=False, seed=0)
@example(input_size=(1, 2), channel_count=8, has_bias=True, seed=0)
def test_depthwise_lowering_preserves_the_output(input_size, channel_count, has_bias, seed):
    torch.manual_seed(seed)
    graph = CASES["depthwise_conv"].build_graph(
        (*input_size, channel_count), channel_count=channel_count, has_bias=has_bias
    )
    rewritten_graph = apply_passes(graph, ["lower_depthwise_convs"])
    assert ("Depthwise" if min(input_size) >= 2 else "DepthwiseConv") in list_op_names(rewritten_graph)
    assert_graphs_are_equivalent(graph, rewritten_graph)


@settings(max_examples=10)
@given(input_size=SPATIAL_SHAPES, output_size=SPATIAL_SHAPES, channel_count=CHANNEL_COUNTS, seed=SEEDS)
def test_resize_lowering_preserves_the_output(input_size, output_size, channel_count, seed):
    torch.manual_seed(seed)
    assert_pass_result("bilinear_resize", input_shape=(*input_size, channel_count), output_size=output_size)


@settings(max_examples=10)
@given(input_size=SPATIAL_SHAPES, gate_channel_count=CHANNEL_COUNTS, seed=SEEDS)
@example(input_size=(2, 2), gate_channel_count=8, seed=0)
@example(input_size=(2, 1), gate_channel_count=8, seed=0)
def test_gate_fusion_preserves_the_output(input_size, gate_channel_count, seed):
    torch.manual_seed(seed)
    channel_count = 2 * gate_channel_count
    assert_pass_result(
        "gelu_gate",
        is_supported=min(input_size) >= 2,
        input_shape=(*input_size, channel_count),
        channel_count=channel_count,
    )


@settings(max_examples=10)
@given(input_size=SPATIAL_SHAPES, channel_count=CHANNEL_COUNTS, epsilon=st.floats(1e-6, 0.1), seed=SEEDS)
def test_norm_fusion_preserves_the_output(input_size, channel_count, epsilon, seed):
    torch.manual_seed(seed)
    assert_pass_result(
        "norm_before_quantizer",
        input_shape=(*input_size, channel_count),
        token_count=math.prod(input_size),
        channel_count=channel_count,
        epsilon=epsilon,
    )


def edit_argument(name, edit):
    """Return a fault that applies `edit` to the operand or attribute `name` of each inserted node that has one."""
    return lambda rewriter, arguments: {name: edit(arguments[name])} if name in arguments else {}


def swap_query_and_key(rewriter, arguments):
    return {"x": arguments["key"], "key": arguments["x"]}


def apply_to_operand(name, target, *args):
    """Return a fault that passes the operand `name` of each inserted node through `target`."""
    return lambda rewriter, arguments: (
        {name: rewriter.insert_call(target, arguments[name], *args)} if name in arguments else {}
    )


scale_norm_gain = edit_argument("norm", lambda norm: norm * torch.tensor([[1.03], [1]]))
drop_residual = apply_to_operand("residual", aten.mul.Tensor, 0)

FAULTS = {
    "mirrored filter taps": ("depthwise_conv", edit_argument("taps", lambda taps: taps[[*range(8, -1, -1), 9]])),
    "a mirrored resize input": ("bilinear_resize", apply_to_operand("x", aten.flip.default, [2])),
    "a shifted pooling window": ("max_pool", edit_argument("pads", lambda _: [0, 0, 2, 2])),
    "swapped sampling offsets": ("flow_warp", apply_to_operand("tap_offsets", aten.flip.default, [3])),
    "a wrong group count": ("group_norm", edit_argument("groups", lambda _: 8)),
    "the gain of a norm after a filter 3% off": ("normalized_depthwise_quantizer", scale_norm_gain),
    "query and key swapped in token attention": ("sdpa", swap_query_and_key),
    "an attention scale 1% off": ("sdpa", edit_argument("scale", lambda scale: scale * 1.01)),
    "an unscaled score bias": ("window_attention", edit_argument("score_bias", lambda bias: bias * 1.5)),
    "rotated window masks": ("window_attention", edit_argument("score_mask", lambda mask: mask.roll(1, 0))),
    "query and key swapped in channel attention": ("channel_attention", swap_query_and_key),
    "a temperature 3% off": ("channel_attention", edit_argument("sharpness", lambda temperature: temperature * 1.03)),
    "a shifted token mask": ("masked_channel_attention", apply_to_operand("token_mask", aten.roll.default, [1], [1])),
    "query and key offsets swapped": ("qkv_projections", edit_argument("starts", lambda _: [64, 0, 128])),
    "filters in the wrong order": ("filtered_qkv_projections", edit_argument("taps", lambda taps: taps.roll(64, 1))),
    "a factor not applied to the bias": (
        "channel_factor",
        edit_argument("bias", lambda bias: bias / torch.linspace(0.5, 2, 64)),
    ),
    "a dropped residual": ("residual", drop_residual),
    "gate and values swapped": ("gelu_gate", apply_to_operand("taps", aten.roll.default, [32], [1])),
    "a residual dropped with an activation": ("activations", drop_residual),
    "a residual dropped with a reshape": ("reshaped_depthwise_quantizer", drop_residual),
    "a clamp in place of a sigmoid": ("parametric_activations", edit_argument("gate", lambda _: 1)),
    "a sum in place of a product": ("sigmoid_gate", edit_argument("is_product", lambda _: [0, 0, 0])),
    "a residual dropped with a program": ("program_quantizer", drop_residual),
    "a wrong bit width": ("depthwise_quantizer", edit_argument("bits", lambda _: 3)),
    "a reversed patch order": ("patches", apply_to_operand("row_map", aten.flip.default, [1])),
    "a fused norm's gain 3% off": ("norm_before_quantizer", scale_norm_gain),
    "a default epsilon": ("norm_before_quantizer", edit_argument("epsilon", lambda _: 1e-5)),
    "a separate norm's gain 3% off": ("norm_after_gemm", scale_norm_gain),
    "an inverted permutation": (
        "band_layer_on_windows",
        edit_argument("row_destinations", lambda rows: rows.argsort().int()),
    ),
    "a wrong group size": ("quantizer_and_gemm", edit_argument("group", lambda _: 64)),
}
"""A case name, and a function that returns the operands and attributes to override in `insert_fused_op`."""


@pytest.mark.parametrize("fault_name", FAULTS)
def test_comparison_detects_an_injected_fault(fault_name):
    case_name, fault = FAULTS[fault_name]

    class FaultyRewriter(GraphRewriter):
        def insert_fused_op(self, ops, operands, attributes, name_source=None):
            overrides = fault(self, {**operands, **attributes})
            operands, attributes = (
                {name: overrides.get(name, value) for name, value in arguments.items()}
                for arguments in (operands, attributes)
            )
            return super().insert_fused_op(ops, operands, attributes, name_source)

    graph = CASES[case_name].build_graph()
    faulty_graph = apply_passes(graph, [CASES[case_name].pass_name], FaultyRewriter)
    with pytest.raises(AssertionError, match="has the relative error"):
        assert_graphs_are_equivalent(graph, faulty_graph)


def test_comparison_detects_a_transposed_channels_last_constant():
    class FaultyRewriter(GraphRewriter):
        def insert_constant(self, tensor):
            return super().insert_constant(tensor.mT.reshape(tensor.shape))

    graph = CASES["channels_first_region"].build_graph()
    faulty_graph = apply_passes(graph, ["propagate_channels_last"], FaultyRewriter)
    with pytest.raises(AssertionError, match="has the relative error"):
        assert_graphs_are_equivalent(graph, faulty_graph)
