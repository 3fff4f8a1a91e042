"""Test inputs shared by the tests of the reference implementations, the kernels and the ONNX function bodies."""

import math
import random
from dataclasses import asdict, replace

import torch

from camoquant.ir.ops import ONNX_OP_TYPES
from camoquant.ir.ops.balanced import BalancedQuantizer
from camoquant.ir.ops.fused_op import FusedOp
from camoquant.ir.ops.packing import pack_weights
from camoquant.ir.ops.quantization_parameters import QuantizationParameters
from camoquant.ir.ops.token_groups import TokenGroupQuantizer
from camoquant.ir.schemas.constants import ScaleScope
from camoquant.ir.schemas.expressions import pad_channel_count
from camoquant.validation.parity.comparators import create_comparators
from camoquant.validation.parity.tolerances import TOLERANCES


def generate_edge_case_activations(*shape):
    """Return heavy-tailed activations of `shape` with a different scale for each channel (the last axis).

    Some tokens are non-negative, constant, zero or near zero.
    """
    x = torch.randn(*shape) * torch.randn(shape[-1]).mul(1.2).exp()
    tokens = x.view(-1, shape[-1])
    tokens[1::6].relu_()
    tokens[2::12] = 0.37
    tokens[3::12] = 0
    tokens[4::12] *= 1e-4
    return x


def generate_token_group_quantizer(seed):
    """Return a `TokenGroupQuantizer` with parameters sampled from `seed`. An odd `seed` enables DCRP."""
    generator = random.Random(seed)
    bit_width = 2 + seed % 7
    group_size = generator.choice([8, 16, 32, 32, 64, 128, 256])
    dcrp_options = {
        "zero_rank": generator.randint(1, group_size // 2),
        "tau": generator.choice([0.2, 1.0]),
        "floor": generator.choice([0.0, 0.75]),
    }
    return TokenGroupQuantizer(
        channels=generator.choice([1, 3, 19, 32, 48, 111, 128, 330, 989]),
        bits=bit_width,
        group=group_size,
        max_multiplier=generator.choice([1, *[127 // (2 ** (bit_width - 1) - 1)] * 3]),
        scope=list(ScaleScope)[seed % 3].value,
        fixed_scale=0.03125 * generator.randint(1, 9) / 3,
        radius_rank=generator.choice([0, 0, group_size - 1, group_size // 2]),
        **(dcrp_options if seed % 2 else {}),
    )


def generate_balanced_quantizer(channel_count, scope, generator):
    """Return a `BalancedQuantizer` with a random bit width, rotation, signedness and clip ratio.

    Args:
        channel_count: Channels per token. The rotation size divides this count.
        scope: The `ScaleScope` that shares one scale.
        generator: The `random.Random` to sample from.
    """
    max_rotation = math.gcd(channel_count, 32)
    rotation = generator.choice([max_rotation, max_rotation, max_rotation, math.gcd(channel_count, 8), 1])
    is_unsigned = int(rotation == 1 and generator.random() < 0.7)
    return BalancedQuantizer(
        channel_count,
        generator.randint(1, 8),
        rotation,
        is_unsigned,
        scope.value,
        generator.choice([0.375, 0.875, 1.0]),
    )


def generate_balanced_case(seed):
    """Return operands and attributes for BalancedQuantize, with the shape and attributes sampled from `seed`."""
    generator = random.Random(seed)
    channel_count = generator.choice([1, 3, 19, 24, 32, 48, 96, 110, 128, 320, 992, 10304])
    quantizer = replace(
        generate_balanced_quantizer(channel_count, [ScaleScope.TOKEN, ScaleScope.IMAGE][seed % 3 == 0], generator),
        bits=1 + seed % 8,
    )
    x = generate_edge_case_activations(*generator.choice([(57,), (3, 19), (2, 5, 7)]), channel_count)
    smoothing_table = torch.stack([torch.randn(channel_count) / 4 * (seed % 5 > 0), 0.5 + torch.rand(channel_count)])
    return [x.half() if generator.random() < 0.5 else x, smoothing_table], asdict(quantizer)


def generate_matmul_operands(
    token_shape, channel_count, output_channel_count, bit_width, tap_count=1, dtype=torch.float32
):
    """Generate random operands for a low-bit GEMM or convolution.

    Args:
        token_shape: The leading dimensions of the activation codes.
        channel_count: Input channels, before padding.
        output_channel_count: Rows of the weight matrix.
        bit_width: Bits per weight.
        tap_count: Filter taps, 1 for a GEMM.
        dtype: The data type of the bias, which is also the op's output type.

    Returns:
        The op's six operands, and the weight levels minus their zero points as
        [output_channel_count, tap_count, channel_count].
    """
    codes = torch.zeros(*token_shape, pad_channel_count(channel_count), dtype=torch.int8)
    codes[..., :channel_count] = torch.randint(-127, 128, (*token_shape, channel_count))
    row_scale = torch.rand(*token_shape, 1) * 1e-2 + 1e-3
    levels = torch.randint(2**bit_width, (output_channel_count, tap_count, channel_count))
    zero_point = (
        torch.full((output_channel_count,), 128)
        if bit_width == 8
        else torch.randint(2**bit_width, (output_channel_count,))
    )
    col_scale = (torch.rand(output_channel_count) + 0.1) / 2**bit_width
    bias = torch.randn(output_channel_count).to(dtype)
    operands = codes, row_scale, pack_weights(levels, bit_width), zero_point.int(), col_scale, bias
    return operands, levels - zero_point[:, None, None]


def create_conv_attributes(kernel_shape, strides=(1, 1), pads=(0, 0, 0, 0), dilations=(1, 1)):
    """Return the geometry attributes of LowBitConv.

    Args:
        kernel_shape: (height, width) of the filter.
        strides: (vertical, horizontal).
        pads: (top, left, bottom, right).
        dilations: (vertical, horizontal).
    """
    return {
        "kernel_shape": list(kernel_shape),
        "strides": list(strides),
        "pads": list(pads),
        "dilations": list(dilations),
    }


CONV_CASES = {
    "stem": ((2, 19, 23), 3, 20, create_conv_attributes((7, 7), (4, 4), (3, 3, 3, 3))),
    "padded_3x3": ((3, 7, 9), 45, 33, create_conv_attributes((3, 3), pads=(1, 1, 1, 1))),
    "head": ((2, 11, 6), 32, 1, create_conv_attributes((3, 3), pads=(1, 1, 1, 1))),
    "asymmetric": ((2, 9, 11), 17, 18, create_conv_attributes((3, 2), (2, 1), (1, 0, 2, 3), (1, 3))),
    "large_padding": ((1, 4, 4), 80, 130, create_conv_attributes((3, 3), pads=(18, 18, 18, 18), dilations=(18, 18))),
    "strided_1x1": ((2, 5, 5), 16, 16, create_conv_attributes((1, 1), (2, 2))),
}
"""Each case is ((batch_size, height, width), channel_count, output_channel_count, conv_attributes)."""


def generate_quantization_table(entry_count, bit_widths):
    """Return a quantization parameter table for values of about unit magnitude.

    Each of the `entry_count` entries has a bit width sampled from `bit_widths`.
    """
    quant_max = 2.0 ** torch.tensor(bit_widths)[torch.randint(len(bit_widths), (entry_count,))] - 1
    multiplier = (torch.rand(entry_count) * (127 // quant_max)).floor() + 1
    min_code = -(torch.rand(entry_count) * quant_max * multiplier).round()
    inverse_step_size = quant_max / (1 + 4 * torch.rand(entry_count))
    return QuantizationParameters(
        min_code / multiplier / inverse_step_size, inverse_step_size, quant_max, multiplier, min_code
    ).build_table()


CHANNEL_INPUT_SHAPES = [(1, 1), (57, 3), (3, 19, 48), (2, 5, 7, 111), (2, 9, 989), (3, 700, 256)]

BAND_CASES = {
    "single_token": ((1, 1, 1), 1, 1, [1, 1], 1),
    "window": ((3, 7, 7), 48, 37, [7, 7], 40),
    "rectangular_tile": ((2, 8, 15), 111, 64, [4, 5], 20),
    "tile_12x12": ((1, 24, 12), 33, 5, [12, 12], 101),
    "max_tile": ((1, 16, 32), 16, 33, [16, 16], 255),
    "single_row_tile": ((2, 3, 13), 70, 2, [1, 13], 1),
}
"""Each case is ((batch_size, height, width), channel_count, output_channel_count, tile_size, band_count)."""


def generate_band_case(case_name, dtype=torch.float32, bit_width=4):
    """Generate random operands for the two DCT band ops.

    Args:
        case_name: A key of `BAND_CASES`.
        dtype: The data type of the activations and the bias.
        bit_width: Bits per weight.

    Returns:
        The operands of DctBandQuantize, the operands of LowBitBandGemm, and the attributes of both ops.
    """
    (batch_size, height, width), channel_count, output_channel_count, tile_size, band_count = BAND_CASES[case_name]
    band_indices = torch.randperm(tile_size[0] * tile_size[1])[:band_count].sort().values.int()
    x = generate_edge_case_activations(batch_size, height, width, channel_count)
    smoothing_table = torch.stack([torch.randn(channel_count) / 4, 1 / (0.1 + x.abs().mean((0, 1, 2)))])
    gemm_operands, _ = generate_matmul_operands(
        (batch_size, height // tile_size[0], width // tile_size[1], band_count),
        channel_count,
        output_channel_count,
        bit_width,
        1,
        dtype,
    )
    quantize_operands = (
        x.to(dtype),
        smoothing_table,
        band_indices,
        generate_quantization_table(band_count, [2, 3, 4, 5, 6]),
    )
    return quantize_operands, (*gemm_operands, band_indices), {"channels": channel_count, "tile": tile_size}


def convert_to_fused_op(operator):
    """Return `operator` as a `FusedOp`, wrapping a single torch operator if necessary."""
    return operator if isinstance(operator, FusedOp) else FusedOp.from_op_type(ONNX_OP_TYPES[operator])


def assert_matches_reference(operator, operands, attributes, actual):
    """Assert that `actual` matches the reference implementation according to the comparators of `validate`.

    Codes are compared with the FP32 tolerances in both precisions.

    Args:
        operator: A `FusedOp` or a single torch operator, which computes the expected outputs.
        operands: The input tensors of `operator`.
        attributes: The keyword arguments of `operator`.
        actual: The tensor or tuple of tensors under test, on any device.
    """
    expected = operator(*operands, **attributes)
    expected, actual = (expected, actual) if isinstance(expected, tuple) else ([expected], [actual])
    tolerances = TOLERANCES["fp16" if expected[0].dtype == torch.float16 else "fp32"]
    for comparator, actual_output, expected_output in zip(
        create_comparators(convert_to_fused_op(operator), operands, attributes, tolerances),
        actual,
        expected,
        strict=True,
    ):
        assert (actual_output.shape, actual_output.dtype) == (expected_output.shape, expected_output.dtype)
        assert (check_result := comparator(actual_output.cpu(), expected_output)), str(check_result)
