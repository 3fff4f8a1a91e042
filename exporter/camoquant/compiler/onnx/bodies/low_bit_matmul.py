"""The function bodies of LowBitGemm and LowBitConv. Runtimes constant-fold the weight unpacking at load time."""

from collections.abc import Sequence

from onnxscript import FLOAT, INT8, INT32, INT64
from onnxscript import opset20 as op

from camoquant.compiler.onnx.bodies.opset import define_function_body, pad_channel_count
from camoquant.ir.schemas.constants import WEIGHT_TILE_K, WEIGHT_TILE_N

TILE_SHAPE = [WEIGHT_TILE_N, WEIGHT_TILE_K]
BYTE_DIVISORS = [1, 256, 256**2, 256**3]
POWERS_OF_TWO = [2.0**power for power in range(9)]


@define_function_body
def unpack_bytes(words: INT32) -> FLOAT:
    """Return the four bytes of each of `words` along a new last axis.

    TensorRT has no bitwise operators, and Div is only safe on non-negative words.
    """
    word_column = op.Unsqueeze(words, [-1])
    is_negative = op.Cast(word_column < 0, to=INT32.dtype)
    sign = 1 - is_negative * 2
    shifted_words = (word_column + is_negative) * sign / op.Cast(BYTE_DIVISORS, to=INT32.dtype)
    return op.Cast((shifted_words - shifted_words / 256 * 256) * sign + is_negative * 255, to=FLOAT.dtype)


@define_function_body
def unpack_centered_weights(weights: INT32, zero_point: INT32, reduction_size: INT64, level_stride: INT64) -> FLOAT:
    """Return `level_stride` · level − `zero_point` for each weight, as [output channels, reduction_size].

    Args:
        weights: The packed weight levels, in the layout that ir/ops/packing.py describes.
        zero_point: The zero point of each output channel.
        reduction_size: The tap count times the padded channel count.
        level_stride: The distance between adjacent levels.
    """
    bit_width = op.Shape(weights, start=3)
    bit_offset = op.Range(0, 8, 1) * bit_width
    byte_offset = bit_offset / 8
    stream_bytes = unpack_bytes(weights)
    low_byte = op.Gather(stream_bytes, byte_offset, axis=3)
    high_byte = op.Gather(stream_bytes, op.Min(byte_offset + 1, bit_width - 1), axis=3)
    shift_divisor = op.Unsqueeze(op.Gather(POWERS_OF_TWO, bit_offset - byte_offset * 8), [1])
    shifted_bits = op.Floor((low_byte + high_byte * 256.0) / shift_divisor)
    level_count = op.Gather(POWERS_OF_TWO, bit_width)
    levels = shifted_bits - op.Floor(shifted_bits / level_count) * level_count
    # TensorRT supports at most eight axes, so the thread axis moves next to the byte axis first.
    thread_levels = op.Transpose(op.Reshape(levels, [0, 0, 8, 4, 8, 4]), perm=[0, 1, 2, 4, 3, 5])
    tiles = op.Transpose(op.Reshape(thread_levels, [0, 0, 4, 2, 2, 2, 32]), perm=[0, 2, 5, 3, 1, 4, 6])
    matrix = op.Reshape(tiles, op.Shape(weights, end=2) * TILE_SHAPE)
    unpadded_levels = op.Slice(matrix, [0, 0], op.Concat(op.Shape(zero_point), reduction_size, axis=0), [0, 1])
    return unpadded_levels * op.Cast(level_stride, to=FLOAT.dtype) - op.Unsqueeze(
        op.Cast(zero_point, to=FLOAT.dtype), [1]
    )


@define_function_body
def compute_scaled_accumulators(codes: FLOAT, row_scale: FLOAT, centered_weights: FLOAT, col_scale: FLOAT) -> FLOAT:
    """Multiply the codes by the weights, and apply both scales.

    The matmul is in float32, because the accumulators overflow FP16 and TensorRT cannot call a function body with Q/DQ
    nodes twice.

    Args:
        codes: Shape [..., reduction size].
        row_scale: The activation scales, broadcastable to [..., 1].
        centered_weights: The result of `unpack_centered_weights`.
        col_scale: The weight scale of each output channel.
    """
    return op.MatMul(codes, op.Transpose(centered_weights, perm=[1, 0])) * row_scale * col_scale


@define_function_body
def add_bias(values: FLOAT, bias: FLOAT) -> FLOAT:
    """Add `bias` to `values` in float32."""
    return values + op.Cast(bias, to=FLOAT.dtype)


@define_function_body
def LowBitGemm(
    codes: INT8,
    row_scale: FLOAT,
    weights: INT32,
    zero: INT32,
    col_scale: FLOAT,
    bias: FLOAT,
    channels: int,
    spacing: int,
) -> FLOAT:
    """Compute `ir.ops.low_bit_matmul.low_bit_gemm` on unpacked codes."""
    centered_weights = unpack_centered_weights(weights, zero, pad_channel_count(channels), spacing)
    return add_bias(
        compute_scaled_accumulators(op.Cast(codes, to=FLOAT.dtype), row_scale, centered_weights, col_scale), bias
    )


@define_function_body
def compute_tap_indices(
    axis: INT64, padded_shape: INT64, kernel_shape: INT64, strides: INT64, dilations: INT64
) -> INT64:
    """Return the input index of each tap of each output position along one axis, as [positions, taps].

    Args:
        axis: 0 for the height and 1 for the width.
        padded_shape: The shape of the padded channels-last input.
        kernel_shape, strides, dilations: The convolution geometry, as in ONNX Conv.
    """
    dilation = op.Gather(dilations, axis)
    last_tap_offset = (op.Gather(kernel_shape, axis) - 1) * dilation
    starts = op.Range(0, op.Gather(padded_shape, axis + 1) - last_tap_offset, op.Gather(strides, axis))
    return op.Unsqueeze(starts, [1]) + op.Range(0, last_tap_offset + 1, dilation)


@define_function_body
def LowBitConv(
    codes: INT8,
    row_scale: FLOAT,
    weights: INT32,
    zero: INT32,
    col_scale: FLOAT,
    bias: FLOAT,
    channels: int,
    kernel_shape: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
    spacing: int,
) -> FLOAT:
    """Compute `ir.ops.low_bit_matmul.low_bit_conv`, with the same parameters.

    The body gathers the taps, because TensorRT silently ignores Conv strides and dilations that are attribute
    references.
    """
    leading_pads, trailing_pads = op.Split(pads, num_outputs=2)
    padded_codes = op.Pad(
        op.Cast(codes, to=FLOAT.dtype), op.Concat([0], leading_pads, [0, 0], trailing_pads, [0], axis=0)
    )
    padded_shape = op.Shape(padded_codes)
    row_indices = op.Unsqueeze(compute_tap_indices(0, padded_shape, kernel_shape, strides, dilations), [1, 3])
    column_indices = op.Unsqueeze(compute_tap_indices(1, padded_shape, kernel_shape, strides, dilations), [0, 2])
    pixels = op.Reshape(padded_codes, op.Concat([0, -1], op.Shape(codes, start=3), axis=0))
    taps = op.Gather(pixels, row_indices * op.Gather(padded_shape, 2) + column_indices, axis=1)
    reduction_size = op.Gather(kernel_shape, 0) * op.Gather(kernel_shape, 1) * pad_channel_count(channels)
    patches = op.Reshape(taps, op.Concat([0, 0, 0], reduction_size, axis=0))
    image_scale = op.Slice(row_scale, [0, 0], [1, 1], [1, 2])
    return add_bias(
        compute_scaled_accumulators(
            patches, image_scale, unpack_centered_weights(weights, zero, reduction_size, spacing), col_scale
        ),
        bias,
    )
