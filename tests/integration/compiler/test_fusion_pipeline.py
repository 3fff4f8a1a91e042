"""Tests that the fusion passes match their patterns, skip similar subgraphs and preserve the graph's output."""

from collections import Counter
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

import camoquant
from camoquant.compiler.pipeline import compile_graph, find_fused_nodes
from camoquant.serialization.calibrated_directory import load_calibrated_directory
from support.fused_op_cases import FUSED_OP_NAMES
from support.graph_comparison import assert_graphs_are_equivalent
from support.tiny import Lambda


def count_fused_ops(graph):
    """Return the node count of each fused op type in `graph`."""
    return Counter(fused_op.name for _, fused_op in find_fused_nodes(graph))


def assert_fusion_preserves_output(directory, precision="fp16"):
    """Compile the graph in `directory` for `precision`, compare its output with the original's and return it."""
    calibrated_model = load_calibrated_directory(directory)
    fused_graph = compile_graph(calibrated_model.graph, precision)
    fused_graph.fx_graph.lint()
    assert set(count_fused_ops(fused_graph)) <= set(FUSED_OP_NAMES)
    assert_graphs_are_equivalent(calibrated_model.graph, fused_graph)
    return fused_graph


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_fusion_preserves_the_output(deployment_artifacts, precision):
    assert_fusion_preserves_output(deployment_artifacts[0], precision)


def test_every_pattern_is_matched_in_each_equivalent_form(blocks_directory):
    fused_graph = assert_fusion_preserves_output(blocks_directory)
    assert count_fused_ops(fused_graph) == {
        "TokenGroupQuantize": 2,
        "LowBitConv": 3,
        "Norm": 1,
        "Bilinear": 2,
        "TokenGroupQuantize_LowBitGemm_Activation": 1,
        "GatherRows_TokenGroupQuantize": 2,
        "Norm_GatherRows_TokenGroupQuantize_LowBitGemm": 1,
        "Norm_GatherRows_TokenGroupQuantize_LowBitGemm_OutputNorm_OutputTokenGroupQuantize_OutputLowBitGemm": 1,
        "GatherRows_TokenGroupQuantize_LowBitGemm_Add": 1,
        "TokenGroupQuantize_LowBitGemm": 1,
        "TokenGroupQuantize_LowBitGemm_Add": 4,
        "Norm_TokenGroupQuantize_LowBitGemm": 2,
        "Norm_TokenGroupQuantize_LowBitGemm_Gelu_OutputTokenGroupQuantize": 1,
        "LowBitGemm_Add": 5,
        "LowBitGemm_Add_Relu": 1,
        "Norm_TokenGroupQuantize_LowBitGemm_Depthwise": 2,
        "Depthwise_Relu_TokenGroupQuantize": 1,
        "Norm_TokenGroupQuantize_LowBitGemm_Depthwise_Gelu_OutputTokenGroupQuantize": 1,
        "Norm_TokenGroupQuantize_LowBitGemm_Depthwise_GeluGate_OutputTokenGroupQuantize": 2,
        "TokenAttention": 2,
        "BiasedTokenAttention": 1,
        "ChannelAttention": 1,
        "MaskedChannelAttention": 1,
    }
    permutations = [node.args[1] for node in fused_graph.find_calls(torch.ops.aten.permute.default)]
    assert permutations == []  # The output has one channel, so its transpose is a reshape.


def split_heads(tokens, head_dim=32):
    """Reshape NHWC `tokens` to [batch, heads, tokens, `head_dim`]."""
    return tokens.flatten(1, 2).unflatten(2, (-1, head_dim)).transpose(1, 2)


def apply_depthwise_conv(module, tokens, layer_name="depthwise"):
    return getattr(module, layer_name)(module.linear(tokens).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def resize_bilinear(tokens, **options):
    return functional.interpolate(tokens.permute(0, 3, 1, 2), mode="bilinear", **options)


def sample_grid(tokens, grid):
    return functional.grid_sample(tokens.permute(0, 3, 1, 2), grid, align_corners=False)


def fold_patches(tokens):
    """Concatenate each 2×1 patch of NHWC `tokens` along the channels and return the result in NCHW layout."""
    patches = tokens.reshape(-1, 4, 2, 8, 1, 32).transpose(2, 3)
    return patches.reshape(-1, 4, 8, 64).permute(0, 3, 1, 2)


def apply_masked_channel_attention(tokens, mask):
    """Apply attention across the channels of `tokens`, with the queries and keys multiplied by `mask`."""
    query, key, value = (split_heads(operand, 16).mT for operand in (tokens * mask, tokens.relu() * mask, tokens))
    return (functional.normalize(query, dim=3) @ functional.normalize(key, dim=3).mT).softmax(3) @ value


def apply_gelu_gate(values, gate):
    return (values * functional.gelu(gate)).repeat(1, 1, 1, 2)


NON_MATCHING_CASES = {
    "a softmax over queries": (
        lambda module, x: (split_heads(module.linear(x)) @ split_heads(x).mT).softmax(2) @ split_heads(x),
        "Attention",
    ),
    "keys that are not transposed": (
        lambda module, x: (split_heads(module.linear(x)) @ split_heads(x)).softmax(3) @ split_heads(x),
        None,
    ),
    "tanh GELU": (lambda module, x: functional.gelu(module.linear(x), approximate="tanh"), "Gelu"),
    "a scaled residual": (lambda module, x: torch.add(x, module.linear(x), alpha=2), "Add"),
    "a broadcast residual": (lambda module, x: module.linear(x) + x[:, :1], "Add"),
    "a GEMM with two users": (lambda module, x: (y := module.linear(x)).relu() + y, "Relu"),
    "a per-token scale": (lambda module, x: module.linear(x) * module.token_scale, None),
    "a dilated filter": (lambda module, x: apply_depthwise_conv(module, x, "dilated"), None),
    "a gate in the second half": (
        lambda module, x: apply_gelu_gate(*apply_depthwise_conv(module, x).chunk(2, 3)),
        "Gate",
    ),
    "a norm over two axes": (lambda module, x: module.linear(functional.layer_norm(x, (8, 64))), "Norm"),
    "column-major patches": (lambda module, x: module.patch(x.permute(0, 3, 2, 1)), None),
    "a residual beyond FP16's range": (lambda module, x: (module.linear(x) + (x.abs() + 12).exp()).log(), "Add"),
    "sampling coordinates": (
        lambda module, x: sample_grid(x, module.flow(x) + module.grid.expand(x.shape[0], -1, -1, -1)),
        "Add",
    ),
    "patches before a filter": (
        lambda module, x: module.linear(module.depthwise(fold_patches(x)).permute(0, 2, 3, 1)),
        None,
    ),
    "halves of the batch": (
        lambda module, x: apply_gelu_gate((y := module.linear(torch.cat([x, -x])))[x.shape[0] :], y[: x.shape[0]]),
        "Gate",
    ),
    "a mask of booleans": (
        lambda module, x: apply_masked_channel_attention(module.linear(x), module.flow(x)[..., :1] > 0),
        "Masked",
    ),
    "no tokens": (lambda module, x: torch.cat([(x[:, :0] * 2).transpose(1, 2), x.transpose(1, 2)], 2), None),
    "aligned corners": (lambda module, x: resize_bilinear(x, scale_factor=2, align_corners=True), "Bilinear"),
    "a non-integer output size": (lambda module, x: resize_bilinear(x, scale_factor=1.3), "Bilinear"),
    "the batch on axis 1": (
        lambda module, x: (module.linear(x.transpose(0, 1)) + x.transpose(0, 1)).transpose(0, 1),
        None,
    ),
}


@pytest.mark.parametrize("case", NON_MATCHING_CASES)
def test_subgraph_that_only_resembles_a_pattern_keeps_its_output(synthetic_dataset, tmp_path, case):
    forward, excluded_op_name = NON_MATCHING_CASES[case]
    module = Lambda(
        lambda module, image: forward(module, module.stem(image).permute(0, 2, 3, 1)).reshape(
            image.shape[0], 1, 32, -1
        ),
        stem=nn.Conv2d(3, 64, 3, 1, 1),
        linear=nn.Linear(64, 64),
        depthwise=nn.Conv2d(64, 64, 3, padding=1, groups=64),
        dilated=nn.Conv2d(64, 64, 3, padding=2, dilation=2, groups=64),
        patch=nn.Conv2d(64, 64, 2, 2),
        flow=nn.Linear(64, 2),
        grid=nn.Parameter(torch.rand(1, 4, 8, 2) - 0.5),
        token_scale=nn.Parameter(torch.randn(8, 1)),
    )
    with mock.patch("camoquant.api.quantize.check_exportability"):
        camoquant.quantize(
            module,
            synthetic_dataset,
            tmp_path,
            size=(4, 8),
            method="tdq",
            images=1,
            rounding="nearest",
            activation="sigmoid",
        )
    assert not any(
        excluded_op_name in name
        for name in count_fused_ops(assert_fusion_preserves_output(tmp_path))
        if excluded_op_name
    )
