"""The reference definition of GroupNorm."""

from torch import Tensor

from camoquant.ir.ops.definition import OpDefinition, register_definition
from camoquant.ir.schemas.operators.group_norm import GROUP_NORM

_GROUP_AXES = (1, 2, 4)
"""The axes of one group in the shape [feature maps, height, width, groups, group size]."""


def group_norm(x: Tensor, norm: Tensor, *, groups: int, epsilon: float) -> Tensor:
    """Normalize each group of channels over all pixels of an image.

    Args:
        x: Shape [feature maps, height, width, channels].
        norm: The weight and the bias, of shape [2, channels].
        groups: The group count, which divides the channel count.
        epsilon: The term added to the variance.
    """
    values = x.float().unflatten(3, (groups, -1))
    centered_values = values - values.mean(_GROUP_AXES, keepdim=True)
    return (centered_values / _compute_standard_deviation(values, epsilon)).flatten(3) * norm[0] + norm[1]


def _compute_standard_deviation(values: Tensor, epsilon: float) -> Tensor:
    return (values.var(_GROUP_AXES, correction=0, keepdim=True) + epsilon).sqrt()


def _propagate_magnitudes(magnitude: Tensor, x: Tensor, table: Tensor, *, groups: int, epsilon: float) -> Tensor:
    magnitude, values = (tensor.float().unflatten(3, (groups, -1)) for tensor in (magnitude, x))
    magnitude = (magnitude + magnitude.mean(_GROUP_AXES, keepdim=True)) / _compute_standard_deviation(values, epsilon)
    return magnitude.flatten(3) * table[0].abs() + table[1].abs()


register_definition(GROUP_NORM, OpDefinition(group_norm, propagate_magnitudes=_propagate_magnitudes))
