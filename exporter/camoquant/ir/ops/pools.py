"""The reference definitions of the pooling ops. Each takes a feature map `x` of shape [batch, height, width, channels].

`kernel_shape`, `strides`, `dilations` and `size` are (vertical, horizontal), and pads are (top, left, bottom, right).
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from camoquant.ir.ops.definition import OpDefinition, get_input_bound, register_definition
from camoquant.ir.ops.low_bit_matmul import pad_feature_map
from camoquant.ir.schemas.op_schema import OpSchema
from camoquant.ir.schemas.operators.pools import ADAPTIVE_MEAN, WINDOW_MAX, WINDOW_MEAN


def window_max(
    x: Tensor, *, kernel_shape: Sequence[int], strides: Sequence[int], pads: Sequence[int], dilations: Sequence[int]
) -> Tensor:
    """Return the maximum of each window of `x`, ignoring the padding."""
    top, left, bottom, right = pads
    padded_input = functional.pad(x.float().movedim(3, 1), (left, right, top, bottom), value=-torch.inf)
    return torch.max_pool2d(padded_input, list(kernel_shape), list(strides), 0, list(dilations)).movedim(1, 3)


def window_mean(
    x: Tensor, *, kernel_shape: Sequence[int], strides: Sequence[int], pads: Sequence[int], counted_pads: Sequence[int]
) -> Tensor:
    """Return the mean of each window of `x`. Of the padding, only `counted_pads` is included in the divisor."""

    def sum_windows(values: Tensor) -> Tensor:
        sums = functional.avg_pool2d(values.movedim(3, 1), list(kernel_shape), list(strides), divisor_override=1)
        return sums.movedim(1, 3)

    uncounted_pads = [max(pad - counted_pad, 0) for pad, counted_pad in zip(pads, counted_pads, strict=True)]
    padded_input = pad_feature_map(x.float(), pads)
    counted_size = [padded_input.shape[axis + 1] - sum(uncounted_pads[axis::2]) for axis in range(2)]
    counted_mask = pad_feature_map(padded_input.new_ones(1, *counted_size, 1), uncounted_pads)
    return sum_windows(padded_input) / sum_windows(counted_mask)


def adaptive_mean(x: Tensor, *, size: Sequence[int]) -> Tensor:
    """Apply adaptive average pooling to `x`, with the output `size`."""
    return functional.adaptive_avg_pool2d(x.float().movedim(3, 1), (size[0], size[1])).movedim(1, 3)


def _register_pool(schema: OpSchema, pool_function: Callable[..., Tensor]) -> None:
    def propagate_magnitudes(magnitude: Tensor, _x: Tensor, **attributes: Sequence[int]) -> Tensor:
        return pool_function(magnitude, **attributes)

    register_definition(schema, OpDefinition(pool_function, get_input_bound, propagate_magnitudes))


_register_pool(WINDOW_MAX, window_max)
_register_pool(WINDOW_MEAN, window_mean)
_register_pool(ADAPTIVE_MEAN, adaptive_mean)
