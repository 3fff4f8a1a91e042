"""Tests of the patch GEMM and of channel attention, whose tactics run either one cluster kernel or two kernels."""

import pytest
import torch

from camoquant.ir.ops.fused_op import FusedOp
from camoquant.ir.schemas.operators.output_quantizers import add_output_prefix
from support.cases import assert_matches_reference, generate_matmul_operands
from support.fused_op_cases import TABLE_GENERATORS, generate_fused_op_case

CLUSTER_TACTIC, TWO_KERNEL_TACTIC = 1, 2
ATTENTION_CLUSTER_TACTIC = 6


def generate_patch_gemm_case(quantizer_name, patch, channel_count, n, bit_width):
    """Return the fused op, its operands and its attributes, for 2 images of 3 x 3 patches of `channel_count`."""
    fused_op = FusedOp.from_op_type(f"Norm_GatherRows_{quantizer_name}_LowBitGemm")
    segment_count = patch[0] * patch[1]
    k = segment_count * channel_count
    _, _, attributes = generate_fused_op_case(fused_op.name, channel_count=32, bit_width=8, token_group_options={})
    (_, _, *constants), _ = generate_matmul_operands((1,), k, n, bit_width, 1, torch.float16)
    operands = [
        torch.randn(2, 9 * segment_count, channel_count).half(),
        TABLE_GENERATORS["norm"]((2, channel_count)),
        torch.randperm(9 * segment_count).view(9, segment_count).int(),
        *(TABLE_GENERATORS[name]((None, k)) for name in ("balance", "levels") if name in fused_op.operand_names),
        *constants,
    ]
    map_attributes = {"grid": [3, 3], "segments": segment_count, "segment_size": channel_count, "period_stride": 0}
    return fused_op, operands, attributes | map_attributes | {"channels": k}


@pytest.mark.parametrize(
    ("quantizer_name", "patch", "channel_count", "n", "bit_width"),
    [
        ("BalancedQuantize", [2, 2], 64, 170, 4),
        ("TokenGroupQuantize", [1, 4], 96, 40, 2),
        ("ChannelQuantize", [2, 2], 64, 40, 4),
        pytest.param("BalancedQuantize", [8, 8], 64, 64, 3, marks=pytest.mark.slow),
        pytest.param("TokenGroupQuantize", [4, 4], 128, 128, 4, marks=pytest.mark.slow),
        pytest.param("BalancedQuantize", [2, 1], 1280, 384, 8, marks=pytest.mark.slow),
    ],
)
def test_patch_gemm_tactics_match_the_reference(
    kernels, copy_to_device, quantizer_name, patch, channel_count, n, bit_width
):
    fused_op, operands, attributes = generate_patch_gemm_case(quantizer_name, patch, channel_count, n, bit_width)
    device_operands = list(map(copy_to_device, operands))
    for tactic in (CLUSTER_TACTIC, TWO_KERNEL_TACTIC):
        actual = kernels.run_fused_op(fused_op, device_operands, attributes, tactic)
        assert_matches_reference(fused_op, operands, attributes, actual)


@pytest.mark.parametrize(
    ("quantizer_name", "patch", "channel_count", "n", "next_n", "bit_widths"),
    [
        ("BalancedQuantize", [2, 1], 64, 96, 170, (4, 8)),
        ("TokenGroupQuantize", [2, 2], 64, 32, 64, (8, 3)),
        pytest.param("BalancedQuantize", [2, 2], 320, 320, 640, (4, 4), marks=pytest.mark.slow),
        pytest.param("BalancedQuantize", [8, 8], 64, 64, 128, (3, 2), marks=pytest.mark.slow),
        pytest.param("BalancedQuantize", [2, 1], 1280, 384, 768, (8, 8), marks=pytest.mark.slow),
        pytest.param("TokenGroupQuantize", [2, 1], 64, 32, 72, (4, 4), marks=pytest.mark.slow),
    ],
)
def test_patch_gemm_with_the_next_layer_matches_the_two_nodes(
    kernels, copy_to_device, quantizer_name, patch, channel_count, n, next_n, bit_widths
):
    patch_op, operands, attributes = generate_patch_gemm_case(quantizer_name, patch, channel_count, n, bit_widths[0])
    next_op, (_, *next_tables), next_attributes = generate_fused_op_case(
        f"Norm_{quantizer_name}_LowBitGemm",
        channel_count=n,
        output_channel_count=next_n,
        bit_width=bit_widths[1],
        token_group_options={},
    )
    fused_op = FusedOp.from_op_type(f"{patch_op.name}_OutputNorm_Output{quantizer_name}_OutputLowBitGemm")
    next_attributes["epsilon"] = 100.0
    fused_operands, fused_attributes = operands + next_tables, attributes | add_output_prefix(next_attributes)
    operands, next_tables = (list(map(copy_to_device, tensors)) for tensors in (operands, next_tables))
    for tactic in (CLUSTER_TACTIC, TWO_KERNEL_TACTIC):
        hidden = kernels.run_fused_op(patch_op, operands, attributes, tactic)
        expected = kernels.run_fused_op(next_op, [hidden, *next_tables], next_attributes)
        actual = kernels.run_fused_op(fused_op, operands + next_tables, fused_attributes, tactic)
        assert_matches_reference(fused_op, fused_operands, fused_attributes, actual)
        # Only the order of LayerNorm's sums differs, which changes the last bit of a scale or flips a tie.
        assert torch.isclose(actual, expected, rtol=2e-3, atol=1e-3).all(-1).float().mean() > 0.8, tactic


@pytest.mark.parametrize("token_count", [520, pytest.param(2100, marks=pytest.mark.slow)])
def test_channel_attention_clusters_match_the_reference(kernels, copy_to_device, token_count):
    fused_op = FusedOp.from_op_type("ChannelAttention")
    query = torch.randn(2, token_count, 32)
    projections = torch.cat([query, query + torch.randn_like(query), torch.randn_like(query)], -1).half()
    operands = [projections] * 3 + [8 * torch.rand(2)]
    attributes = {"heads": 2, "head_size": 16, "starts": [0, 32, 64]}
    actual = kernels.run_fused_op(fused_op, list(map(copy_to_device, operands)), attributes, ATTENTION_CLUSTER_TACTIC)
    assert_matches_reference(fused_op, operands, attributes, actual)
