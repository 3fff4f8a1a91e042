"""LowBitGemm and LowBitConv, the integer matmul that all quantization schemes share.

    y[m, n] = row_scale[m] · col_scale[n] · Σ_k code[m, k] · (spacing · w[n, k] − zero[n]) + bias[n]

`spacing` is the level stride and `zero` is the zero point. A stride of 2 with an odd zero point gives a grid without a
zero level. Accumulation is exact, scaling is in float32, and the result has the dtype of the bias. All tensors are
channels-last.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.nn import functional

from camoquant.ir.ops.definition import (
    BoundInputs,
    OpDefinition,
    compute_max_magnitude,
    register_definition,
)
from camoquant.ir.ops.packed_codes import unpack_codes
from camoquant.ir.ops.packing import unpack_weights
from camoquant.ir.schemas.constants import MAX_CODE
from camoquant.ir.schemas.operators.low_bit_matmul import CONV, GEMM

MAX_REDUCTION_SIZE = 2**31 // (MAX_CODE * 128)
"""The maximum reduction length for which the int32 accumulator cannot overflow."""


def compute_gemm_accumulators(
    codes: Tensor, weights: Tensor, zero_point: Tensor, *, channel_count: int, level_stride: int = 1
) -> Tensor:
    """Return the integer accumulators of a GEMM, in a float dtype that represents them exactly.

    Args:
        codes: Shape [..., padded channels].
        weights: The weight levels, packed by `pack_weights`.
        zero_point: The weight zero point of each output channel.
        channel_count: The input channel count without padding.
        level_stride: The factor applied to the weight levels before the zero point is subtracted.
    """
    centered_weights = unpack_centered_weights(weights, zero_point, 1, channel_count, level_stride)
    return functional.linear(codes[..., :channel_count].to(centered_weights.dtype), centered_weights[:, 0])


def compute_conv_accumulators(
    codes: Tensor,
    weights: Tensor,
    zero_point: Tensor,
    *,
    channel_count: int,
    kernel_shape: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
    level_stride: int = 1,
) -> Tensor:
    """Return the integer accumulators of a convolution, in a float dtype that represents them exactly.

    Args:
        codes: Shape [batch, height, width, padded channels].
        weights, zero_point, channel_count, level_stride: As in `compute_gemm_accumulators`.
        kernel_shape, strides, pads, dilations: The convolution geometry, as in ONNX Conv.
    """
    centered_weights = unpack_centered_weights(
        weights, zero_point, kernel_shape[0] * kernel_shape[1], channel_count, level_stride
    )
    feature_map = codes[..., :channel_count].to(centered_weights.dtype)
    # cuDNN may choose a transform-based algorithm, whose results are not exact integers.
    return convolve_channels_last(
        feature_map, centered_weights.unflatten(1, tuple(kernel_shape)), strides, pads, dilations
    ).round_()


def convolve_channels_last(
    feature_map: Tensor, kernel: Tensor, strides: Sequence[int], pads: Sequence[int], dilations: Sequence[int]
) -> Tensor:
    """Apply a float convolution, and return a channels-last result.

    Args:
        feature_map: Shape [batch, height, width, input channels].
        kernel: Shape [output channels, kernel height, kernel width, input channels].
        strides: The (vertical, horizontal) strides.
        pads: The (top, left, bottom, right) padding, in ONNX order.
        dilations: The (vertical, horizontal) dilations.
    """
    top, left, bottom, right = pads
    if (top, left) != (bottom, right):
        feature_map, top, left = pad_feature_map(feature_map, pads), 0, 0
    result = functional.conv2d(feature_map.movedim(3, 1), kernel.movedim(3, 1), None, strides, (top, left), dilations)
    return result.movedim(1, 3)


def pad_feature_map(feature_map: Tensor, pads: Sequence[int]) -> Tensor:
    """Zero-pad the channels-last `feature_map` by `pads`, which is (top, left, bottom, right)."""
    top, left, bottom, right = pads
    return functional.pad(feature_map, (0, 0, left, right, top, bottom))


_weight_cache: ContextVar[dict[tuple, Tensor] | None] = ContextVar("weight_cache", default=None)


@contextmanager
def cache_unpacked_weights() -> Iterator[None]:
    """Unpack each weight tensor only once within the context, at one byte per weight. Do not modify the tensors."""
    reset_token = _weight_cache.set({})
    try:
        yield
    finally:
        _weight_cache.reset(reset_token)


def unpack_centered_weights(
    weights: Tensor, zero_point: Tensor, tap_count: int, channel_count: int, level_stride: int
) -> Tensor:
    """Return `level_stride` · level − `zero_point` for each weight, as [output channels, taps, input channels].

    The dtype is float32 if that represents every possible accumulator exactly, and otherwise float64.

    Args:
        weights: The weight levels, packed by `pack_weights`.
        zero_point: The zero point of each output channel.
        tap_count: The kernel height times the kernel width, or 1 for a GEMM.
        channel_count: The input channel count without padding.
        level_stride: The distance between adjacent levels.
    """
    max_weight = min((2 ** weights.shape[-1] - 1) * level_stride, 128)
    dtype = torch.float32 if tap_count * channel_count * MAX_CODE * max_weight <= 2**24 else torch.float64
    cache, key = _weight_cache.get(), (weights, len(zero_point), tap_count, channel_count)
    if cache is not None and key not in cache:
        cache[key] = unpack_weights(*key)
    levels = (unpack_weights(*key) if cache is None else cache[key]).to(dtype)
    return torch.add(-zero_point.to(dtype)[:, None, None], levels, alpha=level_stride, out=levels)


def scale_accumulators(accumulators: Tensor, row_scale: Tensor, col_scale: Tensor) -> Tensor:
    """Return the scaled accumulators in float32.

    Args:
        accumulators: Shape [..., output channels]. A float32 tensor is modified in place.
        row_scale: The activation scales, broadcastable to [..., 1].
        col_scale: The weight scales, of shape [output channels].
    """
    return accumulators.float().mul_(row_scale).mul_(col_scale)


def _dequantize_accumulators(accumulators: Tensor, row_scale: Tensor, col_scale: Tensor, bias: Tensor) -> Tensor:
    return scale_accumulators(accumulators, row_scale, col_scale).add_(bias).to(bias.dtype).contiguous()


def low_bit_gemm(
    codes: Tensor, row_scale: Tensor, weights: Tensor, zero: Tensor, col_scale: Tensor, bias: Tensor, *,
    channels: int, spacing: int = 1, packing: int = 0,
) -> Tensor:  # fmt: skip
    """Multiply quantized activations by packed weights, dequantize, and add the bias.

    Args:
        codes: The int8 activations, of shape [..., `get_code_row_bytes`].
        row_scale: The activation scales, of shape [..., 1].
        weights: The weight levels, packed by `pack_weights`.
        zero: The weight zero point of each output channel. The name is stored in files.
        col_scale: The weight scale of each output channel.
        bias: The bias of each output channel, whose dtype the result has.
        channels: The input channel count without padding.
        spacing: The level stride of the weights. The name is stored in files.
        packing: The `CodePacking` of the codes.
    """
    codes = unpack_codes(codes, channels, packing)
    return _dequantize_accumulators(
        compute_gemm_accumulators(codes, weights, zero, channel_count=channels, level_stride=spacing),
        row_scale,
        col_scale,
        bias,
    )


def low_bit_conv(
    codes: Tensor, row_scale: Tensor, weights: Tensor, zero: Tensor, col_scale: Tensor, bias: Tensor, *,
    channels: int, kernel_shape: Sequence[int], strides: Sequence[int], pads: Sequence[int],
    dilations: Sequence[int], spacing: int = 1,
) -> Tensor:  # fmt: skip
    """Convolve quantized activations with packed weights, dequantize, and add the bias.

    Args:
        codes: The int8 activations, of shape [batch, height, width, padded channels].
        row_scale: The activation scales. An accumulator spans several pixels, which must share a scale, so only the
            scale of each image's first pixel is read.
        weights, zero, col_scale, bias, channels, spacing: As in `low_bit_gemm`.
        kernel_shape, strides, pads, dilations: The convolution geometry, as in ONNX Conv.
    """
    accumulators = compute_conv_accumulators(
        codes, weights, zero,
        channel_count=channels, kernel_shape=kernel_shape, strides=strides, pads=pads, dilations=dilations,
        level_stride=spacing,
    )  # fmt: skip
    return _dequantize_accumulators(accumulators, row_scale[:, :1, :1], col_scale, bias)


def compute_matmul_bound(inputs: BoundInputs) -> float:
    """Return an upper bound on the magnitude of a matmul's result, from the L1 norms of the weights in `inputs`."""
    if inputs.input_bound == math.inf:
        return math.inf
    constants, attributes = inputs.constants, inputs.attributes
    tap_count, level_stride = math.prod(attributes.get("kernel_shape", ())), attributes.get("spacing", 1)
    weights = unpack_centered_weights(
        constants["weights"], constants["zero"], tap_count, attributes["channels"], level_stride
    )
    max_row_norm = compute_max_magnitude(weights.abs_().sum((1, 2)) * constants["col_scale"])
    return inputs.input_bound * max_row_norm + inputs.operand_bounds["bias"]


register_definition(GEMM, OpDefinition(low_bit_gemm, compute_matmul_bound))
register_definition(CONV, OpDefinition(low_bit_conv, compute_matmul_bound))
