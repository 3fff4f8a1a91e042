"""Operand storage layouts: codes in padded rows, and weights in tiles that a warp loads directly into fragments.

A tile holds 16 outputs by 64 inputs as [32 lanes][`bit_width` words]. Byte j of a lane's words, read as one
little-endian bit stream, holds byte j of that lane's eight fragment registers. docs/reference/formats.md has the
formulas. plugins/kernels/packed_weights.cuh and compiler/onnx/bodies/low_bit_matmul.py read the same layout.
"""

import torch
from torch import Tensor
from torch.nn import functional

from camoquant.ir.schemas.constants import CODE_ALIGNMENT, WEIGHT_TILE_K, WEIGHT_TILE_N
from camoquant.ir.schemas.expressions import pad_channel_count

MAX_CODE_MAGNITUDE = 128
"""An upper bound on the magnitude of any int8 code."""

# Outputs split into (tile, quad, half, pair), inputs into (tile, k_iteration, register, thread, byte).
_OUTPUT_SPLIT = (4, 2, 2)
_INPUT_SPLIT = (2, 2, 4, 4)
# To (output tile, input tile, lane = [quad, pair, thread], byte, stream index = [k_iteration, half, register]).
_PACK_PERMUTATION = (0, 4, 1, 3, 7, 8, 5, 2, 6)
_UNPACK_PERMUTATION = tuple(_PACK_PERMUTATION.index(axis) for axis in range(9))


def round_up_to_multiple(value: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `value`."""
    return -(-value // multiple) * multiple


def pad_codes(codes: Tensor) -> Tensor:
    """Convert `codes` to int8, and zero-pad the last axis to a multiple of `CODE_ALIGNMENT`."""
    return functional.pad(codes.to(torch.int8), (0, -codes.shape[-1] % CODE_ALIGNMENT)).contiguous()


def pack_weights(levels: Tensor, bit_width: int) -> Tensor:
    """Pack weight levels into tiles.

    Args:
        levels: Unsigned levels, of shape [output channels, taps, input channels].
        bit_width: The number of bits per level.

    Returns:
        The int32 words, of shape [output tiles, input tiles, 32, bit_width].
    """
    matrix = functional.pad(levels.long(), (0, -levels.shape[2] % CODE_ALIGNMENT)).flatten(1)
    matrix = functional.pad(matrix, (0, -matrix.shape[1] % WEIGHT_TILE_K, 0, -len(matrix) % WEIGHT_TILE_N))
    output_tile_count, input_tile_count = len(matrix) // WEIGHT_TILE_N, matrix.shape[1] // WEIGHT_TILE_K
    permuted_levels = matrix.reshape(output_tile_count, *_OUTPUT_SPLIT, input_tile_count, *_INPUT_SPLIT).permute(
        _PACK_PERMUTATION
    )
    streams = (
        permuted_levels.reshape(output_tile_count, input_tile_count, 32, 4, 8)
        << bit_width * torch.arange(8, device=levels.device)
    ).sum(-1)
    stream_bytes = streams[..., None].view(torch.uint8)[..., :bit_width]
    return stream_bytes.transpose(-1, -2).contiguous().view(torch.int32).squeeze(-1)


def unpack_weights(words: Tensor, output_count: int, tap_count: int, channel_count: int) -> Tensor:
    """Invert `pack_weights`, and return uint8 levels of shape [output_count, tap_count, channel_count].

    Args:
        words: The result of `pack_weights`.
        output_count: The output channel count without padding.
        tap_count: The kernel height times the kernel width, or 1 for a GEMM.
        channel_count: The input channel count without padding.
    """
    output_tile_count, input_tile_count, _, bit_width = words.shape
    fields = []
    for word_index, shift in (divmod(field_index * bit_width, 8) for field_index in range(8)):
        low_bit_count = min(bit_width, 8 - shift)
        field = words[..., word_index] >> shift & _broadcast_byte(2**low_bit_count - 1)
        if low_bit_count < bit_width:
            field |= (
                words[..., word_index + 1] & _broadcast_byte(2 ** (bit_width - low_bit_count) - 1)
            ) << low_bit_count
        fields.append(field)
    # The four bytes of a word stay adjacent, and permuting int32 words is several times faster than permuting bytes.
    permuted_levels = torch.stack(fields, -1).reshape(output_tile_count, input_tile_count, 4, 2, 4, 1, 2, 2, 2)
    matrix = (
        permuted_levels.permute(_UNPACK_PERMUTATION).reshape(output_tile_count * WEIGHT_TILE_N, -1).view(torch.uint8)
    )
    return matrix[:output_count, : tap_count * pad_channel_count(channel_count)].reshape(output_count, tap_count, -1)[
        ..., :channel_count
    ]


def _broadcast_byte(byte: int) -> int:
    """Return the int32 whose four bytes all equal `byte`."""
    return int.from_bytes([byte] * 4, signed=True)
