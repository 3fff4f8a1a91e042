"""Subgraphs with data movement, for a `GraphBuilder` whose tensors are channels-last."""

import operator
from dataclasses import asdict

import torch

from camoquant.ir.ops.token_groups import TokenGroupQuantizer

aten = torch.ops.aten


def add_layer_norm(builder, source, channel_count=64):
    weight, bias = torch.rand(channel_count) + 0.5, torch.randn(channel_count)
    return builder.add_call(aten.layer_norm.default, source, [channel_count], weight, bias, 0.01)


def add_window_block(builder, x, size=(4, 6), shift=1):
    """Append a Swin block on 2 × 2 windows with padding and a shift. A softmax over each window replaces attention."""
    height, width = size
    row_count, column_count = -(-height // 2), -(-width // 2)
    tokens = builder.add_call(
        aten.constant_pad_nd.default, add_layer_norm(builder, x), [0, 0, 0, width % 2, 0, height % 2]
    )
    tokens = builder.add_call(aten.roll.default, tokens, [-shift, -shift], [1, 2])
    tokens = builder.add_permute(builder.add_reshape(tokens, -1, row_count, 2, column_count, 2, 64), 0, 1, 3, 2, 4, 5)
    tokens = builder.add_linear(builder.add_reshape(tokens, -1, 4, 64))
    tokens = builder.add_linear(builder.add_call(aten.softmax.int, tokens, 1))
    tokens = builder.add_permute(builder.add_reshape(tokens, -1, row_count, column_count, 2, 2, 64), 0, 1, 3, 2, 4, 5)
    tokens = builder.add_reshape(tokens, -1, 2 * row_count, 2 * column_count, 64)
    tokens = builder.add_call(aten.roll.default, tokens, [shift, shift], [1, 2])
    tokens = builder.add_call(aten.slice.Tensor, builder.add_call(aten.slice.Tensor, tokens, 1, 0, height), 2, 0, width)
    return builder.add_call(aten.add.Tensor, x, tokens)


def add_patch_merging(builder, x):
    """Append the concatenation of the four strided slices of `x`, as `x[:, 0::2, 0::2]` and so on are captured."""
    x = builder.add_call(aten.slice.Tensor, x, 0, 0, 2**63 - 1)
    rows = [builder.add_call(aten.slice.Tensor, x, 1, start, None, 2) for start in range(2)]
    parts = [builder.add_call(aten.slice.Tensor, row, 2, start, None, 2) for start in range(2) for row in rows]
    return builder.add_call(aten.cat.default, parts, 3)


def add_channels_first_call(builder, target, x, *args):
    """Append `target` between permutes to and from NCHW."""
    return builder.add_permute(builder.add_call(target, builder.add_permute(x, 0, 3, 1, 2), *args), 0, 2, 3, 1)


def add_skip_connection(builder, x):
    """Append a linear layer on the concatenation of an upsampled and a pixel-shuffled feature map."""
    upsampled = add_channels_first_call(builder, aten.upsample_nearest2d.vec, builder.add_linear(x), None, [2.0, 2.0])
    shuffled = builder.add_permute(builder.add_reshape(builder.add_linear(x), -1, 4, 6, 2, 2, 16), 0, 1, 3, 2, 4, 5)
    parts = [upsampled, builder.add_reshape(shuffled, -1, 8, 12, 16)]
    return builder.add_linear(builder.add_call(aten.cat.default, parts, 3), 80)


def add_patch_gemm(builder, tokens, grid, segment_count, channel_count, group_size=32):
    """Append a quantizer of rows of `segment_count` normalized `tokens`, with a result of `grid` rows, and its GEMM."""
    k = segment_count * channel_count
    quantizer = builder.add_fused_op(
        "Norm_GatherRows_TokenGroupQuantize",
        builder.add_reshape(tokens, -1, grid[0] * grid[1] * segment_count, channel_count),
        torch.randn(2, channel_count),
        torch.randperm(grid[0] * grid[1] * segment_count).view(-1, segment_count).int(),
        epsilon=1e-5,
        grid=grid,
        segments=segment_count,
        segment_size=channel_count,
        period_stride=0,
        **asdict(TokenGroupQuantizer(k, bits=4, group=group_size, max_multiplier=18)),
    )
    return builder.add_gemm([builder.add_call(operator.getitem, quantizer, index) for index in range(2)], k)
