"""The function body of Interpolate."""

from collections.abc import Sequence

from onnxscript import FLOAT, INT64
from onnxscript import opset20 as op

from camoquant.compiler.onnx.bodies.opset import define_function_body


@define_function_body
def compute_samples(input_size: INT64, output_size: INT64, step: FLOAT, offset: FLOAT) -> tuple[INT64, INT64, FLOAT]:
    """Return the lower indices, the upper indices and the upper weights along one axis.

    Output index i of `output_size` samples the coordinate (i + `offset`) · `step` − `offset`, below `input_size`.
    """
    max_coordinate = op.Cast(input_size - 1, to=FLOAT.dtype)
    output_indices = op.Cast(op.Range(0, output_size, 1), to=FLOAT.dtype)
    coordinates = op.Min(op.Relu((output_indices + offset) * step - offset), max_coordinate)
    lower_coordinates = op.Floor(coordinates)
    upper_indices = op.Cast(op.Min(lower_coordinates + 1.0, max_coordinate), to=INT64.dtype)
    return op.Cast(lower_coordinates, to=INT64.dtype), upper_indices, coordinates - lower_coordinates


@define_function_body
def Interpolate(x: FLOAT, size: Sequence[int], row_step: float, column_step: float, align_corners: int) -> FLOAT:
    """Compute `ir.ops.interpolate.interpolate`, with the same parameters."""
    offset = 0.5 - 0.5 * op.Cast(align_corners, to=FLOAT.dtype)
    top, bottom, row_weights = compute_samples(op.Gather(op.Shape(x), 1), op.Gather(size, 0), row_step, offset)
    left, right, column_weights = compute_samples(op.Gather(op.Shape(x), 2), op.Gather(size, 1), column_step, offset)
    values = op.Cast(x, to=FLOAT.dtype)
    right_weights = op.Unsqueeze(column_weights, [1])
    rows = op.Gather(values, left, axis=2) * (1.0 - right_weights) + op.Gather(values, right, axis=2) * right_weights
    bottom_weights = op.Unsqueeze(row_weights, [1, 2])
    return op.Gather(rows, top, axis=1) * (1.0 - bottom_weights) + op.Gather(rows, bottom, axis=1) * bottom_weights
