"""Lowering of indexing and data movement operators to gathers."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from camoquant.frontend.capture.lowering.rules import OperatorCall, UnsupportedCallError, register_rule


def enumerate_elements(shape: Sequence[int]) -> Tensor:
    """Return a tensor of `shape` in which each element equals its row-major index."""
    return torch.arange(torch.Size(shape).numel()).view(tuple(shape))


def gather_last_axis(values: Tensor, index: Tensor) -> Tensor:
    """Return `values[..., index]`."""
    return values.index_select(-1, index.flatten()).reshape((*values.shape[:-1], *index.shape))


def expand_along_axis(index: Tensor, shape: Sequence[int], axis: int) -> Tensor:
    """Broadcast an index tensor for use with `gather` or `scatter`.

    Args:
        index: The indices, which are flattened.
        shape: The shape of the indexed tensor. The indices are repeated over all of its axes except `axis`.
        axis: The non-negative axis along which the flattened indices lie.
    """
    aligned_index = index.reshape([-1 if dim == axis else 1 for dim in range(len(shape))])
    return aligned_index.expand([-1 if dim == axis else extent for dim, extent in enumerate(shape)])


@dataclass(frozen=True)
class FlatIndex:
    """An advanced indexing operation, reduced to one index tensor on one axis."""

    values: Tensor
    """The input, with its axes permuted by `permutation` and the indexed axes merged into `axis`."""
    permutation: list[int]
    axis: int
    index: Tensor

    @property
    def selection_shape(self) -> tuple[int, ...]:
        return (*self.values.shape[: self.axis], *self.index.shape, *self.values.shape[self.axis + 1 :])


def flatten_indices(call: OperatorCall) -> FlatIndex:
    """Merge the `indices` argument of `call` into one non-negative index tensor on one axis.

    Raises:
        UnsupportedCallError: If a boolean index depends on the input image.
    """
    indices: list[Tensor | None] = []
    for index in call["indices"]:
        if index is None or index.dtype != torch.bool:
            indices.append(index)
        elif call.is_variable(index):
            raise UnsupportedCallError("a boolean index makes a shape depend on the image. Use torch.where")
        else:
            indices += index.nonzero().unbind(1)
    index_by_axis = {axis: index.long() for axis, index in enumerate(indices) if index is not None}
    values, axes = call.input, list(index_by_axis)
    flat_index = None
    for axis, index in index_by_axis.items():
        index = torch.where(index < 0, index + values.shape[axis], index)
        flat_index = index if flat_index is None else flat_index * values.shape[axis] + index
    assert flat_index is not None
    start = axes[0] if axes[-1] - axes[0] < len(axes) else 0  # As in NumPy, non-adjacent indexed axes move to axis 0.
    unindexed_axes = [axis for axis in range(values.ndim) if axis not in axes]
    permutation = [*unindexed_axes[:start], *axes, *unindexed_axes[start:]]
    return FlatIndex(values.permute(permutation).flatten(start, start + len(axes) - 1), permutation, start, flat_index)


def has_boolean_index(call: OperatorCall) -> bool:
    """Return whether the `indices` argument of `call` contains a boolean mask."""
    return any(index is not None and index.dtype == torch.bool for index in call["indices"])


@register_rule("index.Tensor", is_for_lifting=True)
@register_rule("index.Tensor", condition=has_boolean_index)
@register_rule("_unsafe_index.Tensor")
def lower_index(call: OperatorCall) -> Tensor:
    flat_index = flatten_indices(call)
    return flat_index.values.index_select(flat_index.axis, flat_index.index.flatten()).reshape(
        flat_index.selection_shape
    )


@register_rule("index_select", condition=lambda call: call.is_variable(call["index"]), is_for_lifting=True)
def lower_variable_index_select(call: OperatorCall) -> Tensor:
    axis = call["dim"] % call.input.ndim
    return call.input.gather(axis, expand_along_axis(call["index"].long(), call.input.shape, axis))


@register_rule("diagonal unfold")
@register_rule("resize", condition=lambda call: torch.Size(call["size"]).numel() <= call.input.numel())
@register_rule("roll", condition=lambda call: not call["dims"], is_for_lifting=True)
def lower_data_movement(call: OperatorCall) -> Tensor:
    """Apply the operator to the element indices, and gather the input with the result."""
    return gather_last_axis(call.input.flatten(), call.run_operator(enumerate_elements(call.input.shape)))


@register_rule("diagonal_scatter")
@register_rule("scatter.src", condition=lambda call: not call.is_variable(call["index"]))
def lower_constant_scatter(call: OperatorCall) -> Tensor:
    target_tensor, source_tensor = call.input, call["src"]
    index = call.run_operator(
        enumerate_elements(target_tensor.shape), src=target_tensor.numel() + enumerate_elements(source_tensor.shape)
    )
    return gather_last_axis(torch.cat([target_tensor.flatten(), source_tensor.flatten()]), index)


def _compute_strided_view_indices(call: OperatorCall) -> Tensor:
    """Return, for each element of the view, its index in the flattened input."""
    values = call.input
    offset = values.storage_offset() if call["storage_offset"] is None else call["storage_offset"]
    storage = torch.full([values.untyped_storage().nbytes() // values.element_size()], -1)
    addresses = torch.arange(len(storage))
    storage[addresses.as_strided(values.shape, values.stride(), values.storage_offset())] = enumerate_elements(
        values.shape
    )
    index = storage.as_strided(call["size"], call["stride"], offset)
    if (index < 0).any():
        raise UnsupportedCallError("the strided view addresses elements outside its input tensor")
    return index


@register_rule("as_strided")
def lower_as_strided(call: OperatorCall) -> Tensor:
    return gather_last_axis(call.input.flatten(), _compute_strided_view_indices(call))


@register_rule("as_strided_scatter")
def lower_as_strided_scatter(call: OperatorCall) -> Tensor:
    index = _compute_strided_view_indices(call).flatten()
    return call.input.flatten().scatter(0, index, call["src"].flatten()).reshape(call.input.shape)


@register_rule("cat", condition=lambda call: not all(tensor.numel() for tensor in call.input), is_for_lifting=True)
def drop_empty_operands(call: OperatorCall) -> Tensor:
    return call.run_operator([tensor for tensor in call.input if tensor.numel()])


@register_rule("view _unsafe_view")
def lower_view(call: OperatorCall) -> Tensor:
    """Use reshape, which can copy: a rule's result may have different strides than the original operator's."""
    return call.input.reshape(call["size"])
