"""The stages that a function has before a matmul and after a quantizer, if one of its nodes has packed codes.

ir/ops/packed_codes.py describes the layout. For a node without packing, each stage runs on one token, and a Where
selects the unchanged codes.
"""

from onnxscript import FLOAT, INT8, INT64
from onnxscript import opset20 as op

from camoquant.compiler.onnx.bodies.opset import define_function_body, pad_channel_count
from camoquant.compiler.onnx.bodies.token_groups import select_tokens_if_enabled
from camoquant.ir.schemas.code_packing import CodePacking
from camoquant.ir.schemas.constants import BALANCED_GROUP_SIZE

GROUP_BYTE_COUNT = BALANCED_GROUP_SIZE // 2
GROUP_SHAPE = [0, 0, -1, BALANCED_GROUP_SIZE]
PACKED_GROUP_SHAPE = [0, 0, -1, GROUP_BYTE_COUNT]
MIN_CODES = [float(packing.min_code) for packing in CodePacking]
CODE_STRIDES = [float(packing.code_stride) for packing in CodePacking]


@define_function_body
def count_groups(channel_count: INT64) -> INT64:
    """Return the number of groups that cover `channel_count` channels."""
    return (channel_count + BALANCED_GROUP_SIZE - 1) / BALANCED_GROUP_SIZE


@define_function_body
def compute_row_size(channel_count: INT64, packing: INT64) -> INT64:
    """Compute `get_code_row_bytes` of `channel_count` and `packing`, with shape [1]."""
    return pad_channel_count(op.Where(packing > 0, count_groups(channel_count) * (GROUP_BYTE_COUNT + 1), channel_count))


@define_function_body
def convert_to_rows(codes: INT8, row_size: INT64) -> FLOAT:
    """Return `codes`, whose last axis has `row_size` elements, as [images, tokens, row_size]."""
    return op.Reshape(op.Cast(codes, to=FLOAT.dtype), op.Concat([0, -1], row_size, axis=0))


@define_function_body
def pad_rows(rows: FLOAT, padding: INT64) -> FLOAT:
    """Append `padding` zeros to the last of the three axes of `rows`."""
    return op.Pad(rows, op.Concat([0, 0, 0, 0, 0], op.Reshape(padding, [1]), axis=0))


@define_function_body
def pack_codes(codes: INT8, multipliers: FLOAT, channels: int, packing: int) -> INT8:
    """Compute `ir.ops.packed_codes.pack_codes`.

    Args:
        codes: Shape [..., padded channels].
        multipliers: Shape [images, tokens, groups, 1].
        channels, packing: The quantizer's attributes.
    """
    is_packed = packing > 0
    group_count = count_groups(channels)
    padded_channel_count = pad_channel_count(channels)
    rows = convert_to_rows(codes, padded_channel_count)
    padding = group_count * BALANCED_GROUP_SIZE - padded_channel_count
    groups = op.Reshape(pad_rows(select_tokens_if_enabled(rows, is_packed), padding), GROUP_SHAPE)
    # Without packing, the quantizer can have another group size.
    group_indices = op.Range(0, group_count, 1) * op.Cast(is_packed, to=INT64.dtype)
    group_multipliers = op.Gather(select_tokens_if_enabled(multipliers, is_packed), group_indices, axis=2)
    nibbles = op.Round((groups / group_multipliers - op.Gather(MIN_CODES, packing)) / op.Gather(CODE_STRIDES, packing))
    low_nibbles, high_nibbles = op.Split(nibbles, axis=3, num_outputs=2)
    unsigned_bytes = low_nibbles + high_nibbles * 16.0
    signed_bytes = op.Where(unsigned_bytes > 127.0, unsigned_bytes - 256.0, unsigned_bytes)
    packed_rows = op.Concat(op.Reshape(signed_bytes, [0, 0, -1]), op.Reshape(group_multipliers, [0, 0, -1]), axis=2)
    padded_rows = op.Slice(pad_rows(packed_rows, group_count * (GROUP_BYTE_COUNT - 1)), [0], padded_channel_count, [2])
    row_size = compute_row_size(channels, packing)
    stored_rows = op.Slice(op.Where(is_packed, padded_rows, rows), [0], row_size, [2])
    return op.Cast(op.Reshape(stored_rows, op.Concat(op.Shape(codes, end=-1), row_size, axis=0)), to=INT8.dtype)


@define_function_body
def unpack_codes(stored_codes: INT8, channels: int, packing: int) -> FLOAT:
    """Compute `ir.ops.packed_codes.unpack_codes`.

    Args:
        stored_codes: The result of `pack_codes`.
        channels, packing: The matmul's attributes.
    """
    is_packed = packing > 0
    group_count = count_groups(channels)
    padded_channel_count = pad_channel_count(channels)
    row_size = compute_row_size(channels, packing)
    rows = convert_to_rows(stored_codes, row_size)
    packed_rows = select_tokens_if_enabled(rows, is_packed)
    multiplier_offset = op.Reshape(group_count * GROUP_BYTE_COUNT, [1])
    signed_bytes = op.Reshape(op.Slice(packed_rows, [0], multiplier_offset, [2]), PACKED_GROUP_SHAPE)
    multiplier_indices = op.Min(multiplier_offset + op.Range(0, group_count, 1), row_size - 1)
    multipliers = op.Unsqueeze(op.Gather(packed_rows, multiplier_indices, axis=2), [3])
    signed_high_nibbles = op.Floor(signed_bytes * 0.0625)
    high_nibbles = op.Where(signed_high_nibbles < 0.0, signed_high_nibbles + 16.0, signed_high_nibbles)
    nibbles = op.Concat(signed_bytes - signed_high_nibbles * 16.0, high_nibbles, axis=3)
    groups = (nibbles * op.Gather(CODE_STRIDES, packing) + op.Gather(MIN_CODES, packing)) * multipliers
    unpacked_rows = op.Slice(op.Reshape(groups, [0, 0, -1]), [0], padded_channel_count, [2])
    codes = op.Where(is_packed, unpacked_rows, pad_rows(rows, padded_channel_count - row_size))
    return op.Reshape(codes, op.Concat(op.Shape(stored_codes, end=-1), padded_channel_count, axis=0))
