"""The function bodies of the ops in ir/ops/row_maps.py, which documents their operands and attributes."""

from collections.abc import Sequence

from onnxscript import FLOAT, INT32, INT64
from onnxscript import opset20 as op

from camoquant.compiler.onnx.bodies.opset import define_function_body
from camoquant.ir.schemas.constants import MAX_ROW_MAP_SOURCE_COUNT, ROW_MAP_SOURCE_STRIDE


@define_function_body
def gather_segments(x: FLOAT, row_map: INT32, starts: INT64, strides: INT64, grid: INT64) -> FLOAT:
    """Gather the segments of `x` at `starts` + period * `strides`, or zeros where `row_map` is negative."""
    period_count = op.ReduceProd(grid, keepdims=0) / op.Gather(op.Shape(row_map), 0)
    indices = starts + op.Reshape(op.Range(0, period_count, 1), [-1, 1, 1]) * strides
    is_zero = op.Cast(row_map, to=INT64.dtype) < 0
    segments = op.Cast(op.Gather(x, op.Where(is_zero, 0, indices), axis=1), to=FLOAT.dtype)
    channel_count = op.Shape(row_map, start=1) * op.Shape(x, start=2)
    return op.Reshape(op.Where(op.Unsqueeze(is_zero, [2]), 0.0, segments), op.Concat([0], grid, channel_count, axis=0))


@define_function_body
def GatherRows(
    x: FLOAT, row_map: INT32, grid: Sequence[int], segments: int, segment_size: int, period_stride: int
) -> FLOAT:
    """Compute `ir.ops.row_maps.gather_rows`, with the same parameters."""
    return gather_segments(x, row_map, op.Cast(row_map, to=INT64.dtype), period_stride, grid)


@define_function_body
def ConcatRows(
    x: FLOAT,
    source1: FLOAT,
    source2: FLOAT,
    source3: FLOAT,
    source4: FLOAT,
    source5: FLOAT,
    row_map: INT32,
    grid: Sequence[int],
    segments: int,
    segment_size: int,
    source_count: int,
    period_strides: Sequence[int],
) -> FLOAT:
    """Compute `ir.ops.row_maps.concat_rows`, with the same parameters. One segment of an unused source is copied."""
    operand_segment_counts = op.Concat(
        op.Shape(x, start=1, end=2),
        op.Shape(source1, start=1, end=2),
        op.Shape(source2, start=1, end=2),
        op.Shape(source3, start=1, end=2),
        op.Shape(source4, start=1, end=2),
        op.Shape(source5, start=1, end=2),
        axis=0,
    )
    positions = op.Range(0, MAX_ROW_MAP_SOURCE_COUNT, 1)
    segment_counts = op.Where(positions < source_count, operand_segment_counts, 1)
    all_segments = op.Concat(
        x,
        source1,
        op.Slice(source2, [0], op.Gather(segment_counts, [2]), [1]),
        op.Slice(source3, [0], op.Gather(segment_counts, [3]), [1]),
        op.Slice(source4, [0], op.Gather(segment_counts, [4]), [1]),
        op.Slice(source5, [0], op.Gather(segment_counts, [5]), [1]),
        axis=1,
    )
    source_starts = op.ReduceSum(op.Where(positions < op.Unsqueeze(positions, [1]), segment_counts, 0), [1], keepdims=0)
    entries = op.Max(op.Cast(row_map, to=INT64.dtype), 0)
    source_indices = entries / ROW_MAP_SOURCE_STRIDE
    starts = entries - source_indices * ROW_MAP_SOURCE_STRIDE + op.Gather(source_starts, source_indices)
    return gather_segments(all_segments, row_map, starts, op.Gather(period_strides, source_indices), grid)
