"""Packed activation codes: one nibble per code, and one multiplier byte per group of 32 channels.

A row holds 16 bytes for each group, then the multipliers, then zeros up to a multiple of 16 bytes. Byte j of a group
holds its channel j in the low nibble, and its channel 16 + j in the high nibble. plugins/common/packed_codes.h and
compiler/onnx/bodies/packed_codes.py use the same layout.
"""

import torch
from torch import Tensor

from camoquant.ir.ops.packing import pad_codes
from camoquant.ir.schemas.code_packing import NIBBLE_BIT_WIDTH, CodePacking
from camoquant.ir.schemas.constants import BALANCED_GROUP_SIZE


def pack_codes(codes: Tensor, multipliers: Tensor, packing: int) -> Tensor:
    """Return the stored form of int8 codes.

    Args:
        codes: Shape [..., padded channels].
        multipliers: The multiplier of each group of 32 channels of each row, in any shape.
        packing: A `CodePacking` value. For `CodePacking.NONE`, the result is `codes`.
    """
    if not packing:
        return codes
    grid, groups = CodePacking(packing), codes.unflatten(-1, (-1, BALANCED_GROUP_SIZE)).short()
    # The multipliers of a row with a non-finite scale are NaN.
    multipliers = multipliers.nan_to_num(1).reshape(groups.shape[:-1]).short()
    nibbles = ((groups // multipliers[..., None] - grid.min_code) // grid.code_stride).to(torch.uint8)
    low_nibbles, high_nibbles = nibbles.chunk(2, -1)
    nibble_pairs = (low_nibbles + high_nibbles * 2**NIBBLE_BIT_WIDTH).flatten(-2).view(torch.int8)
    return pad_codes(torch.cat([nibble_pairs, multipliers.to(torch.int8)], -1))


def unpack_codes(stored_codes: Tensor, channel_count: int, packing: int) -> Tensor:
    """Invert `pack_codes`, and return integer codes of shape [..., padded channels].

    Args:
        stored_codes: The result of `pack_codes`.
        channel_count: The channel count without padding.
        packing: A `CodePacking` value. For `CodePacking.NONE`, the result is `stored_codes`.
    """
    if not packing:
        return stored_codes
    grid, group_count = CodePacking(packing), channel_count // BALANCED_GROUP_SIZE
    row_bytes = stored_codes.view(torch.uint8).short()
    nibble_pairs = row_bytes[..., : channel_count // 2].unflatten(-1, (group_count, -1))
    multipliers = row_bytes[..., channel_count // 2 : channel_count // 2 + group_count, None]
    nibbles = torch.cat([nibble_pairs % 2**NIBBLE_BIT_WIDTH, nibble_pairs // 2**NIBBLE_BIT_WIDTH], -1)
    return ((grid.min_code + nibbles * grid.code_stride) * multipliers).flatten(-2)
