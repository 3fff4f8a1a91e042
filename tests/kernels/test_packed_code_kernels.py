"""Tests of the kernels that write and read packed codes, against the same kernels with int8 codes."""

import pytest
import torch

from camoquant.ir.ops import LOW_BIT_GEMM
from camoquant.ir.ops.packed_codes import unpack_codes
from camoquant.ir.schemas.constants import ScaleScope
from support.cases import assert_matches_reference, generate_matmul_operands
from support.packed_cases import PACKED_OP_NAMES, generate_packed_case, generate_packed_codes

INT4_TACTIC = 8
TOKEN, IMAGE = ScaleScope.TOKEN.value, ScaleScope.IMAGE.value
MATMUL_CASES = {"gemm": ((19,), 160, 37), "one_group": ((3,), 32, 5), "long_gemm": ((131,), 1312, 132)}
"""Each case is (token_shape, channel_count, output_channel_count)."""


def assert_exact_accumulators(run_kernel, case, tactic, packing, code_bit_width, weight_bit_width):
    """Compare the accumulators of a matmul on packed codes with a float64 product of the codes and the weights."""
    token_shape, channel_count, output_channel_count = MATMUL_CASES[case]
    (_, row_scale, weights, zero_point, col_scale, bias), centered_levels = generate_matmul_operands(
        token_shape, channel_count, output_channel_count, weight_bit_width
    )
    level_stride = 1 if weight_bit_width == 8 else 1 + (tactic + packing) % 2
    matrix = (level_stride * centered_levels + (level_stride - 1) * zero_point[:, None, None]).double()
    rows, codes = generate_packed_codes(token_shape, channel_count, packing, code_bit_width)
    actual = run_kernel(
        LOW_BIT_GEMM,
        (rows, torch.ones_like(row_scale), weights, zero_point, torch.ones_like(col_scale), torch.zeros_like(bias)),
        {"channels": channel_count, "spacing": level_stride, "packing": packing},
        tactic,
    )
    assert torch.equal(actual.cpu().double(), codes.double() @ matrix[:, 0].T)


def list_matmul_cases():
    return [pytest.param(case, marks=() if case == "gemm" else pytest.mark.slow) for case in MATMUL_CASES]


@pytest.mark.parametrize("tactic", range(INT4_TACTIC))
@pytest.mark.parametrize("case", list_matmul_cases())
def test_accumulators_are_exact(run_kernel, case, tactic):
    index = tactic + list(MATMUL_CASES).index(case)
    assert_exact_accumulators(run_kernel, case, tactic, 1 + index % 3, 4 - tactic // 2, [4, 2, 8, 3][index % 4])


@pytest.mark.parametrize(
    ("packing", "code_bit_width", "weight_bit_width"), [(3, 4, 4), (2, 4, 3), (1, 1, 2), (3, 2, 8)]
)
@pytest.mark.parametrize("case", list_matmul_cases())
def test_int4_tactic_gives_exact_accumulators(run_kernel, case, packing, code_bit_width, weight_bit_width):
    assert_exact_accumulators(run_kernel, case, INT4_TACTIC, packing, code_bit_width, weight_bit_width)


def assert_packing_keeps_the_result(kernels, copy_to_device, case, tactics=(0,)):
    """Compare `case` with its reference, and with the same kernel on int8 codes."""
    fused_op, operands, attributes = case
    plain_operands = list(operands)
    if fused_op.operand_names[0] == "codes" and "packing" in attributes:
        plain_operands[0] = unpack_codes(operands[0], attributes["channels"], attributes["packing"]).to(torch.int8)
    plain_attributes = {name: 0 if name.endswith("packing") else value for name, value in attributes.items()}
    for tactic in tactics:
        actual = kernels.run_fused_op(fused_op, list(map(copy_to_device, operands)), attributes, tactic)
        expected = kernels.run_fused_op(fused_op, list(map(copy_to_device, plain_operands)), plain_attributes, tactic)
        assert_matches_reference(fused_op, operands, attributes, actual)
        if fused_op.has_quantized_output:
            prefix = "output_" if "output_packing" in attributes else ""
            rows, channel_count = actual[0].cpu(), attributes[f"{prefix}channels"]
            assert not rows[..., channel_count // 32 * 17 :].any()
            actual = unpack_codes(rows, channel_count, attributes[f"{prefix}packing"]), actual[1]
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_dtype=False, check_device=False)


@pytest.mark.parametrize(
    ("op_type", "options", "changes"),
    [
        ("BalancedQuantize", {"channel_count": 32}, {"scope": IMAGE}),
        ("BalancedQuantize", {"channel_count": 224, "dtype": torch.float32}, {"scope": TOKEN}),
        ("BalancedQuantize", {"channel_count": 10304, "feature_map_shape": (1, 1, 2)}, {"scope": TOKEN}),
        ("Norm_TokenGroupQuantize", {"channel_count": 512}, {"zero_rank": 7, "tau": 1.0}),
        ("TokenGroupQuantize", {}, {"bits": 2, "max_multiplier": 127, "scope": 2, "fixed_scale": 0.03}),
        ("Norm_Patches_BalancedQuantize", {}, {}),
        ("Norm_GatherRows_TokenGroupQuantize", {}, {}),
        ("Depthwise_Gelu_BalancedQuantize", {"channel_count": 256}, {}),
        ("DepthwiseConv_Norm_TokenGroupQuantize", {}, {}),
        ("Norm_BalancedQuantize_LowBitGemm_Depthwise_Gelu_OutputBalancedQuantize", {}, {}),
        ("Pointwise2_BalancedQuantize", {}, {}),
        ("LowBitGemm_Gelu_OutputBalancedQuantize", {"channel_count": 96}, {"output_scope": TOKEN}),
        ("LowBitGemm_Relu_OutputTokenGroupQuantize", {}, {"output_scope": IMAGE, "output_radius_rank": 30}),
        ("LowBitConv_OutputBalancedQuantize", {}, {"output_scope": IMAGE}),
        ("TokenGroupQuantize_LowBitGemm_Relu_OutputTokenGroupQuantize", {}, {"output_scope": TOKEN}),
        ("Norm_GatherRows_TokenGroupQuantize_LowBitGemm_OutputNorm_OutputTokenGroupQuantize_OutputLowBitGemm", {}, {}),
    ],
)
def test_packing_keeps_the_result(kernels, copy_to_device, op_type, options, changes):
    fused_op, operands, attributes = generate_packed_case(op_type, len(op_type), **options)
    assert_packing_keeps_the_result(kernels, copy_to_device, (fused_op, operands, attributes | changes), (0, 3))


@pytest.mark.slow
@pytest.mark.parametrize("op_type", PACKED_OP_NAMES)
def test_packing_keeps_the_result_of_every_fused_op(kernels, copy_to_device, op_type):
    assert_packing_keeps_the_result(kernels, copy_to_device, generate_packed_case(op_type, len(op_type)))


@pytest.mark.parametrize("op_type", ["BalancedQuantize", "TokenGroupQuantize"])
def test_overflow_gives_a_nan_scale(kernels, copy_to_device, op_type):
    fused_op, operands, attributes = generate_packed_case(op_type)
    operands[0].view(-1)[3] = torch.inf
    _, scales = kernels.run_fused_op(fused_op, list(map(copy_to_device, operands)), attributes)
    assert scales.flatten()[0].isnan() and scales[1].isfinite().all()
