"""Lowering rules for scatter operators.

TensorRT-RTX has no scatter with a reduction, so such a scatter becomes a gather or a mask, followed by a reduction.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from camoquant.frontend.capture.lowering.indexing import (
    enumerate_elements,
    expand_along_axis,
    flatten_indices,
    gather_last_axis,
    has_boolean_index,
)
from camoquant.frontend.capture.lowering.rules import OperatorCall, UnsupportedCallError, register_rule

MAX_MASK_ELEMENT_COUNT = 2**26
"""The per-image size limit of the mask that compares each variable index with each destination."""


def _crop_to_shape(values: Tensor, shape: torch.Size) -> Tensor:
    return values[tuple(map(slice, shape))]


def _get_reduction_identity(values: Tensor, reduction: str) -> Tensor:
    """Return a finite scalar that leaves `reduction` of `values` unchanged. Infinity would be reported as overflow."""
    if reduction in ("sum", "prod"):
        return torch.tensor(int(reduction == "prod"), dtype=values.dtype)
    return values.min() if reduction == "amax" else values.max()


def _reduce_constant_segments(values: Tensor, index: Tensor, segment_count: int, reduction: str) -> Tensor:
    """Reduce `values[..., i]` into `result[..., index[i]]`, dropping the elements whose index is negative."""
    source_indices = (index >= 0).nonzero()[:, 0]
    destination_indices, sort_order = index[source_indices].sort(stable=True)
    segment_offsets = torch.arange(len(destination_indices)) - torch.searchsorted(
        destination_indices, destination_indices
    )
    index_table = torch.full((segment_count, int(segment_offsets.max()) + 1), len(index))
    index_table[destination_indices, segment_offsets] = source_indices[sort_order]
    padded_values = torch.cat([values, _get_reduction_identity(values, reduction).expand(*values.shape[:-1], 1)], -1)
    return getattr(torch, reduction)(gather_last_axis(padded_values, index_table), -1)


def _reduce_segments(call: OperatorCall, values: Tensor, reduction: str) -> Tensor:
    """Reduce `values` into a tensor shaped like `call.input`. Unwritten elements are defined only for a sum."""
    target_tensor, axis, index = call.input, call["dim"] % call.input.ndim, call["index"]
    if not call.is_variable(index):
        destination_indices = enumerate_elements(target_tensor.shape).gather(axis, index).flatten()
        return _reduce_constant_segments(values.flatten(), destination_indices, target_tensor.numel(), reduction).view(
            target_tensor.shape
        )
    segment_count, identity = target_tensor.shape[axis], _get_reduction_identity(values, reduction)
    if index.numel() * segment_count > MAX_MASK_ELEMENT_COUNT:
        raise UnsupportedCallError(
            f"it reduces {index.numel():,} values into {segment_count:,} destinations that depend on the image, "
            f"and the limit of their product is {MAX_MASK_ELEMENT_COUNT:,}"
        )
    is_selected = index[..., None] == torch.arange(segment_count)
    reduced_values = getattr(torch, reduction)(torch.where(is_selected, values[..., None], identity), axis).movedim(
        -1, axis
    )
    extent_pairs = zip(target_tensor.shape, reduced_values.shape, strict=True)
    pads = [pad for target_extent, extent in extent_pairs for pad in (target_extent - extent, 0)][::-1]
    return functional.pad(reduced_values, pads) if any(pads) else reduced_values


@register_rule("scatter_add scatter_reduce.two")
def lower_scatter_reduce(call: OperatorCall) -> Tensor:
    target_tensor, source_tensor = call.input, _crop_to_shape(call["src"], call["index"].shape)
    mode, include_self = call.arguments.get("reduce", "sum"), call.arguments.get("include_self", True)
    reduction = "sum" if mode == "mean" else mode
    result = _reduce_segments(call, source_tensor, reduction).to(target_tensor.dtype)
    if include_self:
        binary_op: Any = {"sum": torch.add, "prod": torch.mul, "amax": torch.maximum, "amin": torch.minimum}[reduction]
        result = binary_op(result, target_tensor)
    if mode == "sum" and include_self:
        return result
    write_counts = _reduce_segments(call, torch.ones(source_tensor.shape, dtype=target_tensor.dtype), "sum")
    if mode == "mean":
        divisor = (write_counts + int(include_self)).clamp(min=1)
        result = torch.div(result, divisor, rounding_mode=None if target_tensor.is_floating_point() else "floor")
    return torch.where(write_counts > 0, result, target_tensor)


@register_rule("scatter.src", condition=lambda call: call["src"].shape != call["index"].shape)
def crop_scatter_source(call: OperatorCall) -> Tensor:
    """Crop `src` to the shape of `index`, as ONNX requires."""
    return call.run_operator(call.input, src=_crop_to_shape(call["src"], call["index"].shape))


@register_rule("scatter.value")
def lower_scatter_value(call: OperatorCall) -> Tensor:
    source_tensor = torch.full(call["index"].shape, call["value"], dtype=call.input.dtype)
    return call.input.scatter(call["dim"], call["index"], source_tensor)


def _is_masked_assignment(call: OperatorCall) -> bool:
    """Return whether `call` is `x[..., mask] = value` with the same value for every selected position."""
    *leading_indices, mask = call["indices"]
    if not has_boolean_index(call) or any(index is not None for index in leading_indices):
        return False
    trailing_axis_count = call.input.ndim - len(leading_indices) - mask.ndim
    return call["values"].shape[: max(call["values"].ndim - trailing_axis_count, 0)].numel() == 1


@register_rule("index_put _unsafe_index_put", condition=_is_masked_assignment)
def lower_masked_assignment(call: OperatorCall) -> Tensor:
    target_tensor, values, (*leading_indices, mask) = call.input, call["values"], call["indices"]
    mask = mask[(..., *[None] * (target_tensor.ndim - len(leading_indices) - mask.ndim))]
    return torch.where(mask, target_tensor + values if call["accumulate"] else values, target_tensor).reshape(
        target_tensor.shape
    )


@register_rule("index_put _unsafe_index_put")
def lower_index_put(call: OperatorCall) -> Tensor:
    flat_index = flatten_indices(call)
    index = expand_along_axis(flat_index.index, flat_index.values.shape, flat_index.axis)
    source_tensor = call["values"].expand(flat_index.selection_shape).reshape(index.shape)
    result = (torch.scatter_add if call["accumulate"] else torch.scatter)(
        flat_index.values, flat_index.axis, index, source_tensor
    )
    return result.reshape([call.input.shape[axis] for axis in flat_index.permutation]).movedim(
        [*range(len(flat_index.permutation))], flat_index.permutation
    )


@register_rule("masked_scatter")
def lower_masked_scatter(call: OperatorCall) -> Tensor:
    target_tensor, mask = torch.broadcast_tensors(call.input, call["mask"])
    index = (mask.flatten().long().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, gather_last_axis(call["source"].flatten(), index).reshape(mask.shape), target_tensor)


@register_rule("max_unpool2d max_unpool3d")
def lower_max_unpool(call: OperatorCall) -> Tensor:
    output_size = call["output_size"]
    values, indices = (tensor.flatten(-len(output_size)) for tensor in (call.input, call["indices"]))
    zeros = torch.zeros((), dtype=values.dtype).expand(*values.shape[:-1], math.prod(output_size))
    return zeros.scatter(-1, indices, values).unflatten(-1, output_size)


@register_rule("col2im")
def lower_fold(call: OperatorCall) -> Tensor:
    output_size, window_arguments = (
        call["output_size"],
        [call[name] for name in ("kernel_size", "dilation", "padding", "stride")],
    )
    pixel_ids = enumerate_elements([1, *output_size]).double() + 1  # One-based, because unfold pads with 0.
    index = functional.unfold(pixel_ids, *window_arguments).flatten().long() - 1
    values = call.input.reshape(*call.input.shape[:-2], -1, len(index))
    return _reduce_constant_segments(values, index, math.prod(output_size), "sum").unflatten(-1, output_size)


@register_rule("_embedding_bag _embedding_bag_forward_only")
def lower_embedding_bag(call: OperatorCall) -> Any:
    """Compute only the first result. The other three are used only by the backward pass."""
    indices, offsets, sample_weights = call["indices"], call["offsets"], call["per_sample_weights"]
    rows = call["weight"][indices] if sample_weights is None else call["weight"][indices] * sample_weights[:, None]
    bag_indices = (torch.arange(len(indices))[:, None] >= offsets).long().sum(1) - 1
    if call["padding_idx"] >= 0:
        bag_indices = torch.where(indices == call["padding_idx"], len(offsets), bag_indices)
    result = torch.zeros(len(offsets) + 1, rows.shape[1], dtype=rows.dtype).scatter_reduce(
        0, bag_indices[:, None].expand(rows.shape), rows, ("sum", "mean", "amax")[call["mode"]], include_self=False
    )
    return result[: len(offsets) - call["include_last_offset"]], None, None, None
