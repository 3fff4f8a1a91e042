"""Tests of the matmul kernels that quantize their result, against the PyTorch reference and the unfused kernels."""

import pytest

from camoquant.ir.ops.fused_op import FusedOp
from camoquant.ir.schemas.constants import ScaleScope
from camoquant.ir.schemas.operators.output_quantizers import remove_output_prefix
from support.cases import assert_matches_reference
from support.fused_op_cases import generate_fused_op_case

BALANCED_MLP = "Norm_BalancedQuantize_LowBitGemm_Gelu_OutputBalancedQuantize"
TOKEN_GROUP_MLP = "TokenGroupQuantize_LowBitGemm_Relu_OutputTokenGroupQuantize"
BALANCED_GEMM = "LowBitGemm_Gelu_OutputBalancedQuantize"
BALANCED_CONV = "LowBitConv_Relu_OutputBalancedQuantize"
TOKEN_GROUP_CONV = "LowBitConv_OutputTokenGroupQuantize"
TOKEN, IMAGE = ScaleScope.TOKEN.value, ScaleScope.IMAGE.value


def generate_case(op_type, scope, feature_map_shape, k, n, bit_width=4):
    """Return the fused op `op_type`, its operands and its attributes, with an output quantizer of `scope`."""
    fused_op, operands, attributes = generate_fused_op_case(
        op_type,
        feature_map_shape=feature_map_shape,
        channel_count=k,
        output_channel_count=n,
        bit_width=bit_width,
        token_group_options={},
    )
    if "output_rotation" in attributes:
        attributes |= {"output_rotation": 32 if n % 32 == 0 else 8, "output_is_unsigned": 0, "output_bits": 4}
    return fused_op, operands, attributes | {"output_scope": scope}


def run_unfused_kernels(kernels, fused_op, operands, attributes):
    """Run the matmul and the output quantizer of `fused_op` as two nodes."""
    matmul, quantizer = FusedOp(fused_op.ops[:-1]), fused_op.ops[-1]
    operand_count = len(matmul.operands)
    matmul_attributes = {name: attributes[name] for name in matmul.attribute_names}
    result = kernels.run_fused_op(matmul, operands[:operand_count], matmul_attributes)
    quantizer_attributes = remove_output_prefix({name: attributes[name] for name in quantizer.attribute_names})
    return kernels.run_fused_op(FusedOp((quantizer.base,)), [result, *operands[operand_count:]], quantizer_attributes)


def assert_tactics_match(kernels, copy_to_device, case, tactic_step):
    """Compare every `tactic_step`-th tactic of `case` with the reference, and with the unfused kernels."""
    fused_op, operands, attributes = case
    device_operands = list(map(copy_to_device, operands))
    unfused_codes, unfused_scales = run_unfused_kernels(kernels, fused_op, device_operands, attributes)
    for tactic in kernels.list_tactics(fused_op, device_operands, attributes)[::tactic_step]:
        codes, scales = kernels.run_fused_op(fused_op, device_operands, attributes, tactic)
        assert_matches_reference(fused_op, operands, attributes, (codes, scales))
        # A tactic changes only the order of LayerNorm's sums, which can flip a tie in a few rows.
        are_rows_equal = (codes == unfused_codes).all(-1) & (scales == unfused_scales).all(-1)
        assert are_rows_equal.float().mean() >= (0.9 if "Norm" in fused_op.name else 1), tactic


@pytest.mark.parametrize(
    ("op_type", "scope", "feature_map_shape", "k", "n", "tactic_step"),
    [
        (BALANCED_MLP, TOKEN, (2, 3, 3), 96, 160, 4),
        (TOKEN_GROUP_MLP, TOKEN, (1, 3, 11), 64, 32, 3),
        (BALANCED_GEMM, TOKEN, (1, 3, 7), 200, 160, 5),
        (BALANCED_CONV, IMAGE, (2, 3, 7), 16, 64, 3),
        (TOKEN_GROUP_CONV, IMAGE, (2, 1, 3), 16, 32, 3),
        (TOKEN_GROUP_MLP, IMAGE, (3, 3, 7), 32, 96, 7),
        (BALANCED_GEMM, IMAGE, (2, 3, 7), 32, 40, 4),
    ],
)
def test_tactics_match_the_reference_and_the_unfused_kernels(
    kernels, copy_to_device, op_type, scope, feature_map_shape, k, n, tactic_step
):
    assert_tactics_match(kernels, copy_to_device, generate_case(op_type, scope, feature_map_shape, k, n), tactic_step)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op_type", "scope", "feature_map_shape", "k", "n", "bit_width", "tactic_step"),
    [
        (BALANCED_MLP, TOKEN, (2, 5, 7), 96, 288, 4, 1),
        (BALANCED_CONV, IMAGE, (3, 5, 7), 16, 96, 4, 1),
        (BALANCED_GEMM, TOKEN, (1, 1, 3), 64, 4096, 3, 9),
        (BALANCED_GEMM, TOKEN, (1, 1, 3), 64, 4128, 2, 99),
        (BALANCED_MLP, TOKEN, (1, 1, 3), 1280, 3072, 8, 99),
        (BALANCED_MLP, TOKEN, (1, 1, 20), 224, 64, 4, 99),
        (BALANCED_CONV, IMAGE, (2, 24, 25), 16, 96, 4, 99),
        (TOKEN_GROUP_MLP, IMAGE, (2, 1, 3), 32, 32, 4, 1),
        (TOKEN_GROUP_MLP, TOKEN, (1, 10, 30), 32, 256, 4, 7),
    ],
)
def test_size_limits_match_the_reference_and_the_unfused_kernels(
    kernels, copy_to_device, op_type, scope, feature_map_shape, k, n, bit_width, tactic_step
):
    case = generate_case(op_type, scope, feature_map_shape, k, n, bit_width)
    assert_tactics_match(kernels, copy_to_device, case, tactic_step)


@pytest.mark.parametrize(("op_type", "scope"), [(BALANCED_GEMM, TOKEN), (TOKEN_GROUP_CONV, IMAGE)])
def test_overflow_of_the_float_result_gives_a_nan_scale(kernels, copy_to_device, op_type, scope):
    fused_op, operands, attributes = generate_case(op_type, scope, (2, 2, 3), 32, 160)
    row_scale = operands[fused_op.operand_names.index("row_scale")]
    row_scale[1] = 1e12
    _, scales = kernels.run_fused_op(fused_op, list(map(copy_to_device, operands)), attributes)
    assert scales[0].isfinite().all() and scales[1].isnan().all()
