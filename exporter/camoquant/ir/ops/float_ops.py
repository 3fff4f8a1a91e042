"""Reference definitions of the float ops that a kernel runs before or after its quantizer or matmul.

The ops compute in float32 on channels-last tensors. Each function has the name of its ONNX op type, and its
parameters have the stored operand and attribute names.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from camoquant.ir.ops.definition import (
    BoundInputs,
    OpDefinition,
    compute_max_magnitude,
    get_input_bound,
    register_definition,
)
from camoquant.ir.schemas.operators.float_ops import ADD, BILINEAR, DEPTHWISE, GELU, GELU_GATE, NORM, PATCHES, RELU

MAX_GELU_SLOPE = 1.13
MAX_COORDINATE_WITHIN_TOLERANCE = 16
"""Up to this coordinate, the tolerance covers a coordinate's rounding error times the difference of two pixels."""


def norm(x: Tensor, norm: Tensor, *, epsilon: float) -> Tensor:
    """Apply LayerNorm over the last axis.

    Args:
        x: Shape [..., channels].
        norm: The weight and the bias, of shape [2, channels].
        epsilon: The term added to the variance.
    """
    return functional.layer_norm(x.float(), x.shape[-1:], norm[0], norm[1], epsilon)


def _compute_norm_bound(inputs: BoundInputs) -> float:
    table = inputs.constants["norm"]
    return table.shape[1] ** 0.5 * compute_max_magnitude(table.abs().sum(0))


def _propagate_norm_magnitudes(magnitude: Tensor, x: Tensor, table: Tensor, *, epsilon: float) -> Tensor:
    standard_deviation = (x.float().var(-1, correction=0, keepdim=True) + epsilon).sqrt()
    return (magnitude + magnitude.mean(-1, keepdim=True)) / standard_deviation * table[0].abs() + table[1].abs()


register_definition(NORM, OpDefinition(norm, _compute_norm_bound, _propagate_norm_magnitudes))


def patches(x: Tensor, *, patch: Sequence[int]) -> Tensor:
    """Flatten each patch of the feature map `x` into one token, in row-major order. `patch` is (height, width)."""
    return x.unflatten(2, (-1, patch[1])).unflatten(1, (-1, patch[0])).transpose(2, 3).flatten(3)


def _propagate_patch_magnitudes(magnitude: Tensor, x: Tensor, *, patch: Sequence[int]) -> Tensor:
    return patches(magnitude, patch=patch)


register_definition(PATCHES, OpDefinition(patches, get_input_bound, _propagate_patch_magnitudes))


def depthwise(x: Tensor, taps: Tensor, *, maps: int) -> Tensor:
    """Apply a 3 × 3 depthwise convolution with padding 1.

    Args:
        x: Shape [feature maps, height, width, channels].
        taps: The nine filter taps followed by the bias, of shape [10, channels].
        maps: The channel count. The name is stored in files.
    """
    kernel = taps[:9].T.reshape(maps, 1, 3, 3)
    return functional.conv2d(x.float().movedim(3, 1), kernel, taps[9], padding=1, groups=maps).movedim(1, 3)


def compute_depthwise_bound(inputs: BoundInputs) -> float:
    """Return the magnitude bound of a depthwise convolution with the table `taps` in `inputs`."""
    return max(inputs.input_bound, 1) * compute_max_magnitude(inputs.constants["taps"].abs().sum(0))


def _propagate_depthwise_magnitudes(magnitude: Tensor, x: Tensor, taps: Tensor, *, maps: int) -> Tensor:
    return depthwise(magnitude, taps.abs(), maps=maps)


register_definition(DEPTHWISE, OpDefinition(depthwise, compute_depthwise_bound, _propagate_depthwise_magnitudes))


def bilinear(x: Tensor, *, size: Sequence[int]) -> Tensor:
    """Resize the feature map `x` bilinearly to `size`, which is (height, width)."""
    return functional.interpolate(x.float().movedim(3, 1), list(size), mode="bilinear").movedim(1, 3)


def propagate_resize_magnitudes(magnitude: Tensor, x: Tensor, **_attributes: object) -> Tensor:
    """Propagate `magnitude` through a resize of `x`. A coordinate's rounding error is proportional to its value."""
    return magnitude.amax((1, 2), keepdim=True) * max(1, max(x.shape[1:3]) / MAX_COORDINATE_WITHIN_TOLERANCE)


register_definition(BILINEAR, OpDefinition(bilinear, get_input_bound, propagate_resize_magnitudes))


def add(x: Tensor, residual: Tensor) -> Tensor:
    """Add `residual` to `x`."""
    return x + residual


register_definition(ADD, OpDefinition(add, lambda inputs: inputs.input_bound + inputs.operand_bounds["residual"]))


def relu(x: Tensor) -> Tensor:
    """Apply ReLU to `x`."""
    return torch.relu(x)


register_definition(RELU, OpDefinition(relu, get_input_bound))


def gelu(x: Tensor) -> Tensor:
    """Apply the exact (erf) GELU to `x`."""
    return functional.gelu(x)


register_definition(GELU, OpDefinition(gelu, get_input_bound, max_slope=MAX_GELU_SLOPE))


def gelu_gate(x: Tensor) -> Tensor:
    """Multiply the GELU of the first half of the channels of `x` by the second half."""
    gate, values = x.chunk(2, -1)
    return gelu(gate) * values


def _propagate_gate_magnitudes(magnitude: Tensor, x: Tensor) -> Tensor:
    (gate, values), (gate_magnitude, value_magnitude) = x.abs().chunk(2, -1), magnitude.chunk(2, -1)
    return gate_magnitude * values + gate * value_magnitude


register_definition(
    GELU_GATE,
    OpDefinition(
        gelu_gate, lambda inputs: inputs.input_bound * inputs.input_bound, _propagate_gate_magnitudes, MAX_GELU_SLOPE
    ),
)
