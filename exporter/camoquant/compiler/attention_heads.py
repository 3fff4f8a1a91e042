"""Head layout matching and node insertion, shared by the token attention and channel attention passes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import fx

from camoquant.compiler.rewriter import GraphRewriter
from camoquant.compiler.strided_views import StridedView
from camoquant.ir.schemas.constants import MAX_CHANNEL_COUNT, VECTOR_SIZE
from camoquant.ir.schemas.op_schema import OpSchema

QKV_OPERAND_NAMES = ("x", "key", "value")
"""The operands of an attention op that contain the queries, keys and values."""


class HeadLayout(NamedTuple):
    """The location of an attention operand's heads: consecutive channels of `base`, from `start_channel`."""

    base: fx.Node
    shape: list[int]
    """The shape to view `base` in: [sequences, tokens, channels]."""
    start_channel: int


def find_head_layout(view: StridedView) -> HeadLayout | None:
    """Return the layout of `view`, [sequences, heads, tokens, head size], or None if the kernels do not support it."""
    sequence_count, head_count, token_count, head_size = view.layout.shape
    token_stride, remainder = divmod(view.base_element_count, sequence_count * token_count)
    start_channel = int(view.layout.storage_offset())
    axis_strides = zip(
        view.layout.shape, view.layout.stride(), (token_count * token_stride, head_size, token_stride, 1), strict=True
    )
    if (
        remainder
        or token_stride % VECTOR_SIZE
        or start_channel % VECTOR_SIZE
        or not start_channel + head_count * head_size <= token_stride <= MAX_CHANNEL_COUNT
    ):
        return None
    return (
        HeadLayout(view.base, [-1, token_count, token_stride], start_channel)
        if all(
            extent == 1 or actual_stride == expected_stride for extent, actual_stride, expected_stride in axis_strides
        )
        else None
    )


def insert_attention_node(
    rewriter: GraphRewriter,
    op: OpSchema,
    head_layouts: Sequence[HeadLayout],
    extra_operands: Mapping[str, Any],
    head_count: int,
    head_size: int,
    **attributes: Any,
) -> fx.Node:
    """Insert an attention node, and return its result reshaped to [sequences, tokens, heads, head size].

    Args:
        rewriter: Provides the graph and the insertion point.
        op: One of `ATTENTION_SCHEMAS`.
        head_layouts: The layouts of the query, key and value.
        extra_operands: The other operands by name, such as a bias or a mask.
        head_count: The number of heads.
        head_size: The channel count per head.
        **attributes: Additional attributes of `op`.
    """
    operands = {
        name: rewriter.insert_reshape(layout.base, layout.shape)
        for name, layout in zip(QKV_OPERAND_NAMES, head_layouts, strict=True)
    }
    attributes |= {
        "heads": head_count,
        "head_size": head_size,
        "starts": [layout.start_channel for layout in head_layouts],
    }
    node = rewriter.insert_fused_op([op], {**operands, **extra_operands}, attributes)
    return rewriter.insert_reshape(node, [*head_layouts[0].shape[:2], head_count, head_size])
