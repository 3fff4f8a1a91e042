"""Tests of the layers for which `fuse_gemm_depthwise` fuses a GEMM with a depthwise convolution."""

import operator

import pytest
import torch

from camoquant.compiler.fusion_pass import run_fusion_passes
from camoquant.compiler.passes.gemm_depthwise import fuse_gemm_depthwise
from camoquant.compiler.pipeline import find_fused_nodes
from camoquant.compiler.rewriter import GraphRewriter
from camoquant.ir.half_precision import KEEPS_FLOAT32_KEY
from support.fused_op_cases import generate_fused_op_case
from support.graph_builder import GraphBuilder

NORM_GEMM, MLP_FILTER = "Norm_BalancedQuantize_LowBitGemm", "Depthwise_Gelu_BalancedQuantize"
ACTIVATION_GEMM, ACTIVATION_FILTER = "BalancedQuantize_LowBitGemm_Activation", "Depthwise_Activation_BalancedQuantize"
SILU = {"gate": 2, "coefficients": [0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0]}
SIGMOID = {"gate": 2, "coefficients": [0.0, 1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0]}


def build_graph(gemm_type=NORM_GEMM, filter_type=MLP_FILTER, size=3, k=32, n=64, function=SILU, has_second_user=False):
    """Return a graph that multiplies a list of tokens, and filters the result as a `size` x `size` feature map."""
    builder = GraphBuilder(size * size, k)

    def add_node(op_type, source, function_attributes, **sizes):
        _, (_, *tables), attributes = generate_fused_op_case(op_type, torch.float32, token_group_options={}, **sizes)
        attributes |= function_attributes if "Activation" in op_type else {}
        return builder.add_fused_op(op_type, source, *tables, **attributes)

    gemm = add_node(gemm_type, builder.input_node, SILU, channel_count=k, output_channel_count=n)
    feature_map = builder.add_reshape(gemm, -1, size, size, n)
    output = add_node(filter_type, feature_map, function, channel_count=n // 2 if "Gate" in filter_type else n)
    if filter_type.endswith("Quantize"):
        codes, scales = (builder.add_call(operator.getitem, output, index) for index in range(2))
        output = builder.add_call(torch.ops.aten.mul.Tensor, codes, scales)
    if has_second_user:
        output = builder.add_call(torch.ops.aten.add.Tensor, output, feature_map)
    return builder.finish_graph(output)


def count_nodes_after_fusion(graph):
    run_fusion_passes(GraphRewriter(graph), [fuse_gemm_depthwise])
    return len(find_fused_nodes(graph))


@pytest.mark.parametrize(
    ("gemm_type", "filter_type"),
    [
        (NORM_GEMM, MLP_FILTER),
        (NORM_GEMM, "Depthwise"),
        ("Norm_TokenGroupQuantize_LowBitGemm", "Depthwise_GeluGate_TokenGroupQuantize"),
        (ACTIVATION_GEMM, ACTIVATION_FILTER),
    ],
)
def test_fused_node_computes_the_result_of_the_two_nodes(gemm_type, filter_type):
    graph = build_graph(gemm_type, filter_type)
    fused_graph, tokens = graph.copy(), torch.randn(2, 9, 32)
    assert count_nodes_after_fusion(fused_graph) == 1
    assert torch.equal(fused_graph.run(tokens), graph.run(tokens))


@pytest.mark.parametrize(
    "options",
    [
        {"has_second_user": True},
        {"gemm_type": ACTIVATION_GEMM, "filter_type": ACTIVATION_FILTER, "function": SIGMOID},
        {"filter_type": "Depthwise_Gelu_TokenGroupQuantize"},
        {"filter_type": "Depthwise", "n": 40},
        {"k": 224},
        {"n": 2080},
        {"size": 31, "n": 2048},
    ],
    ids=str,
)
def test_nodes_stay_separate_unless_one_kernel_runs_both(options):
    assert count_nodes_after_fusion(build_graph(**options)) == 2


@pytest.mark.parametrize("node_index", [0, 1])
def test_node_that_stays_in_float32_is_not_fused(node_index):
    graph = build_graph()
    node, _ = find_fused_nodes(graph)[node_index]
    node.meta[KEEPS_FLOAT32_KEY] = True
    assert count_nodes_after_fusion(graph) == 2
