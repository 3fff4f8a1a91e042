"""Tests of the DeformablePatches kernels, against torchvision's deformable convolution."""

import math

import pytest
import torch
from torchvision.ops import deform_conv2d

from camoquant.ir.ops.fused_op import FusedOp

FUSED_OP = FusedOp.from_op_type("DeformablePatches")
ATTRIBUTES = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [2, 1, 2, 1], "dilations": [2, 3]}


def generate_operands(channel_count):
    return [torch.randn(2, 9, 11, channel_count).half(), (3 * torch.randn(2, 5, 10, 12)).half()]


@pytest.mark.parametrize("channel_count", [8, 168])
def test_patches_match_a_convolution_with_identity_filters(kernels, copy_to_device, channel_count):
    x, offsets = operands = generate_operands(channel_count)
    offsets[0, 0, :3] = torch.tensor([65504, -65504, 1]).half()[:, None]
    weight = torch.eye(6 * channel_count).view(-1, 3, 2, channel_count).movedim(3, 1)
    expected = deform_conv2d(
        x.float().movedim(3, 1), offsets.float().movedim(3, 1), weight, None, (2, 1), (2, 1), (2, 3)
    )
    actual = kernels.run_fused_op(FUSED_OP, list(map(copy_to_device, operands)), ATTRIBUTES).cpu()
    torch.testing.assert_close(actual.float(), expected.movedim(1, 3), rtol=1e-3, atol=1e-5)


def test_offset_that_is_not_finite_gives_nan_in_its_tap(kernels, copy_to_device):
    operands = generate_operands(8)
    operands[1][1, 2, 3, [0, 5, 8]] = torch.tensor([math.nan, math.inf, -math.inf]).half()
    expected = ~operands[1].isfinite().unflatten(3, (6, 2)).all(4).repeat_interleave(8, 3)
    actual = kernels.run_fused_op(FUSED_OP, list(map(copy_to_device, operands)), ATTRIBUTES).cpu()
    assert torch.equal(actual.isnan(), expected) and torch.equal(FUSED_OP(*operands, **ATTRIBUTES).isnan(), expected)


def test_offsets_of_another_size_are_rejected(kernels, copy_to_device):
    x, offsets = generate_operands(8)
    with pytest.raises(RuntimeError, match="tap_offsets has output_height=4, but must have 5"):
        kernels.run_fused_op(FUSED_OP, [copy_to_device(x), copy_to_device(offsets[:, :4].contiguous())], ATTRIBUTES)
