"""Tests of percentile clipping and DCRP on the quantizers' fast path, which sorts each group."""

import pytest
import torch

from camoquant.ir.ops import TOKEN_GROUP_QUANTIZE
from support.cases import assert_matches_reference, generate_edge_case_activations
from support.fused_op_cases import generate_fused_op_case

PLAIN_ATTRIBUTES = {"bits": 4, "group": 32, "max_multiplier": 18, "fixed_scale": 0.0, "radius_rank": 0, "zero_rank": 0}
DCRP_OPTIONS = {"zero_rank": 7, "tau": 1.0, "floor": 0.75}


@pytest.mark.parametrize("rank", range(1, 33))
def test_fast_path_gives_the_codes_of_the_general_path(run_kernel, rank):
    """A float32 input takes the general path. With one group per token, the scale shows the ranked magnitude."""
    channel_count = [32, 32, 160, 96][rank % 4]
    x = generate_edge_case_activations(2, 7, channel_count).half()
    attributes = PLAIN_ATTRIBUTES | {"channels": channel_count, "scope": rank // 4 % 2, "tau": 0.5, "floor": 0.0}
    for name in ("radius_rank", "zero_rank"):
        actual, expected = (
            run_kernel(TOKEN_GROUP_QUANTIZE, [values], attributes | {name: rank}, 3) for values in (x, x.float())
        )
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "op_type",
    [
        "Norm_TokenGroupQuantize_LowBitGemm_Gelu_OutputTokenGroupQuantize",
        "Norm_TokenGroupQuantize_LowBitGemm",
        "Norm_GatherRows_TokenGroupQuantize_LowBitGemm",
        "LowBitConv_OutputTokenGroupQuantize",
        "Depthwise_Gelu_TokenGroupQuantize",
    ],
)
def test_fused_op_matches_the_reference(kernels, copy_to_device, op_type):
    fused_op, operands, attributes = generate_fused_op_case(
        op_type, channel_count=128, output_channel_count=64, token_group_options=DCRP_OPTIONS | {"radius_rank": 31}
    )
    actual = kernels.run_fused_op(fused_op, list(map(copy_to_device, operands)), attributes)
    assert_matches_reference(fused_op, operands, attributes, actual)
