"""Tests of which activation functions, factors and residuals join a matmul's epilogue, against the unfused nodes."""

import math

import pytest
import torch
from torch.nn import functional

from camoquant.compiler.pipeline import compile_graph
from camoquant.ir.analysis.ranges import record_range
from camoquant.ir.example_inputs import create_random_inputs
from camoquant.ir.half_precision import infer_float16_meta_values
from support.graph_builder import GraphBuilder
from support.graph_comparison import assert_graphs_are_equivalent
from support.traced_graphs import add_traced_function
from unit.compiler.test_fusion_passes import apply_passes, list_op_names

aten = torch.ops.aten
SHAPE = (2, 3, 64)
EPILOGUE_PASS_NAMES = ["fold_constant_factors", "fuse_residuals", "fuse_activations", "fuse_residuals"]
MASK = torch.zeros(SHAPE).index_fill(1, torch.tensor([0]), -math.inf)


def apply_decomposed_tanh_gelu(y):
    return 0.5 * y * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y.pow(3.0))))


EPILOGUE_CASES = {
    "SiLU": (lambda y, x: functional.silu(y), "LowBitGemm_Activation"),
    "hardswish": (lambda y, x: functional.hardswish(y), "LowBitGemm_Activation"),
    "ReLU6": (lambda y, x: functional.relu6(y * 4), "LowBitGemm_Activation"),
    "two clamps": (lambda y, x: y.relu().clamp(max=1.5), "LowBitGemm_Activation"),
    "leaky ReLU": (lambda y, x: functional.leaky_relu(y, 0.1), "LowBitGemm_Activation"),
    "one minus a sigmoid": (lambda y, x: 1 - y.sigmoid(), "LowBitGemm_Activation"),
    "hardsigmoid": (lambda y, x: functional.hardsigmoid(y), "LowBitGemm_Activation"),
    "tanh": (lambda y, x: y.tanh(), "LowBitGemm_Activation"),
    "abs": (lambda y, x: y.abs(), "LowBitGemm_Activation"),
    "tanh GELU": (lambda y, x: functional.gelu(y, approximate="tanh"), "LowBitGemm_Activation"),
    "quick GELU": (lambda y, x: y * torch.sigmoid(1.702 * y), "LowBitGemm_Activation"),
    "decomposed hardswish": (lambda y, x: y * functional.relu6(y + 3) / 6, "LowBitGemm_Activation"),
    "decomposed tanh GELU": (lambda y, x: apply_decomposed_tanh_gelu(y), "LowBitGemm_Activation"),
    "decomposed GELU": (lambda y, x: y * 0.5 * (1 + torch.erf(y / math.sqrt(2))), "LowBitGemm_Gelu"),
    "ReLU as a clamp": (lambda y, x: y.clamp(min=0), "LowBitGemm_Relu"),
    "a function after a reshape": (lambda y, x: functional.silu(y.view(-1, 6, 64)), "LowBitGemm_Activation"),
    "a function after a residual": (lambda y, x: functional.leaky_relu(y + x), "LowBitGemm_Add_Activation"),
    "a function before a residual": (lambda y, x: x + functional.silu(y), "LowBitGemm_Activation_Add"),
    "GELU before a residual": (lambda y, x: functional.gelu(y) + x, "LowBitGemm_Gelu_Add"),
    "a scalar divisor": (lambda y, x: y / 3 + x, "LowBitGemm_Add"),
    "two gates": (lambda y, x: y.sigmoid().tanh(), "LowBitGemm_Activation tanh"),
    "a factor after GELU": (lambda y, x: functional.gelu(y) * 2, "LowBitGemm_Gelu mul"),
    "a gate of another tensor": (lambda y, x: y * x.sigmoid(), "LowBitGemm sigmoid mul"),
    "a gate with two users": (lambda y, x: y * (gate := y.sigmoid()) + gate * x, "LowBitGemm sigmoid mul mul add"),
    "a quadratic factor": (lambda y, x: y * y * y.sigmoid(), "LowBitGemm mul sigmoid mul"),
    "a broadcast against itself": (
        lambda y, x: y.view(-1, 384, 1) * y.view(-1, 1, 384).sigmoid(),
        "LowBitGemm sigmoid mul",
    ),
    "an epsilon below FP16's range": (lambda y, x: y.sigmoid() + 1e-8, "LowBitGemm_Activation add"),
    "two residuals": (lambda y, x: (y + x).relu() + x, "LowBitGemm_Add_Relu add"),
}
"""A function of a GEMM's result y and its input x, and the expected op names from the GEMM on."""


def build_graph(function, *constants):
    """Return the graph of `function` of a GEMM's result, its input and `constants`."""
    builder = GraphBuilder(*SHAPE)
    sources = [(builder.add_linear(builder.input_node), SHAPE), (builder.input_node, SHAPE), *constants]
    return builder.finish_graph(add_traced_function(builder, function, *sources))


@pytest.mark.parametrize("case_name", EPILOGUE_CASES)
def test_epilogue_has_the_expected_ops_and_preserves_the_output(case_name):
    function, expected_op_names = EPILOGUE_CASES[case_name]
    graph = build_graph(function)
    rewritten_graph = apply_passes(graph, EPILOGUE_PASS_NAMES)
    assert list_op_names(rewritten_graph)[1:] == expected_op_names.split()
    assert_graphs_are_equivalent(graph, rewritten_graph, batch_sizes=[2])


def test_sigmoid_of_masked_values_is_not_fused():
    graph = build_graph(lambda y, x, mask: (y + (x + mask)).sigmoid(), MASK)
    assert_graphs_are_equivalent(graph, compile_graph(graph, "fp32"), batch_sizes=[2])
    assert_graphs_are_equivalent(graph, compile_graph(graph, "fp16"), batch_sizes=[2])


def test_number_divided_by_a_matmul_is_not_folded():
    builder = GraphBuilder(*SHAPE)
    quotient = builder.add_call(aten.div.Tensor, torch.rand(64) + 1, builder.add_linear(builder.input_node))
    assert list_op_names(apply_passes(builder.finish_graph(quotient), EPILOGUE_PASS_NAMES))[-1] == "div"


def compile_with_ranges(graph):
    """Return `graph` compiled for FP16 with measured ranges, and the dtype of its output before the guards."""
    graph.run(*create_random_inputs(graph.signature, 2), executor=record_range)
    compiled_graph = compile_graph(graph, "fp16")
    assert_graphs_are_equivalent(graph, compiled_graph, batch_sizes=[2])
    return compiled_graph, infer_float16_meta_values(compiled_graph)[compiled_graph.output_nodes[0]].dtype


@pytest.mark.parametrize(
    ("function", "constant"),
    [
        (lambda y, x, token: y + (x + token), torch.full(SHAPE, 1e-6)),
        (lambda y, x, layer_scale: y * layer_scale + x, torch.full((64,), 1e-6)),
        (lambda y, x, gain: y + x * (x.pow(2) + 1).rsqrt() * gain, torch.ones(64)),
    ],
    ids=["tiny token", "tiny layer scale", "decomposed normalization"],
)
def test_residual_within_the_safe_range_does_not_inherit_float32(function, constant):
    compiled_graph, output_dtype = compile_with_ranges(build_graph(function, constant))
    assert list_op_names(compiled_graph)[-1].endswith("LowBitGemm_Add") and output_dtype == torch.float16


@pytest.mark.parametrize(
    "function",
    [lambda y, x: y + x * 1e4, lambda y, x: y * 1e-6, lambda y, x: y + x.abs().log()],
    ids=["large residual", "tiny result", "logarithm"],
)
def test_result_outside_the_safe_range_stays_float32(function):
    compiled_graph, output_dtype = compile_with_ranges(build_graph(function))
    assert not any("Add" in name for name in list_op_names(compiled_graph)) and output_dtype == torch.float32
