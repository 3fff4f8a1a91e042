"""The function bodies of the ops in ir/ops/attention.py, which documents their operands and attributes."""

from collections.abc import Sequence

from onnxscript import FLOAT, INT64
from onnxscript import opset20 as op

from camoquant.compiler.onnx.bodies.opset import define_function_body
from camoquant.ir.ops.attention import MIN_NORM

MIN_FLOAT32 = -3.4028234663852886e38


@define_function_body
def split_heads(tokens: FLOAT, starts: INT64, operand_index: INT64, head_count: INT64, head_size: INT64) -> FLOAT:
    """Extract one attention operand, as [sequences, head_count, tokens, head_size].

    Args:
        tokens: Shape [sequences, tokens, channels].
        starts: The first channel of the queries, keys and values.
        operand_index: The index into `starts`: 0 for the query, 1 for the key and 2 for the value.
        head_count: The number of heads.
        head_size: The channel count per head.
    """
    start = op.Reshape(op.Gather(starts, operand_index), [1])
    head_channels = op.Slice(tokens, start, start + head_count * head_size, [2])
    shape = op.Concat([0, 0], op.Reshape(head_count, [1]), op.Reshape(head_size, [1]), axis=0)
    return op.Transpose(op.Reshape(head_channels, shape), perm=[0, 2, 1, 3])


@define_function_body
def merge_heads(head_outputs: FLOAT) -> FLOAT:
    """Convert `head_outputs` from [sequences, heads, tokens, head size] to [sequences, tokens, channels]."""
    channel_count = op.Shape(head_outputs, start=1, end=2) * op.Shape(head_outputs, start=3)
    return op.Reshape(op.Transpose(head_outputs, perm=[0, 2, 1, 3]), op.Concat([0, 0], channel_count, axis=0))


@define_function_body
def compute_attention_scores(
    x: FLOAT, key: FLOAT, starts: INT64, head_count: INT64, head_size: INT64, scale: FLOAT
) -> FLOAT:
    """Return the scaled scores in the operands' dtype, for which TensorRT has a fused kernel in a native engine.

    Args:
        x: The tensor that contains the queries.
        key: The tensor that contains the keys.
        starts, head_count, head_size: As in `split_heads`.
        scale: The factor applied to the queries.
    """
    transposed_keys = op.Transpose(split_heads(key, starts, 1, head_count, head_size), perm=[0, 1, 3, 2])
    return op.MatMul(split_heads(x, starts, 0, head_count, head_size) * op.CastLike(scale, x), transposed_keys)


@define_function_body
def TokenAttention(
    x: FLOAT, key: FLOAT, value: FLOAT, heads: int, head_size: int, starts: Sequence[int], scale: float
) -> FLOAT:
    """Compute `ir.ops.attention.token_attention`, with the same parameters."""
    probabilities = op.Softmax(compute_attention_scores(x, key, starts, heads, head_size, scale), axis=3)
    return merge_heads(op.MatMul(probabilities, split_heads(value, starts, 2, heads, head_size)))


@define_function_body
def BiasedTokenAttention(
    x: FLOAT,
    key: FLOAT,
    value: FLOAT,
    score_bias: FLOAT,
    score_mask: FLOAT,
    heads: int,
    head_size: int,
    starts: Sequence[int],
    scale: float,
) -> FLOAT:
    """Compute `ir.ops.attention.biased_token_attention`, with the same parameters."""
    scores = compute_attention_scores(x, key, starts, heads, head_size, scale) + score_bias
    bias_shape = op.Shape(score_bias)
    window_scores = op.Reshape(scores, op.Concat([-1], op.Shape(score_mask, end=1), bias_shape, axis=0))
    masked_scores = op.Reshape(window_scores + op.Unsqueeze(score_mask, [1]), op.Concat([-1], bias_shape, axis=0))
    return merge_heads(op.MatMul(op.Softmax(masked_scores, axis=3), split_heads(value, starts, 2, heads, head_size)))


@define_function_body
def MaskedTokenAttention(
    x: FLOAT,
    key: FLOAT,
    value: FLOAT,
    score_addend: FLOAT,
    heads: int,
    head_size: int,
    starts: Sequence[int],
    scale: float,
) -> FLOAT:
    """Compute `ir.ops.attention.masked_token_attention`, with the same parameters."""
    scores = op.Cast(compute_attention_scores(x, key, starts, heads, head_size, scale), to=FLOAT.dtype)
    is_row_masked = op.ReduceMax(score_addend, [3]) < MIN_FLOAT32
    probabilities = op.CastLike(op.Softmax(scores + op.Where(is_row_masked, 0.0, score_addend), axis=3), value)
    head_outputs = op.MatMul(probabilities, split_heads(value, starts, 2, heads, head_size))
    return merge_heads(head_outputs * op.CastLike(op.Not(is_row_masked), value))


@define_function_body
def GridBiasTokenAttention(
    x: FLOAT,
    key: FLOAT,
    value: FLOAT,
    row_bias: FLOAT,
    column_bias: FLOAT,
    heads: int,
    head_size: int,
    starts: Sequence[int],
    scale: float,
) -> FLOAT:
    """Compute `ir.ops.attention.grid_bias_token_attention`, with the same parameters."""
    grid = op.Cast(op.Unsqueeze(row_bias, [4]), to=FLOAT.dtype) + op.Cast(
        op.Unsqueeze(column_bias, [3]), to=FLOAT.dtype
    )
    addend = op.Reshape(grid, op.Concat([0, 0, 0], op.Shape(key, start=1, end=2), axis=0))
    return MaskedTokenAttention(x, key, value, addend, heads=heads, head_size=head_size, starts=starts, scale=scale)


@define_function_body
def rotate_heads(head_values: FLOAT, rotary_table: FLOAT, head_size: INT64, pair_distance: INT64) -> FLOAT:
    """Compute `ir.ops.attention.rotate_heads` for heads of `head_size` channels."""
    channels = op.Range(0, head_size, 1)
    other_channels = channels + pair_distance * (1 - 2 * op.Mod(channels / pair_distance, 2))
    swapped_values = op.Gather(head_values, other_channels, axis=3)
    return head_values * op.Gather(rotary_table, 0) + swapped_values * op.Gather(rotary_table, 1)


@define_function_body
def RotaryTokenAttention(
    x: FLOAT,
    key: FLOAT,
    value: FLOAT,
    rotary_table: FLOAT,
    heads: int,
    head_size: int,
    starts: Sequence[int],
    scale: float,
    pair_distance: int,
) -> FLOAT:
    """Compute `ir.ops.attention.rotary_token_attention`, with the same parameters."""
    queries = rotate_heads(split_heads(x, starts, 0, heads, head_size), rotary_table, head_size, pair_distance)
    keys = rotate_heads(split_heads(key, starts, 1, heads, head_size), rotary_table, head_size, pair_distance)
    scores = op.MatMul(queries * op.CastLike(scale, x), op.Transpose(keys, perm=[0, 1, 3, 2]))
    return merge_heads(op.MatMul(op.Softmax(scores, axis=3), split_heads(value, starts, 2, heads, head_size)))


@define_function_body
def normalize_heads(tokens: FLOAT, starts: INT64, operand_index: INT64, head_count: INT64, head_size: INT64) -> FLOAT:
    """Apply `split_heads`, with the same parameters, and L2-normalize the result along the token axis in float32."""
    head_values = op.Cast(split_heads(tokens, starts, operand_index, head_count, head_size), to=FLOAT.dtype)
    return head_values / op.Max(op.Sqrt(op.ReduceSum(head_values * head_values, [2])), MIN_NORM)


@define_function_body
def ChannelAttention(
    x: FLOAT, key: FLOAT, value: FLOAT, sharpness: FLOAT, heads: int, head_size: int, starts: Sequence[int]
) -> FLOAT:
    """Compute `ir.ops.attention.channel_attention`, with the same parameters."""
    queries = op.Transpose(normalize_heads(x, starts, 0, heads, head_size), perm=[0, 1, 3, 2])
    similarities = op.MatMul(queries, normalize_heads(key, starts, 1, heads, head_size))
    probabilities = op.Transpose(op.Softmax(similarities * op.Unsqueeze(sharpness, [1, 2]), axis=3), perm=[0, 1, 3, 2])
    return merge_heads(
        op.MatMul(op.Cast(split_heads(value, starts, 2, heads, head_size), to=FLOAT.dtype), probabilities)
    )


@define_function_body
def MaskedChannelAttention(
    x: FLOAT,
    key: FLOAT,
    value: FLOAT,
    sharpness: FLOAT,
    token_mask: FLOAT,
    heads: int,
    head_size: int,
    starts: Sequence[int],
) -> FLOAT:
    """Compute `ir.ops.attention.masked_channel_attention`, with the same parameters."""
    mask = op.Cast(token_mask, to=FLOAT.dtype)
    query = op.Cast(x, to=FLOAT.dtype) * mask
    return ChannelAttention(
        query, op.Cast(key, to=FLOAT.dtype) * mask, value, sharpness, heads=heads, head_size=head_size, starts=starts
    )
