"""Cases with packed codes, and a packer that follows docs/reference/formats.md without using the package's code."""

import torch

from camoquant.ir.ops.fused_op import FusedOp
from support.fused_op_cases import FUSED_OP_NAMES, generate_fused_op_case

GRIDS = {1: range(16), 2: range(-8, 8), 3: range(-15, 16, 2)}
"""The code of each nibble before its multiplier, for each value of `packing`."""


def has_packing(op):
    return not {"packing", "output_packing"}.isdisjoint(op.attribute_names)


PACKED_OP_NAMES = [
    name for name in FUSED_OP_NAMES if any(has_packing(FusedOp.from_op_type(name).ops[index]) for index in (0, -1))
]


def generate_packed_codes(token_shape, channel_count, packing, bit_width=4):
    """Return random packed rows of a quantizer with `bit_width` bits, and their int8 codes."""
    grid = torch.tensor(GRIDS[packing])
    quant_max = max(2 ** (bit_width - (packing == 2)) - 1, 1)
    valid_nibbles = (grid.abs() <= quant_max).nonzero()[:, 0]
    nibbles = valid_nibbles[torch.randint(len(valid_nibbles), (*token_shape, channel_count))]
    group_count = channel_count // 32
    multipliers = torch.randint(1, 127 // quant_max + 1, (*token_shape, group_count))
    rows = torch.zeros(*token_shape, -(-17 * group_count // 16) * 16, dtype=torch.long)
    for channel in range(channel_count):
        rows[..., channel // 32 * 16 + channel % 16] += nibbles[..., channel] << 4 * (channel % 32 // 16)
    rows[..., 16 * group_count : 17 * group_count] = multipliers
    return rows.to(torch.int8), (grid[nibbles] * multipliers.repeat_interleave(32, -1)).to(torch.int8)


def generate_packed_case(op_type, seed=0, **options):
    """Return a case of `generate_fused_op_case`, which receives `options`, with packing wherever the op allows it."""
    defaults = {"channel_count": [64, 96, 160][seed % 3], "output_channel_count": 96, "token_group_options": {}}
    fused_op, operands, attributes = generate_fused_op_case(op_type, seed=seed, **defaults | options)
    for prefix in ("", "output_"):
        if f"{prefix}is_unsigned" in attributes:
            attributes[f"{prefix}bits"] = [4, 2, 3, 1][seed % 4]
            attributes[f"{prefix}packing"] = 1 if attributes[f"{prefix}is_unsigned"] else 3
        elif f"{prefix}zero_rank" in attributes:
            attributes[f"{prefix}packing"] = 2
    if fused_op.operand_names[0] == "codes" and has_packing(fused_op.ops[0]):
        attributes["packing"] = 3 - seed % 3
        operands[0], _ = generate_packed_codes(operands[0].shape[:-1], attributes["channels"], attributes["packing"])
    return fused_op, operands, attributes
