"""Tests of the CPU's 3 x 3 convolution at sizes that select Winograd's algorithm. Its accumulators must be exact."""

import pytest
import torch
from torch.nn import functional

from camoquant.ir.ops import LOW_BIT_CONV
from camoquant.ir.ops.packing import pack_weights
from support.cases import assert_matches_reference, create_conv_attributes, generate_matmul_operands


@pytest.fixture(autouse=True)
def require_cpu_kernels(backend):
    if backend in ("cuda", "emulator"):
        pytest.skip("only the CPU kernels use Winograd's algorithm")


def assert_exact_conv(run_kernel, codes, levels, zero_points, bits, level_stride, pads=(1, 1, 1, 1), dilations=(1, 1)):
    """Compare the accumulators with PyTorch's float64 convolution. `levels` is [outputs, 9, channels]."""
    output_count, _, channel_count = levels.shape
    operands = (codes, torch.ones(*codes.shape[:3], 1), pack_weights(levels, bits), zero_points.int())
    attributes = create_conv_attributes((3, 3), pads=pads, dilations=dilations)
    actual = run_kernel(
        LOW_BIT_CONV,
        (*operands, torch.ones(output_count), torch.zeros(output_count)),
        {"channels": channel_count, "spacing": level_stride, **attributes},
    )
    weights = (levels * level_stride - zero_points.view(-1, 1, 1)).unflatten(1, (3, 3)).permute(0, 3, 1, 2)
    padded_codes = functional.pad(codes.permute(0, 3, 1, 2), (pads[1], pads[3], pads[0], pads[2]))
    expected = functional.conv2d(padded_codes.double(), weights.double(), dilation=dilations)
    assert torch.equal(actual, expected.permute(0, 2, 3, 1).float())


@pytest.mark.parametrize(
    ("input_shape", "output_count", "bits", "level_stride", "pads", "dilations"),
    [
        ((2, 24, 24, 144), 70, 4, 2, (1, 1, 1, 1), (1, 1)),
        ((1, 31, 27, 48), 1, 8, 1, (1, 1, 1, 1), (1, 1)),
        ((1, 33, 31, 16), 9, 3, 1, (0, 2, 1, 0), (1, 1)),
        ((3, 15, 23, 96), 33, 2, 2, (2, 3, 2, 3), (2, 3)),
        ((1, 24, 24, 128), 16, 8, 1, (6, 6, 6, 6), (6, 6)),
    ],
)
def test_accumulators_are_exact(run_kernel, input_shape, output_count, bits, level_stride, pads, dilations):
    codes = torch.randint(-128, 128, input_shape, dtype=torch.int8)
    levels = torch.randint(2**bits, (output_count, 9, input_shape[3]))
    zero_points = torch.randint(level_stride * 2**bits, (output_count,))
    assert_exact_conv(run_kernel, codes, levels, zero_points, bits, level_stride, pads, dilations)


@pytest.mark.parametrize(("channel_count", "zero_point"), [(224, 128), (240, 128), (112, 0), (128, 0), (16, 1000)])
def test_accumulators_are_exact_on_both_sides_of_the_range_limits(run_kernel, channel_count, zero_point):
    """The output transform keeps 26 bits, and the weight transform 16. Larger values need the direct kernel."""
    codes = torch.full((1, 24, 24, channel_count), -128, dtype=torch.int8)
    codes[:, 12:, ::2] = 127
    levels = torch.tensor([0, 255]).view(2, 1, 1).expand(2, 9, channel_count)
    assert_exact_conv(run_kernel, codes, levels, torch.full((2,), zero_point), 8, 1)


def test_epilogue_uses_the_scale_of_each_image(run_kernel):
    operands, _ = generate_matmul_operands((2, 22, 23), 64, 20, 4, 9, torch.float16)
    attributes = {"channels": 64, **create_conv_attributes((3, 3), pads=(1, 1, 1, 1))}
    assert_matches_reference(LOW_BIT_CONV, operands, attributes, run_kernel(LOW_BIT_CONV, operands, attributes))
