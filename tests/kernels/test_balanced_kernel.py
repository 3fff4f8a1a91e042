"""Tests of the BalancedQuantize kernel against its PyTorch reference."""

import pytest
import torch

from camoquant.ir.ops import BALANCED_QUANTIZE
from support.cases import assert_matches_reference, generate_balanced_case

SLOW_SEEDS = (20, 26)  # Slow on the emulator.


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.slow) if seed in SLOW_SEEDS else seed for seed in range(48)]
)
def test_balanced_quantize_matches_the_reference(run_kernel, seed):
    operands, attributes = generate_balanced_case(seed)
    assert_matches_reference(
        BALANCED_QUANTIZE, operands, attributes, run_kernel(BALANCED_QUANTIZE, operands, attributes)
    )


@pytest.mark.parametrize(
    ("channel_count", "bits", "is_unsigned"), [(1, 7, 0), (3, 8, 0), (4, 8, 1), (7, 7, 1)], ids=str
)
def test_image_with_few_channels_matches_the_reference(run_kernel, channel_count, bits, is_unsigned):
    attributes = {"channels": channel_count, "bits": bits, "rotation": 1, "is_unsigned": is_unsigned}
    attributes |= {"scope": 1, "reach": 0.875}
    images = torch.randn(2, 37, 41, channel_count) * torch.tensor([1.0, 50.0]).view(2, 1, 1, 1)
    operands = [images, torch.stack([torch.randn(channel_count), 0.5 + torch.rand(channel_count)])]
    assert_matches_reference(
        BALANCED_QUANTIZE, operands, attributes, run_kernel(BALANCED_QUANTIZE, operands, attributes)
    )
    images[1, 5, 6, 0] = torch.nan
    _, row_scale = run_kernel(BALANCED_QUANTIZE, operands, attributes)
    assert row_scale[0].isfinite().all() and row_scale[1].isnan().all()


@pytest.mark.parametrize(
    "invalid_attributes", [{"rotation": 64}, {"rotation": 3}, {"bits": 0}, {"bits": 9}, {"scope": 2}]
)
def test_invalid_attributes_are_rejected(run_kernel, invalid_attributes):
    attributes = {"channels": 192, "bits": 2, "rotation": 32, "is_unsigned": 0, "scope": 0, "reach": 1.0}
    operands = [torch.randn(4, 192), torch.ones(2, 192)]
    run_kernel(BALANCED_QUANTIZE, operands, attributes)
    [(name, value)] = invalid_attributes.items()
    with pytest.raises((ValueError, RuntimeError), match=f"^BalancedQuantize: {name}={value} must be"):
        run_kernel(BALANCED_QUANTIZE, operands, attributes | invalid_attributes)
