"""Fusion of attention over channels into one node."""

from typing import Any

import torch
from torch import Tensor, fx

from camoquant.compiler.attention_heads import HeadLayout, find_head_layout, insert_attention_node
from camoquant.compiler.fusion_pass import define_fusion_pass
from camoquant.compiler.rewriter import (
    GraphRewriter,
    is_call_to,
    is_permute,
)
from camoquant.compiler.strided_views import resolve_view
from camoquant.ir.operands import get_input, get_node_arguments
from camoquant.ir.ops.attention import MIN_NORM
from camoquant.ir.schemas.constants import CHANNEL_HEAD_SIZE
from camoquant.ir.schemas.operators.attention import CHANNEL_ATTENTION, MASKED_CHANNEL_ATTENTION

aten = torch.ops.aten


@define_fusion_pass(is_fp16_only=True)
def fuse_channel_attention(rewriter: GraphRewriter) -> None:
    """Fuse each channel attention pattern in the graph of `rewriter`.

    Before: softmax(normalize(q [* mask]) @ normalize(k [* mask])ᵀ [* temperature]) @ v
    After:  permute(ChannelAttention(q, k, v, temperature)), or MaskedChannelAttention with the mask
    """
    for node in rewriter.visit_nodes(aten.matmul.default):
        shape, probabilities = rewriter.get_shape(node), get_input(node)
        if len(shape) != 4 or shape[0] != -1 or shape[2] != CHANNEL_HEAD_SIZE or not rewriter.is_batch_first(node):
            continue
        if not is_call_to(probabilities, aten.softmax.int) or get_node_arguments(probabilities)["dim"] not in (-1, 3):
            continue
        similarities, temperature = _match_temperature(rewriter, get_input(probabilities), shape[1])
        if not is_call_to(similarities, aten.matmul.default):
            continue
        if not is_permute(transposed_key := get_node_arguments(similarities)["other"], [0, 1, 3, 2]):
            continue
        operands = [
            _match_l2_normalize(get_input(similarities)),
            _match_l2_normalize(get_input(transposed_key)),
            get_node_arguments(node)["other"],
        ]
        if any(operand is None or rewriter.get_shape(operand) != shape for operand in operands):
            continue
        views = [resolve_view(rewriter, operand) for operand in operands]
        head_layouts = [layout for view in views if (layout := find_head_layout(view.transpose_axes(2, 3)))]
        if len(head_layouts) == 3:
            head_layouts[:2], mask_operands = _match_token_mask(rewriter, head_layouts[:2], shape[1])
            op = MASKED_CHANNEL_ATTENTION if mask_operands else CHANNEL_ATTENTION
            result = insert_attention_node(
                rewriter, op, head_layouts, {"sharpness": temperature, **mask_operands}, shape[1], CHANNEL_HEAD_SIZE
            )
            rewriter.replace_node(node, rewriter.insert_call(aten.permute.default, result, [0, 2, 3, 1]))


def _match_temperature(rewriter: GraphRewriter, scores: Any, head_count: int) -> tuple[Any, Tensor]:
    """Return `scores` before multiplication by a per-head temperature, and that temperature (ones if absent)."""
    if is_call_to(scores, aten.mul.Tensor):
        factor = rewriter.graph.get_constant(get_node_arguments(scores)["other"])
        if factor is not None and factor.shape[-3:] == (head_count, 1, 1) and factor.numel() == head_count:
            return get_input(scores), factor.flatten()
    return scores, torch.ones(head_count)


def _match_l2_normalize(node: Any) -> fx.Node | None:
    """Return the input if `node` is torch.nn.functional.normalize along the last axis, and otherwise None."""
    if not is_call_to(node, aten.div.Tensor):
        return None
    source_node, divisor = node.args
    divisor = get_input(divisor) if is_call_to(divisor, aten.expand.default) else divisor
    if not is_call_to(divisor, aten.clamp.default):
        return None
    clamp_arguments = get_node_arguments(divisor)
    norm = clamp_arguments.pop("self")
    if clamp_arguments != {"min": MIN_NORM, "max": None} or not is_call_to(norm, aten.linalg_vector_norm.default):
        return None
    expected_arguments = (
        {"self": source_node, "ord": 2, "dim": [axis], "keepdim": True, "dtype": None} for axis in (-1, 3)
    )
    return source_node if get_node_arguments(norm) in expected_arguments else None


def _match_token_mask(
    rewriter: GraphRewriter, head_layouts: list[HeadLayout], head_count: int
) -> tuple[list[HeadLayout], dict[str, fx.Node]]:
    """Match a per-token mask that multiplies both the query and the key, whose layouts are `head_layouts`.

    Returns:
        The layouts before the multiplication and the mask by operand name, or `head_layouts` and an empty dict.
    """
    query, key = (layout.base for layout in head_layouts)
    if not all(is_call_to(operand, aten.mul.Tensor) and len(operand.all_input_nodes) == 2 for operand in (query, key)):
        return head_layouts, {}
    mask, key_mask = (get_node_arguments(operand)["other"] for operand in (query, key))
    shape, token_count = rewriter.get_shape(query), head_layouts[0].shape[1]
    if (
        mask is not key_mask
        or rewriter.get_shape(mask) != [*shape[:-1], 1]
        or shape[-1] != head_count * CHANNEL_HEAD_SIZE
    ):
        return head_layouts, {}
    if not rewriter.get_meta_value(mask).is_floating_point():
        return head_layouts, {}
    unmasked_layouts = []
    for operand in (query, key):
        has_all_channels = rewriter.get_shape(get_input(operand)) == shape and all(
            layout.shape[2] == shape[-1] for layout in head_layouts
        )
        view = (
            resolve_view(rewriter, get_input(operand)).try_reshape((-1, token_count, head_count, CHANNEL_HEAD_SIZE))
            if has_all_channels
            else None
        )
        unmasked_layouts.append(find_head_layout(view.transpose_axes(1, 2)) if view else None)
    return (
        ([*filter(None, unmasked_layouts)], {"token_mask": rewriter.insert_reshape(mask, [-1, token_count, 1])})
        if all(unmasked_layouts)
        else (head_layouts, {})
    )
