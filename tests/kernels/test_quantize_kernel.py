"""Tests of the TokenGroupQuantize kernel against its PyTorch reference."""

from dataclasses import asdict, replace

import pytest
import torch

from camoquant.ir.ops import TOKEN_GROUP_QUANTIZE
from camoquant.ir.ops.token_groups import TokenGroupQuantizer
from camoquant.ir.schemas.constants import ScaleScope
from support.cases import (
    assert_matches_reference,
    convert_to_fused_op,
    generate_edge_case_activations,
    generate_token_group_quantizer,
)


def assert_quantizer_matches_reference(run_kernel, x, quantizer, tactic=0):
    """Compare the kernel's codes and scales for `x` with the reference: exactly, unless `quantizer` uses DCRP."""
    expected_codes, expected_scale = TOKEN_GROUP_QUANTIZE(x, **asdict(quantizer))
    codes, scale = (result.cpu() for result in run_kernel(TOKEN_GROUP_QUANTIZE, [x], asdict(quantizer), tactic))
    if quantizer.zero_rank:  # The kernel sums the standard deviation in a different order.
        assert_matches_reference(TOKEN_GROUP_QUANTIZE, [x], asdict(quantizer), (codes, scale))
    else:
        assert torch.equal(codes, expected_codes)
        assert torch.equal(scale, expected_scale)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("seed", range(42))
def test_random_configurations_match_the_reference(run_kernel, seed, dtype):
    quantizer = generate_token_group_quantizer(seed)
    assert_quantizer_matches_reference(
        run_kernel, generate_edge_case_activations(3, 19, quantizer.channels).to(dtype), quantizer, seed % 4
    )


@pytest.mark.parametrize("scope", ScaleScope)
@pytest.mark.parametrize("channel_count", [2049, 10240, 10241])
@pytest.mark.parametrize("zero_rank", [0, 7])
def test_tokens_that_need_several_passes_match_the_reference(run_kernel, channel_count, scope, zero_rank):
    quantizer = TokenGroupQuantizer(channel_count, 4, 32, 18, scope.value, 0.05, 0, zero_rank, 1.0, 0.75)
    x = generate_edge_case_activations(2, 3, channel_count)
    x[0, 0, -1] = 500  # The scale is set in the last pass.
    assert_quantizer_matches_reference(run_kernel, x, quantizer)


def test_image_with_more_blocks_than_partial_maxima_matches_the_reference(run_kernel):
    x = torch.randn(2, 300, 1100)
    x[1, -1, 5] = 40
    assert_quantizer_matches_reference(
        run_kernel, x, TokenGroupQuantizer(1100, 4, 32, 18, ScaleScope.IMAGE.value), tactic=1
    )


@pytest.mark.parametrize(
    "invalid_attributes", [{"group": 24}, {"group": 512}, {"bits": 9}, {"max_multiplier": 19}, {"scope": 3}]
)
def test_invalid_attributes_are_rejected(run_kernel, invalid_attributes):
    [(name, value)] = invalid_attributes.items()
    with pytest.raises((ValueError, RuntimeError), match=f"^TokenGroupQuantize: {name}={value} must be"):
        run_kernel(
            TOKEN_GROUP_QUANTIZE,
            [torch.randn(2, 32)],
            asdict(replace(TokenGroupQuantizer(32, 4, 32, 18), **invalid_attributes)),
        )


def test_misaligned_input_is_rejected_by_cuda(kernels, copy_to_device, backend):
    if backend not in ("cuda", "emulator"):
        pytest.skip("the CPU kernels have no alignment requirement")
    with pytest.raises(RuntimeError, match=r"^TokenGroupQuantize: the address of x has remainder 4 modulo 16"):
        kernels.run_fused_op(
            convert_to_fused_op(TOKEN_GROUP_QUANTIZE),
            [copy_to_device(torch.randn(65))[1:].view(2, 32)],
            asdict(TokenGroupQuantizer(32, 4, 32, 18)),
        )


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("ranks", [{}, {"radius_rank": 16}, {"zero_rank": 7}, {"zero_rank": 7, "floor": 0.75}])
@pytest.mark.parametrize("scope", [ScaleScope.TOKEN, ScaleScope.IMAGE])
def test_overflow_propagates_to_the_scale(run_kernel, scope, ranks, value):
    quantizer = TokenGroupQuantizer(96, 4, 32, 18, scope.value, tau=1.0, **ranks)
    x = torch.randn(2, 3, 96).half()
    x[1, 2, 40] = value
    expected = TOKEN_GROUP_QUANTIZE(x, **asdict(quantizer))[1].isfinite()
    assert not expected[1, 2]
    assert torch.equal(run_kernel(TOKEN_GROUP_QUANTIZE, [x], asdict(quantizer))[1].isfinite().cpu(), expected)
