"""The reference definition of DeformablePatches."""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from camoquant.ir.ops.definition import OpDefinition, get_input_bound, register_definition
from camoquant.ir.ops.float_ops import MAX_COORDINATE_WITHIN_TOLERANCE
from camoquant.ir.schemas.operators.deformable import DEFORMABLE_PATCHES


def compute_tap_positions(
    output_size: Sequence[int],
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
) -> Tensor:
    """Return the (row, column) of each filter tap of a convolution, as [*`output_size`, *`kernel_shape`, 2]."""
    indices = torch.meshgrid([torch.arange(extent) for extent in (*output_size, *kernel_shape)], indexing="ij")
    return torch.stack(
        [indices[axis] * strides[axis] - pads[axis] + indices[axis + 2] * dilations[axis] for axis in range(2)], -1
    )


def deformable_patches(
    x: Tensor,
    tap_offsets: Tensor,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
) -> Tensor:
    """Sample a feature map at the displaced taps of a convolution.

    Args:
        x: Shape [feature maps, height, width, channels].
        tap_offsets: Shape [feature maps, output height, output width, 2 × taps].
        kernel_shape: The (vertical, horizontal) tap counts.
        strides: The (vertical, horizontal) distances between output pixels.
        pads: The zero padding, as (top, left, bottom, right).
        dilations: The (vertical, horizontal) distances between taps.
    """
    batch_size, height, width, _ = x.shape
    positions = compute_tap_positions(
        tap_offsets.shape[1:3], kernel_shape=kernel_shape, strides=strides, pads=pads, dilations=dilations
    )
    offsets = tap_offsets.float().unflatten(3, (-1, 2))
    lower_offsets = offsets.floor()
    lower_indices = positions.flatten(2, 3).to(x.device) + lower_offsets.nan_to_num(0, 0, 0).long()
    upper_weights = offsets - lower_offsets
    weights, values = (1 - upper_weights, upper_weights), x.float()
    image_indices = torch.arange(batch_size, device=x.device).view(-1, 1, 1, 1)
    result = values.new_zeros(())
    for row_step, column_step in product(range(2), repeat=2):
        rows, columns = lower_indices[..., 0] + row_step, lower_indices[..., 1] + column_step
        clamped_rows, clamped_columns = rows.clamp(0, height - 1), columns.clamp(0, width - 1)
        is_inside = (rows == clamped_rows) & (columns == clamped_columns)
        corner_weights = weights[row_step][..., 0] * weights[column_step][..., 1] * is_inside
        result = result + values[image_indices, clamped_rows, clamped_columns] * corner_weights[..., None]
    return result.flatten(3)


def _propagate_magnitudes(magnitude: Tensor, x: Tensor, tap_offsets: Tensor, **_: Sequence[int]) -> Tensor:
    """The function body normalizes the coordinates, so their error is proportional to the feature map's size."""
    factor = max(1, max(x.shape[1:3]) / MAX_COORDINATE_WITHIN_TOLERANCE)
    patch_magnitudes = (factor * magnitude.amax((1, 2), keepdim=True)).repeat(1, 1, 1, tap_offsets.shape[3] // 2)
    return patch_magnitudes.expand(*tap_offsets.shape[:3], -1)


register_definition(DEFORMABLE_PATCHES, OpDefinition(deformable_patches, get_input_bound, _propagate_magnitudes))
