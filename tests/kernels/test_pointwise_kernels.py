"""Tests of the parametric functions and the pointwise programs on the kernels."""

from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.utils import _pytree as pytree

from camoquant.compiler.function_matching import FUNCTION_RULES
from camoquant.compiler.symbolic_function import IDENTITY
from camoquant.ir.ops.fused_op import FusedOp
from camoquant.ir.schemas.operators.activation import EPILOGUE_GATES
from support.cases import assert_matches_reference
from support.fused_op_cases import generate_fused_op_case
from support.pointwise_cases import create_product_attributes

aten = torch.ops.aten
FUNCTION_CASES = {
    "silu": (aten.silu.default, (), functional.silu),
    "hardswish": (aten.hardswish.default, (), functional.hardswish),
    "relu6": (aten.hardtanh.default, (0, 6), functional.relu6),
    "leaky_relu": (aten.leaky_relu.default, (0.01,), functional.leaky_relu),
    "sigmoid": (aten.sigmoid.default, (), torch.sigmoid),
    "tanh": (aten.tanh.default, (), torch.tanh),
    "tanh_gelu": (aten.gelu.default, ("tanh",), partial(functional.gelu, approximate="tanh")),
    "gelu": (aten.gelu.default, ("none",), functional.gelu),
}
"""An ATen operator, its other arguments, and the reference."""


@pytest.mark.parametrize("name", FUNCTION_CASES)
def test_function_matches_torch_on_every_float16_value(kernels, copy_to_device, name):
    target, arguments, reference = FUNCTION_CASES[name]
    function = FUNCTION_RULES[target](IDENTITY, *arguments).convert_to_parametric()
    x = torch.arange(-(2**15), 2**15).short().view(torch.half).view(1, 16, 16, 256)
    finite_x = x.nan_to_num(0, 0, 0)
    attributes = create_product_attributes(256, function, operand_count=1)
    results = [kernels.run_fused_op(FusedOp.from_op_type("Pointwise2"), [copy_to_device(x)] * 2, attributes).cpu()]
    assert results[0].isfinite().equal(x.isfinite())
    if function.gate in EPILOGUE_GATES:
        operands = [copy_to_device(finite_x), copy_to_device(torch.eye(10)[4, :, None].repeat(1, 256))]
        attributes = {"maps": 256, "gate": function.gate, "coefficients": function.coefficients}
        results.append(kernels.run_fused_op(FusedOp.from_op_type("Depthwise_Activation"), operands, attributes).cpu())
    for actual in results:
        expected = reference(finite_x.double())
        torch.testing.assert_close(actual.double()[x.isfinite()], expected[x.isfinite()], rtol=5e-4, atol=2e-6)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Pointwise4", {"channel_count": 1}),
        ("Pointwise4", {"channel_count": 19}),
        ("Pointwise4", {"channel_count": 72}),
        ("Pointwise2", {"channel_count": 2056, "feature_map_shape": (2, 1, 2)}),
        ("Pointwise4_TokenGroupQuantize", {"channel_count": 100}),
        ("Pointwise4_BalancedQuantize", {"channel_count": 96, "token_group_options": {}}),
        ("Pointwise2_BalancedQuantize", {"channel_count": 320, "token_group_options": {"scope": 1}}),
        ("Pointwise2_TokenGroupQuantize", {"channel_count": 10240, "feature_map_shape": (1, 1, 2)}),
    ],
)
@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 8))])
def test_program_matches_the_reference_with_every_tactic(kernels, copy_to_device, name, options, seed):
    fused_op, operands, attributes = generate_fused_op_case(name, seed=seed, **options)
    device_operands = list(map(copy_to_device, operands))
    for tactic in kernels.list_tactics(fused_op, device_operands, attributes) if fused_op.has_quantized_output else [0]:
        actual = kernels.run_fused_op(fused_op, device_operands, attributes, tactic)
        assert_matches_reference(fused_op, operands, attributes, actual)


@pytest.mark.slow
def test_image_scale_covers_more_blocks_than_partial_maxima(kernels, copy_to_device):
    fused_op, operands, attributes = generate_fused_op_case(
        "Pointwise2_TokenGroupQuantize",
        feature_map_shape=(1, 33, 32),
        channel_count=1024,
        token_group_options={"scope": 1},
    )
    attributes |= create_product_attributes(1024)
    operands = [torch.randn(1, 33, 32, 1024).half(), torch.ones(1, 1, 1, 1).half()]
    operands[0][0, -1, -1, -1] = 100
    actual = kernels.run_fused_op(fused_op, list(map(copy_to_device, operands)), attributes)
    assert_matches_reference(fused_op, operands, attributes, actual)


@pytest.mark.parametrize("name", ["Pointwise2", "Pointwise2_BalancedQuantize"])
def test_overflow_propagates_through_a_clamp(kernels, copy_to_device, name):
    fused_op, operands, attributes = generate_fused_op_case(name, channel_count=64, token_group_options={})
    clamp = IDENTITY.apply_clamp(0, 6).convert_to_parametric()
    operands[:2] = torch.ones(2, 2, 3, 5, 64).half()
    operands[0].view(-1)[3] = torch.nan
    attributes |= create_product_attributes(64, clamp)
    outputs = kernels.run_fused_op(fused_op, list(map(copy_to_device, operands)), attributes)
    assert not pytree.tree_leaves(outputs)[-1].isfinite().all()


@pytest.mark.parametrize(
    ("shape", "changes", "expected"),
    [
        ((2, 2, 5, 64), {}, "x1 has height=2, but must have 1 or 3"),
        (
            (2, 3, 5, 64),
            {"channel_offsets": [0, 8, 0, 0]},
            "x1 has 64 channels, but must have 1 or output_channels=64 from the offset 8",
        ),
        ((2, 3, 5, 64), {"is_balanced": 1}, "is_balanced=1 needs 4 operands, but operand_count=2"),
    ],
)
def test_program_that_would_read_out_of_bounds_is_rejected(kernels, copy_to_device, shape, changes, expected):
    operands = [copy_to_device(torch.ones(operand_shape).half()) for operand_shape in ((2, 3, 5, 64), shape)]
    with pytest.raises(RuntimeError, match=f"^Pointwise2: {expected}.$"):
        kernels.run_fused_op(FusedOp.from_op_type("Pointwise2"), operands, create_product_attributes(64) | changes)
