"""A fused op does not output its intermediate codes. Its comparators must still detect a small fault in any op."""

import pytest
from torch.utils import _pytree as pytree

from camoquant.validation.parity.comparators import create_comparators
from camoquant.validation.parity.tolerances import TOLERANCES
from support.fused_op_cases import generate_fused_op_case

QUANTIZE_GEMM_NAME = "Norm_TokenGroupQuantize_LowBitGemm_Add_Gelu"


@pytest.mark.parametrize(
    ("name", "operand_name", "factor"),
    [
        *((QUANTIZE_GEMM_NAME, operand_name, 1.005) for operand_name in ("norm", "col_scale", "bias", "residual")),
        ("ChannelQuantize_LowBitGemm", "x", 1.005),
        ("Norm_Patches_TokenGroupQuantize", "norm", 1.001),
        ("LowBitGemm_Relu_OutputTokenGroupQuantize", "col_scale", 1.005),
        ("Norm_BalancedQuantize_LowBitGemm_Gelu_OutputBalancedQuantize", "output_balance", 1.02),
        ("Norm_DctBandQuantize", "norm", 1.005),
        ("Depthwise_GeluGate_TokenGroupQuantize", "taps", 1.001),
        ("Depthwise_Relu_ChannelQuantize", "taps", 1.005),
        ("Depthwise_Gelu", "taps", 1.005),
        ("Norm", "norm", 1.005),
        ("TokenAttention", "key", 1.05),
        ("BiasedTokenAttention", "score_bias", 1.1),
        ("MaskedChannelAttention", "sharpness", 1.05),
    ],
)
def test_comparators_detect_a_small_operand_error(name, operand_name, factor):
    fused_op, operands, attributes = generate_fused_op_case(name, token_group_options={})
    faulty_operands = [
        value * factor if key == operand_name else value
        for key, value in zip(fused_op.operand_names, operands, strict=True)
    ]
    results = (pytree.tree_leaves(fused_op(*arguments, **attributes)) for arguments in (faulty_operands, operands))
    comparators = create_comparators(fused_op, operands, attributes, TOLERANCES["fp16"])
    assert not all(
        comparator(actual, expected) for comparator, actual, expected in zip(comparators, *results, strict=True)
    )
