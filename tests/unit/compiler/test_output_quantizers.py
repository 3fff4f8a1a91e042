"""Tests of `fuse_output_quantizers`, and of the cost model and the overflow guards of the nodes that it creates."""

import operator
from dataclasses import asdict

import pytest
import torch

from camoquant.compiler.cost_model import count_activation_bytes, count_node_launches
from camoquant.compiler.fusion_pass import run_fusion_passes
from camoquant.compiler.passes.float32_results import mark_float32_nodes
from camoquant.compiler.passes.output_quantizers import fuse_output_quantizers
from camoquant.compiler.passes.overflow_guards import add_overflow_guards
from camoquant.compiler.passes.quantize_gemm import fuse_quantize_gemm
from camoquant.compiler.pipeline import find_fused_nodes
from camoquant.compiler.rewriter import GraphRewriter
from camoquant.ir.example_inputs import create_random_inputs
from camoquant.ir.graph import call_node
from camoquant.ir.half_precision import cast_arguments
from camoquant.ir.ops.balanced import BalancedQuantizer
from camoquant.ir.ops.fused_op import FusedOp
from camoquant.ir.ops.token_groups import TokenGroupQuantizer
from camoquant.ir.passes.graph_pass import PassManager
from support.cases import create_conv_attributes, generate_matmul_operands
from support.graph_builder import GraphBuilder

aten = torch.ops.aten


def add_layer(builder, source, op_type, k, n, *residual, bit_width=4, **token_group_options):
    """Append a quantizer and the matmul `op_type`. Any of `token_group_options` selects TokenGroupQuantize."""
    is_conv = "Conv" in op_type
    if token_group_options:
        options = {"bits": 4, "group": 32, "max_multiplier": 18} | token_group_options
        quantizer = builder.add_fused_op("TokenGroupQuantize", source, **asdict(TokenGroupQuantizer(k, **options)))
    else:
        attributes = asdict(BalancedQuantizer(k, 4, 8, 0, int(is_conv), 0.875))
        quantizer = builder.add_fused_op("BalancedQuantize", source, torch.rand(2, k) + 0.5, **attributes)
    quantized_rows = [builder.add_call(operator.getitem, quantizer, index) for index in range(2)]
    (_, _, *constants), _ = generate_matmul_operands((1,), k, n, bit_width, 9 if is_conv else 1, torch.float32)
    constants[2] = torch.full((n,), 0.02 / k)
    geometry = create_conv_attributes((3, 3), pads=(1, 1, 1, 1)) if is_conv else {}
    return builder.add_fused_op(op_type, *quantized_rows, *constants, *residual, channels=k, spacing=1, **geometry)


def build_two_layers(first="LowBitGemm_Gelu", second="LowBitGemm", k=64, n=96, bit_width=4, **second_options):
    """Return a graph of two layers with `k`, `n` and 32 channels. `second_options` are passed to `add_layer`."""
    builder = GraphBuilder(2, 3, k)
    first_options = {"bits": 4} if second_options else {}
    hidden = add_layer(builder, builder.input_node, first, k, n, bit_width=bit_width, **first_options)
    return builder.finish_graph(add_layer(builder, hidden, second, n, 32, **second_options))


def apply_fusion(graph, passes=(fuse_quantize_gemm, fuse_output_quantizers)):
    fused_graph = graph.copy()
    run_fusion_passes(GraphRewriter(fused_graph), passes)
    return fused_graph


def list_op_types(graph):
    """Return the op types of `graph` as one string, with Q for each quantizer and without the prefix LowBit."""
    op_types = " ".join(fused_op.name for _, fused_op in find_fused_nodes(graph))
    return op_types.replace("BalancedQuantize", "Q").replace("TokenGroupQuantize", "Q").replace("LowBit", "")


def run_in_float16(graph, inputs):
    return graph.compute_outputs(inputs, lambda node, args, kwargs: call_node(node, cast_arguments(node, args), kwargs))


@pytest.mark.parametrize(
    ("options", "expected_op_types"),
    [
        ({}, "Q_Gemm_Gelu_OutputQ Gemm"),
        ({"n": 4096, "bits": 3}, "Q_Gemm_Gelu_OutputQ Gemm"),
        ({"zero_rank": 7, "tau": 1.0, "radius_rank": 30}, "Q_Gemm_Gelu_OutputQ Gemm"),
        ({"k": 768}, "Q Gemm_Gelu_OutputQ Gemm"),
        ({"first": "LowBitGemm_Relu", "second": "LowBitConv", "k": 224}, "Q_Gemm_Relu_OutputQ Conv"),
        ({"first": "LowBitConv", "second": "LowBitConv"}, "Q Conv_OutputQ Conv"),
    ],
)
def test_fused_graph_gives_identical_float16_outputs(options, expected_op_types):
    graph = build_two_layers(**options)
    fused_graph = apply_fusion(graph)
    assert list_op_types(fused_graph) == expected_op_types
    inputs = create_random_inputs(graph.signature, 3)
    torch.testing.assert_close(run_in_float16(fused_graph, inputs), run_in_float16(graph, inputs), rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"first": "LowBitGemm"},
        {"first": "LowBitConv_Relu"},
        {"n": 72},
        {"n": 4128},
        {"n": 3104, "bit_width": 8},
        {"k": 224},
        {"k": 1344},
        {"group": 16},
        {"scope": 2, "fixed_scale": 0.1},
    ],
    ids=str,
)
def test_quantizer_without_a_quantizing_epilogue_is_not_fused(options):
    assert "Output" not in list_op_types(apply_fusion(build_two_layers(**options)))


def test_gemm_that_quantizes_a_float32_input_is_not_fused():
    passes = (mark_float32_nodes, fuse_quantize_gemm, fuse_output_quantizers)
    assert list_op_types(apply_fusion(build_two_layers(), passes)) == "Q_Gemm_Gelu Q_Gemm"


@pytest.mark.parametrize("is_residual", [False, True])
def test_result_with_another_use_is_not_fused(is_residual):
    builder = GraphBuilder(2, 3, 64)
    hidden = add_layer(builder, builder.input_node, "LowBitGemm_Relu", 64, 64)
    if is_residual:
        output = add_layer(builder, hidden, "LowBitGemm_Add", 64, 64, hidden)
    else:
        output = builder.add_call(aten.mul.Tensor, add_layer(builder, hidden, "LowBitGemm", 64, 64), hidden)
    assert "Output" not in list_op_types(apply_fusion(builder.finish_graph(output)))


@pytest.mark.parametrize(
    ("op_type", "n", "saved_launch_count", "saved_bytes_per_element"),
    [("LowBitGemm", 1024, 1, 4), ("LowBitConv", 96, 1, 2)],
)
def test_cost_model_counts_the_savings(op_type, n, saved_launch_count, saved_bytes_per_element):
    graph = apply_fusion(build_two_layers(f"{op_type}_Relu", op_type, n=n), [fuse_quantize_gemm])
    graphs = (graph, apply_fusion(graph, [fuse_output_quantizers]))
    launch_counts = [sum(op.count_launches(node.kwargs) for node, op in find_fused_nodes(item)) for item in graphs]
    byte_counts = [count_activation_bytes(item, "fp16") for item in graphs]
    assert launch_counts[0] - launch_counts[1] == saved_launch_count
    assert byte_counts[0] - byte_counts[1] == 2 * 3 * n * saved_bytes_per_element


@pytest.mark.parametrize(("token_count", "expected"), [(10240, 1), (10241, 2), (None, 2)])
def test_channel_attention_takes_one_launch_up_to_its_token_limit(token_count, expected):
    assert count_node_launches(FusedOp.from_op_type("ChannelAttention"), {}, [None, token_count, 48]) == expected


def test_overflow_inside_a_node_is_guarded_before_an_op_that_drops_nan():
    builder = GraphBuilder(2, 3, 64)
    hidden = add_layer(builder, builder.add_call(aten.tanh.default, builder.input_node), "LowBitGemm_Gelu", 64, 96)
    output = builder.add_call(aten.hardtanh.default, add_layer(builder, hidden, "LowBitGemm", 96, 32))
    graph = apply_fusion(builder.finish_graph(output))
    PassManager([add_overflow_guards]).run(graph)
    assert "OutputQ" in list_op_types(graph) and graph.output_nodes[0].target == aten.where.self
