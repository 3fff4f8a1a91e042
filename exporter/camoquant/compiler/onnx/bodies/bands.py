"""The function bodies of DctBandQuantize and LowBitBandGemm. Runtimes constant-fold the DCT basis at load time."""

import math
from collections.abc import Sequence

from onnxscript import FLOAT, INT8, INT32, INT64
from onnxscript import opset20 as op

from camoquant.compiler.onnx.bodies.channels import broadcast_row_scale, compute_static_codes
from camoquant.compiler.onnx.bodies.float_ops import Patches
from camoquant.compiler.onnx.bodies.low_bit_matmul import add_bias, compute_scaled_accumulators, unpack_centered_weights
from camoquant.compiler.onnx.bodies.opset import define_function_body, pad_channel_count

HALF_PI = math.pi / 2


@define_function_body
def compute_dct_cosines(frequencies: INT64, extent: INT64) -> FLOAT:
    """Return the 1-D DCT basis vectors for `frequencies`, as [frequencies, extent].

    The phase is reduced modulo the period in integers, because float32 would lose precision on large angles.
    """
    frequency_column = op.Unsqueeze(frequencies, [1])
    phase = frequency_column * (op.Range(0, extent, 1) * 2 + 1)
    float_extent = op.Cast(extent, to=FLOAT.dtype)
    angle = op.Cast(phase - phase / (extent * 4) * (extent * 4), to=FLOAT.dtype) * HALF_PI / float_extent
    return op.Cos(angle) * op.Sqrt(op.Cast(op.Min(frequency_column, 1) + 1, to=FLOAT.dtype) / float_extent)


@define_function_body
def build_dct_basis(bands: INT32, tile_size: INT64) -> FLOAT:
    """Return the basis of `bands`, [bands, tokens per tile], for the (height, width) `tile_size`."""
    band_indices, tile_width = op.Cast(bands, to=INT64.dtype), op.Gather(tile_size, 1)
    vertical_basis = compute_dct_cosines(band_indices / tile_width, op.Gather(tile_size, 0))
    horizontal_basis = compute_dct_cosines(band_indices - band_indices / tile_width * tile_width, tile_width)
    return op.Reshape(op.Unsqueeze(vertical_basis, [2]) * op.Unsqueeze(horizontal_basis, [1]), [0, -1])


@define_function_body
def DctBandQuantize(
    x: FLOAT, balance: FLOAT, bands: INT32, levels: FLOAT, channels: int, tile: Sequence[int]
) -> tuple[INT8, FLOAT]:
    """Compute `ir.ops.bands.dct_band_quantize`, with the same parameters."""
    smoothed_input = (op.Cast(x, to=FLOAT.dtype) - op.Gather(balance, 0)) * op.Gather(balance, 1)
    shape = op.Concat([0, 0, 0], op.ReduceProd(tile), op.Reshape(channels, [1]), axis=0)
    tiles = op.Reshape(Patches(smoothed_input, patch=tile), shape)
    coefficients = op.MatMul(build_dct_basis(bands, tile), tiles)
    band_parameters = op.Unsqueeze(levels, [2])
    code_scale = op.Reciprocal(op.Gather(band_parameters, 1) * op.Gather(band_parameters, 3))
    return compute_static_codes(coefficients, band_parameters, channels), broadcast_row_scale(code_scale, coefficients)


@define_function_body
def LowBitBandGemm(
    codes: INT8,
    row_scale: FLOAT,
    weights: INT32,
    zero: INT32,
    col_scale: FLOAT,
    bias: FLOAT,
    bands: INT32,
    channels: int,
    tile: Sequence[int],
) -> FLOAT:
    """Compute `ir.ops.bands.low_bit_band_gemm`, with the same parameters."""
    centered_weights = unpack_centered_weights(weights, zero, pad_channel_count(channels), op.Constant(value_int=1))
    coefficients = compute_scaled_accumulators(op.Cast(codes, to=FLOAT.dtype), row_scale, centered_weights, col_scale)
    tiles = op.MatMul(op.Transpose(build_dct_basis(bands, tile), perm=[1, 0]), coefficients)
    tile_height, tile_width = op.Split(tile, num_outputs=2)
    output_count = op.Shape(zero)
    tile_rows = op.Transpose(
        op.Reshape(tiles, op.Concat([0, 0, 0], tile_height, tile_width * output_count, axis=0)), perm=[0, 1, 3, 2, 4]
    )
    return add_bias(
        op.Reshape(tile_rows, op.Concat([0], op.Shape(codes, start=1, end=3) * tile, output_count, axis=0)), bias
    )
