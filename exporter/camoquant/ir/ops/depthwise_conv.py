"""The reference definition of DepthwiseConv."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from camoquant.ir.ops.definition import OpDefinition, register_definition
from camoquant.ir.ops.float_ops import compute_depthwise_bound
from camoquant.ir.ops.low_bit_matmul import pad_feature_map
from camoquant.ir.schemas.operators.depthwise_conv import DEPTHWISE_CONV


def depthwise_conv(
    x: Tensor,
    taps: Tensor,
    *,
    maps: int,
    kernel_shape: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
) -> Tensor:
    """Apply a depthwise convolution.

    Args:
        x: Shape [feature maps, height, width, channels].
        taps: The filter taps in row-major order followed by the bias, of shape [taps + 1, channels].
        maps: The channel count. The name is stored in files.
        kernel_shape: (height, width) of the filter.
        strides: (vertical, horizontal).
        pads: (top, left, bottom, right).
        dilations: (vertical, horizontal).
    """
    kernel, padded_input = taps[:-1].T.reshape(maps, 1, *kernel_shape), pad_feature_map(x.float(), pads).movedim(3, 1)
    return functional.conv2d(padded_input, kernel, taps[-1], list(strides), 0, list(dilations), maps).movedim(1, 3)


register_definition(
    DEPTHWISE_CONV,
    OpDefinition(
        depthwise_conv,
        compute_depthwise_bound,
        lambda magnitude, _x, taps, **attributes: depthwise_conv(magnitude, taps.abs(), **attributes),
    ),
)
