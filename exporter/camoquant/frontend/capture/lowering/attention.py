"""Lowering rules for the forms of scaled_dot_product_attention that ONNX lacks or computes differently."""

import math

import torch
from torch import Tensor

from camoquant.frontend.capture.lowering.rules import OperatorCall, UnsupportedCallError, register_rule

ATTENTION_OP_NAME = "scaled_dot_product_attention"


@register_rule(ATTENTION_OP_NAME, condition=lambda call: call["dropout_p"])
def reject_attention_dropout(call: OperatorCall) -> Tensor:
    raise UnsupportedCallError(f"dropout_p={call['dropout_p']} is random. Pass 0 unless the module is training")


def _find_unmasked_rows(mask: Tensor) -> Tensor:
    return (mask if mask.dtype == torch.bool else mask != -math.inf).any(-1, keepdim=True)


def _can_mask_entire_row(call: OperatorCall) -> bool:
    mask = call["attn_mask"]
    return mask is not None and (call.is_variable(mask) or not _find_unmasked_rows(mask).all())


@register_rule(ATTENTION_OP_NAME, condition=_can_mask_entire_row)
def zero_masked_rows(call: OperatorCall) -> Tensor:
    """Output zeros for a fully masked query, as PyTorch does. ONNX gives NaN or the mean of the values."""
    mask = call["attn_mask"]
    has_keys = _find_unmasked_rows(mask)
    finite_mask = mask | ~has_keys if mask.dtype == torch.bool else torch.where(has_keys, mask, 0)
    return torch.where(has_keys, call.run_operator(call.input, attn_mask=finite_mask), 0)


def _has_broadcast_batch(call: OperatorCall) -> bool:
    mask = call["attn_mask"]
    operands = [tensor for tensor in call.tensors if tensor is not mask or call.is_variable(mask) or mask.ndim == 4]
    return any(tensor.ndim != 4 or len(tensor) != len(call.input) for tensor in operands)


@register_rule(
    ATTENTION_OP_NAME, condition=lambda call: any(call[name].ndim != 4 for name in ("query", "key", "value"))
)
@register_rule(ATTENTION_OP_NAME, condition=_has_broadcast_batch, is_for_lifting=True)
def normalize_batch_axes(call: OperatorCall) -> Tensor:
    """Reshape every operand to rank 4, with the same extent on axis 0."""
    batch_shape = torch.broadcast_shapes(*(tensor.shape[:-3] for tensor in call.tensors))

    def flatten_batch(tensor: Tensor) -> Tensor:
        shape = (1, 1, *tensor.shape)[-3:]
        return tensor.expand(*batch_shape, *shape).reshape(-1, *shape)

    operands = {name: flatten_batch(call[name]) for name in ("key", "value", "attn_mask") if call[name] is not None}
    result = call.run_operator(flatten_batch(call.input), **operands)
    return result.reshape((*batch_shape, *result.shape[1:])[-max(tensor.ndim for tensor in call.tensors) :])
