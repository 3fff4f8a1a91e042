"""The reference definition of Interpolate."""

from collections.abc import Sequence

import torch
from torch import Tensor

from camoquant.ir.ops.definition import OpDefinition, get_input_bound, register_definition
from camoquant.ir.ops.float_ops import propagate_resize_magnitudes
from camoquant.ir.schemas.operators.interpolate import INTERPOLATE


def interpolate(x: Tensor, *, size: Sequence[int], row_step: float, column_step: float, align_corners: int) -> Tensor:
    """Resize a feature map bilinearly.

    Args:
        x: Shape [feature maps, height, width, channels].
        size: The output's (height, width).
        row_step: The distance between output rows, in input pixels.
        column_step: The same for the columns.
        align_corners: 1 if output index 0 samples coordinate 0, or 0 for half-pixel centers.
    """
    values, offset = x.float(), 0.0 if align_corners else 0.5
    for axis, step in ((2, column_step), (1, row_step)):
        max_index, output_indices = x.shape[axis] - 1, torch.arange(size[axis - 1], device=x.device)
        coordinates = ((output_indices + offset) * step - offset).clamp(0, max_index)
        lower_indices, upper_weights = coordinates.long(), coordinates.frac().view(-1, *[1] * (3 - axis))
        lower_values, upper_values = (
            values.index_select(axis, indices) for indices in (lower_indices, (lower_indices + 1).clamp(max=max_index))
        )
        values = lower_values * (1 - upper_weights) + upper_values * upper_weights
    return values


register_definition(INTERPOLATE, OpDefinition(interpolate, get_input_bound, propagate_resize_magnitudes))
