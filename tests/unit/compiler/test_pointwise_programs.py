"""Tests of the lowering of pointwise regions to programs, against the unfused nodes."""

import operator
import random

import pytest
import torch
from torch.nn import functional

from camoquant.compiler.magnitude_bounds import compute_magnitude_bounds
from camoquant.compiler.pipeline import compile_graph
from camoquant.ir.example_inputs import create_random_inputs
from camoquant.ir.ops.fused_op import FusedOp
from camoquant.ir.schemas.op_schema import CheckLevel
from camoquant.ir.schemas.validation import find_violation
from support.graph_builder import GraphBuilder
from support.graph_comparison import assert_graphs_are_equivalent
from support.traced_graphs import add_traced_function
from unit.compiler.test_fusion_passes import apply_passes, list_op_names

aten = torch.ops.aten
SHAPE = (4, 6, 64)


def apply_swiglu(hidden):
    return functional.silu(hidden[..., :32]) * hidden[..., 32:]


def blend_with_gate(a, b, logits):
    gate = logits.sigmoid()
    return gate * a + (1 - gate) * b


REGION_CASES = {
    "a sum of four": (lambda a, b, c, w: a + b - c + w, "Pointwise4"),
    "a sum of five": (lambda a, b, c, w: a + b + c + w + b, "Pointwise2 Pointwise4"),
    "a scaled difference": (lambda a, b, c, w: torch.sub(a, b, alpha=3).relu(), "Pointwise2"),
    "one minus a sigmoid": (lambda a, b, c, w: 1 - a.sigmoid(), "Pointwise2"),
    "a gate for each image": (lambda a, b, c, w: functional.hardsigmoid(b[:, :1, :1]) * a, "Pointwise2"),
    "a gate for each pixel": (lambda a, b, c, w: a * b[..., 5:6].sigmoid() + c, "slice Pointwise4"),
    "an expanded gate": (lambda a, b, c, w: a * b.amax(1, True).expand(-1, 4, -1, -1), "amax Pointwise2"),
    "a mask": (lambda a, b, c, w: 1 - a.view(-1, 48, 8, 4), "Pointwise2"),
    "a blend": (lambda a, b, c, w: blend_with_gate(a, b, c), "Pointwise4"),
    "a product of sums": (lambda a, b, c, w: (a + b).tanh() * functional.gelu(c + w), "Pointwise4"),
    "SiLU of a sum": (lambda a, b, c, w: (y := a + b) * y.sigmoid(), "Pointwise2"),
    "SwiGLU": (lambda a, b, c, w: apply_swiglu(a), "Pointwise2"),
    "SwiGLU of tokens": (lambda a, b, c, w: apply_swiglu(a.view(-1, 24, 64)), "Pointwise2"),
    "an affine map and ReLU": (lambda a, b, c, w: (a * w + w).relu(), "Pointwise4"),
    "a slice that omits channels": (
        lambda a, b, c, w: a[..., :32].sigmoid() * b.view(-1, 4, 12, 32)[:, :, :6],
        "slice Pointwise2",
    ),
    "an unaligned slice": (lambda a, b, c, w: a[..., 4:36] * b[..., 32:], "slice Pointwise2"),
    "several operations on strided slices": (
        lambda a, b, c, w: (a[..., ::2] * b[..., ::2] + a[..., 1::2]).cos(),
        "slice slice slice Pointwise4 cos",
    ),
    "one operation on strided slices": (lambda a, b, c, w: a[..., ::2] * a[..., 1::2], "slice slice mul"),
    "a sum that is reshaped": (
        lambda a, b, c, w: (a + w).view(-1, 4, 12, 32) * b.view(-1, 4, 12, 32),
        "Pointwise2 Pointwise2",
    ),
    "an intermediate with another user": (lambda a, b, c, w: (y := a + b) * y.cos() + c, "Pointwise2 cos Pointwise4"),
    "a quotient": (lambda a, b, c, w: a / (b.abs() + 1), "Pointwise2 div"),
    "an FP32 operand": (lambda a, b, c, w: a * b.exp(), "exp mul"),
    "a boolean operand": (lambda a, b, c, w: a * (b > 0), "gt mul"),
    "standard neighbors": (lambda a, b, c, w: (a.cos() + b.cos()).cos(), "cos cos add cos"),
    "an outer product": (lambda a, b, c, w: a.view(-1, 24, 64, 1) * w, "mul"),
}
"""A function of three fused ops' results and a per-channel constant, and the expected op names after those ops."""


def build_graph(function):
    """Return the graph of `function` of three depthwise convolutions and a per-channel constant."""
    builder = GraphBuilder(*SHAPE)
    sources = [(builder.add_depthwise(builder.input_node), SHAPE) for _ in range(3)]
    return builder.finish_graph(add_traced_function(builder, function, *sources, torch.randn(64)))


def lower_programs(graph):
    """Return `graph` with its programs lowered, after checking their schemas and the output."""
    rewritten_graph = apply_passes(graph, ["lower_pointwise_programs"])
    assert_graphs_are_equivalent(graph, rewritten_graph, batch_sizes=[1, 3])

    def check_node(node, args, kwargs):
        if isinstance(node.target, FusedOp):
            shapes = {name: operand.shape for name, operand in zip(node.target.operand_names, args, strict=True)}
            assert find_violation(node.target, kwargs, shapes, CheckLevel.CUDA) is None
        return node.target(*args, **kwargs)

    rewritten_graph.run(*create_random_inputs(graph.signature, 2), executor=check_node)
    return rewritten_graph


@pytest.mark.parametrize("case_name", REGION_CASES)
def test_region_has_the_expected_programs_and_preserves_the_output(case_name):
    function, expected_op_names = REGION_CASES[case_name]
    op_names = list_op_names(lower_programs(build_graph(function)))
    assert sorted(name for name in op_names if name != "Depthwise") == sorted(expected_op_names.split())


def generate_expression(seed):
    """Return a random function for `build_graph`, whose intermediate values can have several users."""

    def compute_expression(a, b, c, w):
        generator = random.Random(seed)
        unary_operators = [torch.sigmoid, torch.relu, functional.silu, functional.gelu, lambda x: 0.5 - x * 2]
        values, result = [a, b, c, w, b[:, :1], c[..., :1]], a
        for _ in range(generator.randint(2, 8)):
            operands = [result, generator.choice(values)]
            if generator.random() < 0.4:
                operands[1] = generator.choice(unary_operators)(operands[1])
            generator.shuffle(operands)
            result = generator.choice([operator.add, operator.sub, operator.mul])(*operands)
            result = generator.choice(unary_operators)(result) if generator.random() < 0.4 else result
            values.append(result)
        return result

    return compute_expression


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 60))])
def test_random_region_preserves_the_output_and_has_a_valid_bound(seed):
    torch.manual_seed(seed)
    rewritten_graph = lower_programs(build_graph(generate_expression(seed)))
    assert any(name.startswith("Pointwise") for name in list_op_names(rewritten_graph))
    bounds = compute_magnitude_bounds(rewritten_graph, {})
    assert bounds[rewritten_graph.output_nodes[0]] >= rewritten_graph.run(torch.randn(2, *SHAPE)).abs().max()


@pytest.mark.parametrize(
    ("scope", "is_reshaped", "is_fused"), [(0, True, True), (1, False, True), (1, True, False), (2, False, False)]
)
def test_quantizer_is_fused_unless_its_scale_prevents_it(scope, is_reshaped, is_fused):
    """A reshape can change which tokens share a per-image scale, and a fixed scale would drop a NaN."""
    builder = GraphBuilder(*SHAPE)
    result = builder.add_call(aten.mul.Tensor, *(builder.add_depthwise(builder.input_node) for _ in range(2)))
    quantizer_outputs = builder.add_quantizer(builder.add_reshape(result, -1, 6, 64) if is_reshaped else result)
    quantizer = quantizer_outputs[0].args[0]
    quantizer.kwargs = {**quantizer.kwargs, "scope": scope, "fixed_scale": 0.05}
    graph = builder.finish_graph(builder.add_gemm(quantizer_outputs))
    rewritten_graph = apply_passes(graph, ["lower_pointwise_programs", "fuse_pointwise_quantizers"])
    assert ("Pointwise2_TokenGroupQuantize" in list_op_names(rewritten_graph)) == is_fused
    assert_graphs_are_equivalent(graph, rewritten_graph, batch_sizes=[2])


@pytest.mark.parametrize(("start", "expected_guard_count"), [(0, 1), (32, 0)])
def test_overflow_in_channels_that_a_program_omits_is_guarded(start, expected_guard_count):
    """The comparison reads all channels, and drops a NaN."""
    builder = GraphBuilder(*SHAPE)
    features = builder.add_depthwise(builder.input_node)
    slices = [builder.add_call(aten.slice.Tensor, features, 3, offset, offset + 32) for offset in (0, start)]
    total = builder.add_call(aten.add.Tensor, slices[0], builder.add_call(aten.sigmoid.default, slices[1]))
    is_positive = builder.add_call(aten.gt.Scalar, builder.add_call(aten.amax.default, features, [3], True), 0)
    compiled_graph = compile_graph(builder.finish_graph(builder.add_call(aten.mul.Tensor, total, is_positive)), "fp16")
    assert "slice" not in list_op_names(compiled_graph)
    assert len(compiled_graph.find_calls(aten.sum.dim_IntList)) == expected_guard_count


def test_overflow_in_a_program_is_guarded_before_a_max_pool():
    graph = build_graph(lambda a, b, c, w: aten.amax.default((a * b).sigmoid() * c, [1]).cos())
    compiled_graph = compile_graph(graph, "fp16")
    assert "Pointwise4" in list_op_names(compiled_graph)
    assert compiled_graph.run(torch.randn(1, *SHAPE)).isfinite().all()
    [program] = [node for node in compiled_graph.nodes if getattr(node.target, "name", "") == "Pointwise4"]
    assert aten.sum.dim_IntList in {user.target for user in program.users}
