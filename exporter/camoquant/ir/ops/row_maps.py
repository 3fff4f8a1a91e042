"""Reference definitions of the ops that move rows within each image. Parameters have the stored names."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from camoquant.ir.ops.definition import BoundInputs, OpDefinition, get_input_bound, register_definition
from camoquant.ir.schemas.constants import ROW_MAP_SOURCE_STRIDE
from camoquant.ir.schemas.operators.row_maps import CONCAT_ROWS, GATHER_ROWS, SOURCE_OPERAND_NAMES


def _gather_segments(
    sources: Sequence[Tensor], row_map: Tensor, grid: Sequence[int], period_strides: Sequence[int]
) -> Tensor:
    """Return the rows that `row_map` selects from `sources`, as [batch, *grid, channels]."""
    entries = row_map.long().clamp(min=0)
    source_indices = entries // ROW_MAP_SOURCE_STRIDE
    starts = entries.new_tensor([0, *accumulate(source.shape[1] for source in sources)])[source_indices]
    periods = torch.arange(grid[0] * grid[1] // len(row_map), device=entries.device)[:, None, None]
    indices = starts + entries % ROW_MAP_SOURCE_STRIDE + periods * entries.new_tensor(period_strides)[source_indices]
    segments = torch.cat([*sources, torch.zeros_like(sources[0][:, :1])], 1)
    indices = torch.where(row_map < 0, segments.shape[1] - 1, indices)
    return segments.index_select(1, indices.flatten()).unflatten(1, (*grid, row_map.shape[1])).flatten(3)


def gather_rows(
    x: Tensor, row_map: Tensor, *, grid: Sequence[int], segments: int, segment_size: int, period_stride: int
) -> Tensor:
    """Build each row of a feature map from segments of the same image.

    Args:
        x: Shape [batch, segment count, `segment_size`].
        row_map: The index of each segment of the first period, or -1 for zeros. Shape [rows per period, `segments`].
        grid: The height and width of the result.
        segments: The segment count of a result row.
        segment_size: The channel count of a segment.
        period_stride: The increase of an index from one period to the next.
    """
    return _gather_segments([x], row_map, grid, [period_stride])


def _propagate_gather_magnitudes(magnitude: Tensor, x: Tensor, row_map: Tensor, **attributes: Any) -> Tensor:
    return gather_rows(magnitude, row_map, **attributes)


register_definition(GATHER_ROWS, OpDefinition(gather_rows, get_input_bound, _propagate_gather_magnitudes))


def concat_rows(
    x: Tensor,
    source1: Tensor,
    source2: Tensor,
    source3: Tensor,
    source4: Tensor,
    source5: Tensor,
    row_map: Tensor,
    *,
    grid: Sequence[int],
    segments: int,
    segment_size: int,
    source_count: int,
    period_strides: Sequence[int],
) -> Tensor:
    """Compute `gather_rows` on the first `source_count` sources, each with its own element of `period_strides`.

    An entry of `row_map` includes `ROW_MAP_SOURCE_STRIDE` times the index of its source.
    """
    sources = (x, source1, source2, source3, source4, source5)
    return _gather_segments(sources[:source_count], row_map, grid, period_strides)


def _compute_concat_bound(inputs: BoundInputs) -> float:
    return max(inputs.operand_bounds[name] for name in SOURCE_OPERAND_NAMES)


def _propagate_concat_magnitudes(magnitude: Tensor, *operands: Tensor, **attributes: Any) -> Tensor:
    """ConcatRows is the first op of its node, so the magnitudes are those of its operands."""
    return concat_rows(*operands, **attributes).float().abs()


register_definition(CONCAT_ROWS, OpDefinition(concat_rows, _compute_concat_bound, _propagate_concat_magnitudes))
