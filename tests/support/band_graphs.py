"""Band layers and static per-channel layers for `GraphBuilder`, with 64 input and output channels."""

import operator

import torch

from support.cases import generate_matmul_operands, generate_quantization_table

aten = torch.ops.aten
CHANNEL_COUNT = 64


def _add_matmul(builder, op_type, quantizer, *extra_operands, col_scale, **attributes):
    quantized_rows = [builder.add_call(operator.getitem, quantizer, index) for index in range(2)]
    (_, _, *constants), _ = generate_matmul_operands((1,), CHANNEL_COUNT, CHANNEL_COUNT, 4, 1, torch.float32)
    constants[2] = torch.full((CHANNEL_COUNT,), col_scale)
    constants[3] = torch.randn(CHANNEL_COUNT)
    return builder.add_fused_op(
        op_type, *quantized_rows, *constants, *extra_operands, channels=CHANNEL_COUNT, **attributes
    )


def add_band_layer(builder, source, op_type="LowBitBandGemm", tile=(2, 3), col_scale=0.02):
    """Append DctBandQuantize, which drops one band, and the matmul `op_type`."""
    bands = torch.randperm(tile[0] * tile[1])[1:].sort().values.int()
    tables = torch.rand(2, CHANNEL_COUNT) + 0.5, bands, generate_quantization_table(len(bands), [4, 5])
    quantizer = builder.add_fused_op("DctBandQuantize", source, *tables, channels=CHANNEL_COUNT, tile=list(tile))
    return _add_matmul(builder, op_type, quantizer, bands, col_scale=col_scale, tile=list(tile))


def add_channel_layer(builder, source, op_type="LowBitGemm", col_scale=0.001):
    """Append ChannelQuantize and the GEMM `op_type`."""
    table = generate_quantization_table(CHANNEL_COUNT, [4, 5])
    quantizer = builder.add_fused_op("ChannelQuantize", source, table, channels=CHANNEL_COUNT)
    return _add_matmul(builder, op_type, quantizer, col_scale=col_scale, spacing=1)


def add_shifted_windows(builder, source):
    """Roll the 4 x 6 feature map `source`, and return its 2 x 3 windows as [4 * batch, 2, 3, channels]."""
    rolled = builder.add_call(aten.roll.default, source, [-1, -1], [1, 2])
    windows = builder.add_permute(builder.add_reshape(rolled, -1, 2, 2, 2, 3, CHANNEL_COUNT), 0, 1, 3, 2, 4, 5)
    return builder.add_reshape(windows, -1, 2, 3, CHANNEL_COUNT)


def add_merged_windows(builder, windows):
    """Invert `add_shifted_windows`."""
    rows = builder.add_permute(builder.add_reshape(windows, -1, 2, 2, 2, 3, CHANNEL_COUNT), 0, 1, 3, 2, 4, 5)
    return builder.add_call(aten.roll.default, builder.add_reshape(rows, -1, 4, 6, CHANNEL_COUNT), [1, 1], [1, 2])
