"""Random attributes and tables of GatherRows and ConcatRows, for `fused_op_cases`."""

import torch

from camoquant.ir.schemas.constants import MAX_ROW_MAP_SOURCE_COUNT, ROW_MAP_SOURCE_STRIDE
from camoquant.ir.schemas.operators.row_maps import CONCAT_ROWS, SOURCE_OPERAND_NAMES
from camoquant.ir.schemas.shapes import LEADING_AXES

FIRST_PERIOD_SEGMENT_COUNT = 7
"""The number of segments of each source that the first period can select."""


def sample_row_map_values(fused_op, generator, output_shape, segments_per_row, segment_size):
    """Return the attributes and dimensions of the row map of `fused_op` by name, if it has one.

    Args:
        fused_op: Any fused op.
        generator: The source of random numbers.
        output_shape: (batch_size, height, width) of the map's result.
        segments_per_row: The attribute `segments`.
        segment_size: The attribute of that name.
    """
    if "row_map" not in fused_op.operand_names:
        return {}
    batch_size, height, width = output_shape
    period_count = generator.choice([1, height, height])
    strides = [generator.randint(0, 5) for _ in SOURCE_OPERAND_NAMES]
    segment_counts = [FIRST_PERIOD_SEGMENT_COUNT + (period_count - 1) * stride for stride in strides]
    return {
        "grid": [height, width],
        "segments": segments_per_row,
        "segment_size": segment_size,
        "period_row_count": height * width // period_count,
        "period_stride": strides[0],
        "period_strides": strides,
        "source_count": generator.randint(2, MAX_ROW_MAP_SOURCE_COUNT) if fused_op.has_any_op(CONCAT_ROWS) else 1,
        LEADING_AXES: (batch_size, segment_counts[0]),
    } | {f"{name}_segment_count": count for name, count in zip(SOURCE_OPERAND_NAMES, segment_counts, strict=True)}


def generate_row_map(values):
    """Return a table for the result `values` of `sample_row_map_values`. It selects both zeros and source elements."""
    shape = values["period_row_count"], values["segments"]
    entries = torch.randint(FIRST_PERIOD_SEGMENT_COUNT, shape)
    entries += ROW_MAP_SOURCE_STRIDE * torch.randint(values["source_count"], shape)
    entries.view(-1)[1::5] = -1
    return entries.int()
