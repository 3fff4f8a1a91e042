"""Reference attention ops on [sequences, tokens, channels], a layout that needs no surrounding transposes or splits.

The query, key and value operands may be the same tensor. Each op returns float32 of shape [sequences, query tokens,
heads · head_size]. Each function has the name of its ONNX op type, and its parameters have the stored operand and
attribute names.
"""

import math
from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from camoquant.ir.ops.definition import (
    BoundInputs,
    OpDefinition,
    register_definition,
)
from camoquant.ir.schemas.operators.attention import (
    BIASED_TOKEN_ATTENTION,
    CHANNEL_ATTENTION,
    GRID_BIAS_TOKEN_ATTENTION,
    MASKED_CHANNEL_ATTENTION,
    MASKED_TOKEN_ATTENTION,
    ROTARY_TOKEN_ATTENTION,
    TOKEN_ATTENTION,
)

MIN_NORM = 1e-12


def token_attention(
    x: Tensor, key: Tensor, value: Tensor, *, heads: int, head_size: int, starts: Sequence[int], scale: float
) -> Tensor:
    """Compute scaled dot-product attention over tokens.

    Args:
        x: The tensor that contains the queries.
        key: The tensor that contains the keys.
        value: The tensor that contains the values.
        heads: The head count. The name is stored in files.
        head_size: The channel count per head.
        starts: The first channel of the queries, keys and values in their tensors.
        scale: The factor applied to the scores before the softmax.
    """
    query, key, value = _split_heads((x, key, value), heads, head_size, starts)
    return _merge_heads(functional.scaled_dot_product_attention(query, key, value, scale=scale))


def biased_token_attention(
    x: Tensor, key: Tensor, value: Tensor, score_bias: Tensor, score_mask: Tensor,
    *, heads: int, head_size: int, starts: Sequence[int], scale: float,
) -> Tensor:  # fmt: skip
    """Compute `token_attention` with an additive bias and mask on the scaled scores.

    Args:
        x, key, value, heads, head_size, starts, scale: As in `token_attention`.
        score_bias: Shape [heads, queries, keys].
        score_mask: Shape [sequences per image, queries, keys].
    """
    query, key, value = _split_heads((x, key, value), heads, head_size, starts)
    scores = query @ key.mT * scale + score_bias
    masked_scores = scores.unflatten(0, (-1, len(score_mask))) + score_mask[:, None]
    return _merge_heads(masked_scores.flatten(0, 1).softmax(3) @ value)


def masked_token_attention(
    x: Tensor, key: Tensor, value: Tensor, score_addend: Tensor,
    *, heads: int, head_size: int, starts: Sequence[int], scale: float,
) -> Tensor:  # fmt: skip
    """Compute `token_attention` with an addend on the scaled scores. A query whose addends are all -inf outputs zeros.

    Args:
        x, key, value, heads, head_size, starts, scale: As in `token_attention`.
        score_addend: Shape [sequences, heads or 1, queries or 1, keys].
    """
    query, key, value = _split_heads((x, key, value), heads, head_size, starts)
    probabilities = (query @ key.mT * scale + score_addend).softmax(3)
    return _merge_heads(probabilities.masked_fill((score_addend == -math.inf).all(3, keepdim=True), 0) @ value)


def grid_bias_token_attention(
    x: Tensor, key: Tensor, value: Tensor, row_bias: Tensor, column_bias: Tensor,
    *, heads: int, head_size: int, starts: Sequence[int], scale: float,
) -> Tensor:  # fmt: skip
    """Compute `masked_token_attention` with an addend that is the sum of terms for a key's row and column.

    Args:
        x, key, value, heads, head_size, starts, scale: As in `token_attention`.
        row_bias: Shape [sequences, heads, queries, rows of keys].
        column_bias: Shape [sequences, heads, queries, columns of keys].
    """
    addend = (row_bias.float()[..., None] + column_bias[..., None, :]).flatten(3)
    return masked_token_attention(x, key, value, addend, heads=heads, head_size=head_size, starts=starts, scale=scale)


def rotary_token_attention(
    x: Tensor, key: Tensor, value: Tensor, rotary_table: Tensor,
    *, heads: int, head_size: int, starts: Sequence[int], scale: float, pair_distance: int,
) -> Tensor:  # fmt: skip
    """Compute `token_attention` with rotated queries and keys.

    Args:
        x, key, value, heads, head_size, starts, scale: As in `token_attention`.
        rotary_table, pair_distance: As in `rotate_heads`.
    """
    query, key, value = _split_heads((x, key, value), heads, head_size, starts)
    query, key = (rotate_heads(operand, rotary_table, pair_distance) for operand in (query, key))
    return _merge_heads(functional.scaled_dot_product_attention(query, key, value, scale=scale))


def rotate_heads(head_values: Tensor, rotary_table: Tensor, pair_distance: int) -> Tensor:
    """Apply rotary positions.

    Args:
        head_values: Shape [..., tokens, head size].
        rotary_table: The factors of each channel and of the other channel of its pair, [2, tokens, head size].
        pair_distance: The distance between the channels of a pair.
    """
    swapped_values = head_values.unflatten(-1, (-1, 2, pair_distance)).flip(-2).flatten(-3)
    return head_values * rotary_table[0] + swapped_values * rotary_table[1]


def channel_attention(
    x: Tensor, key: Tensor, value: Tensor, sharpness: Tensor, *, heads: int, head_size: int, starts: Sequence[int]
) -> Tensor:
    """Compute attention over the channels of each head, with cosine similarity along the token axis as the score.

    Args:
        x, key, value, heads, head_size, starts: As in `token_attention`.
        sharpness: The temperature that multiplies the scores, of shape [heads]. The name is stored in files.
    """
    query, key, value = _split_heads((x, key, value), heads, head_size, starts)
    query, key = (functional.normalize(operand, dim=2, eps=MIN_NORM) for operand in (query, key))
    return _merge_heads(value @ (query.mT @ key * sharpness[:, None, None]).softmax(3).mT)


def masked_channel_attention(
    x: Tensor, key: Tensor, value: Tensor, sharpness: Tensor, token_mask: Tensor,
    *, heads: int, head_size: int, starts: Sequence[int],
) -> Tensor:  # fmt: skip
    """Compute `channel_attention` with the queries and keys multiplied by a per-token mask.

    Args:
        x, key, value, sharpness, heads, head_size, starts: As in `channel_attention`.
        token_mask: Shape [sequences, tokens, 1].
    """
    mask = token_mask.float()
    return channel_attention(x * mask, key * mask, value, sharpness, heads=heads, head_size=head_size, starts=starts)


def _split_heads(operands: Sequence[Tensor], head_count: int, head_size: int, starts: Sequence[int]) -> list[Tensor]:
    """Slice each of `operands` from its channel in `starts`, as float32 [sequences, heads, tokens, head_size]."""
    return [
        tokens.narrow(2, start, head_count * head_size).float().unflatten(2, (head_count, head_size)).transpose(1, 2)
        for tokens, start in zip(operands, starts, strict=True)
    ]


def _merge_heads(head_outputs: Tensor) -> Tensor:
    return head_outputs.transpose(1, 2).flatten(2)


def _get_value_bound(inputs: BoundInputs) -> float:
    """Each result is a convex combination of values."""
    return inputs.operand_bounds["value"]


register_definition(TOKEN_ATTENTION, OpDefinition(token_attention, _get_value_bound))
register_definition(BIASED_TOKEN_ATTENTION, OpDefinition(biased_token_attention, _get_value_bound))
register_definition(MASKED_TOKEN_ATTENTION, OpDefinition(masked_token_attention, _get_value_bound))
register_definition(GRID_BIAS_TOKEN_ATTENTION, OpDefinition(grid_bias_token_attention, _get_value_bound))
register_definition(ROTARY_TOKEN_ATTENTION, OpDefinition(rotary_token_attention, _get_value_bound))
register_definition(CHANNEL_ATTENTION, OpDefinition(channel_attention, _get_value_bound))
register_definition(MASKED_CHANNEL_ATTENTION, OpDefinition(masked_channel_attention, _get_value_bound))
