"""The function bodies of the ops in ir/ops/pools.py.

They gather each axis's taps, because the geometry of a standard pooling node cannot depend on an attribute's value.
"""

import math
from collections.abc import Sequence

from onnxscript import FLOAT, INT64
from onnxscript import opset20 as op

from camoquant.compiler.onnx.bodies.low_bit_matmul import compute_tap_indices
from camoquant.compiler.onnx.bodies.opset import define_function_body

NEGATIVE_INFINITY = -math.inf


@define_function_body
def pad_feature_map(values: FLOAT, pads: INT64, fill_value: FLOAT) -> FLOAT:
    """Pad the channels-last `values` with `fill_value`. `pads` is (top, left, bottom, right)."""
    leading_pads, trailing_pads = op.Split(pads, num_outputs=2)
    return op.Pad(values, op.Concat([0], leading_pads, [0, 0], trailing_pads, [0], axis=0), fill_value)


@define_function_body
def reduce_max_with_nan(values: FLOAT, axes: INT64) -> FLOAT:
    """Return the maximum of `values` over `axes`. ReduceMax alone may drop a NaN."""
    return op.ReduceMax(values, axes, keepdims=0) + op.ReduceSum(
        op.Where(op.IsNaN(values), values, 0.0), axes, keepdims=0
    )


@define_function_body
def WindowMax(
    x: FLOAT, kernel_shape: Sequence[int], strides: Sequence[int], pads: Sequence[int], dilations: Sequence[int]
) -> FLOAT:
    """Compute `ir.ops.pools.window_max`, with the same parameters."""
    values = pad_feature_map(op.Cast(x, to=FLOAT.dtype), pads, NEGATIVE_INFINITY)
    row_indices = compute_tap_indices(0, op.Shape(values), kernel_shape, strides, dilations)
    column_indices = compute_tap_indices(1, op.Shape(values), kernel_shape, strides, dilations)
    row_maxima = reduce_max_with_nan(op.Gather(values, row_indices, axis=1), [2])
    return reduce_max_with_nan(op.Gather(row_maxima, column_indices, axis=2), [3])


@define_function_body
def sum_windows(values: FLOAT, kernel_shape: INT64, strides: INT64) -> FLOAT:
    """Return the sum of each window of the padded channels-last `values`, for `kernel_shape` and `strides`."""
    row_indices = compute_tap_indices(0, op.Shape(values), kernel_shape, strides, [1, 1])
    column_indices = compute_tap_indices(1, op.Shape(values), kernel_shape, strides, [1, 1])
    row_sums = op.ReduceSum(op.Gather(values, row_indices, axis=1), [2], keepdims=0)
    return op.ReduceSum(op.Gather(row_sums, column_indices, axis=2), [3], keepdims=0)


@define_function_body
def WindowMean(
    x: FLOAT, kernel_shape: Sequence[int], strides: Sequence[int], pads: Sequence[int], counted_pads: Sequence[int]
) -> FLOAT:
    """Compute `ir.ops.pools.window_mean`, with the same parameters."""
    included_pads = op.Min(pads, counted_pads)
    pixel_mask = op.Expand(1.0, op.Concat([1], op.Shape(x, start=1, end=3), [1], axis=0))
    counted_mask = pad_feature_map(pad_feature_map(pixel_mask, included_pads, 1.0), pads - included_pads, 0.0)
    sums = sum_windows(pad_feature_map(op.Cast(x, to=FLOAT.dtype), pads, 0.0), kernel_shape, strides)
    return sums / sum_windows(counted_mask, kernel_shape, strides)


@define_function_body
def compute_averaging_matrix(input_size: INT64, output_size: INT64) -> FLOAT:
    """Return the weights of adaptive average pooling along one axis, as [`output_size`, `input_size`]."""
    # In these units, output i covers [i, i + 1) * input_size, and input j covers [j, j + 1) * output_size.
    output_starts = op.Unsqueeze(op.Range(0, output_size, 1) * input_size, [1])
    input_starts = op.Range(0, input_size, 1) * output_size
    is_overlapping = op.And(input_starts < output_starts + input_size, output_starts < input_starts + output_size)
    mask = op.Cast(is_overlapping, to=FLOAT.dtype)
    return mask / op.ReduceSum(mask, [1])


@define_function_body
def AdaptiveMean(x: FLOAT, size: Sequence[int]) -> FLOAT:
    """Compute `ir.ops.pools.adaptive_mean`, with the same parameters."""
    row_weights = compute_averaging_matrix(op.Gather(op.Shape(x), 1), op.Gather(size, 0))
    column_weights = compute_averaging_matrix(op.Gather(op.Shape(x), 2), op.Gather(size, 1))
    column_means = op.MatMul(column_weights, op.Cast(x, to=FLOAT.dtype))
    means = op.MatMul(row_weights, op.Reshape(column_means, [0, 0, -1]))
    return op.Reshape(means, op.Concat([0], size, op.Shape(x, start=3), axis=0))
