"""The function body of DeformablePatches."""

from collections.abc import Sequence

from onnxscript import FLOAT, INT64
from onnxscript import opset20 as op

from camoquant.compiler.onnx.bodies.opset import define_function_body


@define_function_body
def compute_tap_coordinates(
    x: FLOAT, offsets: FLOAT, axis: INT64, kernel_shape: INT64, strides: INT64, pads: INT64, dilations: INT64
) -> FLOAT:
    """Return GridSample's coordinates in `x` along the spatial `axis`, as [batch, *output size, *kernel shape, 1].

    `offsets` has the same shape with a last extent of 2. The other parameters are the op's attributes.
    """
    starts = op.Range(0, op.Gather(op.Shape(offsets), axis + 1), 1) * op.Gather(strides, axis) - op.Gather(pads, axis)
    taps = op.Range(0, op.Gather(kernel_shape, axis), 1) * op.Gather(dilations, axis)
    axis_list = op.Reshape(axis, [1])
    start_shape = op.Concat(axis_list * 2 - 1, 1 - axis_list * 2, [1, 1, 1], axis=0)
    tap_shape = op.Concat(axis_list * 2 - 1, 1 - axis_list * 2, [1], axis=0)
    positions = op.Cast(op.Reshape(starts, start_shape) + op.Reshape(taps, tap_shape), to=FLOAT.dtype)
    extent = op.Cast(op.Gather(op.Shape(x), axis + 1), to=FLOAT.dtype)
    return ((positions + op.Gather(offsets, axis_list, axis=5)) * 2.0 + 1.0) / extent - 1.0


@define_function_body
def DeformablePatches(
    x: FLOAT,
    tap_offsets: FLOAT,
    kernel_shape: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
) -> FLOAT:
    """Compute `ir.ops.deformable.deformable_patches`, with the same parameters."""
    offset_shape = op.Concat([0, 0, 0], op.Constant(value_ints=kernel_shape), [2], axis=0)
    offsets = op.Reshape(op.Cast(tap_offsets, to=FLOAT.dtype), offset_shape)
    rows = compute_tap_coordinates(x, offsets, op.Constant(value_int=0), kernel_shape, strides, pads, dilations)
    columns = compute_tap_coordinates(x, offsets, op.Constant(value_int=1), kernel_shape, strides, pads, dilations)
    grid = op.Reshape(op.Concat(columns, rows, axis=5), [0, 0, -1, 2])
    feature_map = op.Transpose(op.Cast(x, to=FLOAT.dtype), perm=[0, 3, 1, 2])
    # The zero is NaN for an offset that is not finite, for which GridSample's result is unspecified.
    zeros = op.ReduceSum(grid * 0.0, [3])
    samples = op.Transpose(op.GridSample(feature_map, grid), perm=[0, 2, 3, 1]) + zeros
    return op.Reshape(samples, op.Concat(op.Shape(tap_offsets, end=3), [-1], axis=0))
