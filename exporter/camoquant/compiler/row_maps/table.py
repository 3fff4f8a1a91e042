"""RowMap, the table of a GatherRows or ConcatRows op, and its construction from element indices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from camoquant.compiler.rewriter import GraphRewriter
from camoquant.compiler.row_maps.movement_ops import ZERO_INDEX
from camoquant.ir.schemas.constants import MAX_ROW_MAP_SOURCE_COUNT, ROW_MAP_SOURCE_STRIDE
from camoquant.ir.schemas.op_schema import OpSchema
from camoquant.ir.schemas.operators.row_maps import CONCAT_ROWS, GATHER_ROWS, SOURCE_OPERAND_NAMES

DROPS_ELEMENTS_KEY = "drops_elements"
"""The key in `node.meta` of a table that leaves an element of a source unread, and so can drop an overflow."""


@dataclass(frozen=True)
class RowMap:
    """The result of the movement ops `nodes`, as segments of `sources`."""

    nodes: Sequence[fx.Node]
    """In topological order. The last one is the result."""
    sources: Sequence[fx.Node]
    source_segment_counts: Sequence[int]
    """Per image."""
    entries: Tensor
    """The operand `row_map` for a period of one image, as [height, width, segments]."""
    segment_size: int

    @property
    def op(self) -> OpSchema:
        return GATHER_ROWS if len(self.sources) == 1 else CONCAT_ROWS

    @property
    def input_shape(self) -> list[int]:
        """The shape of the operand x."""
        return [-1, self.source_segment_counts[0], self.segment_size]

    @property
    def output_shape(self) -> list[int]:
        return [-1, *self.entries.shape[:2], self.entries.shape[2] * self.segment_size]

    @property
    def is_identity(self) -> bool:
        """Whether the result is a reshape of the only source."""
        return len(self.sources) == 1 and torch.equal(
            self.entries.flatten(), torch.arange(self.source_segment_counts[0], dtype=torch.int32)
        )

    @property
    def attributes(self) -> dict[str, Any]:
        *grid, segment_count = self.entries.shape
        attributes = {"grid": grid, "segments": segment_count, "segment_size": self.segment_size}
        _, strides = _find_period(self.entries.flatten(0, 1))
        if self.op is GATHER_ROWS:
            return attributes | {"period_stride": strides[0]}
        return attributes | {"source_count": len(self.sources), "period_strides": strides}

    def insert_operands(self, rewriter: GraphRewriter) -> dict[str, fx.Node]:
        """Insert the operands of `op` with `rewriter`, and return them by name."""
        sources = [
            rewriter.insert_reshape(source, [-1, segment_count, self.segment_size])
            for source, segment_count in zip(self.sources, self.source_segment_counts, strict=True)
        ]
        rows = self.entries.flatten(0, 1)
        table = rewriter.insert_constant(rows[: _find_period(rows)[0]])
        table.meta[DROPS_ELEMENTS_KEY] = len(rows[rows != ZERO_INDEX].unique()) < sum(self.source_segment_counts)
        if self.op is CONCAT_ROWS:
            sources += sources[:1] * (MAX_ROW_MAP_SOURCE_COUNT - len(sources))
        return dict(zip(SOURCE_OPERAND_NAMES, sources, strict=False)) | {"row_map": table}


def enumerate_source_elements(source_index: int, shape: torch.Size) -> Tensor:
    """Return the element indices of one image with `shape`, for the source at `source_index`."""
    start = source_index * ROW_MAP_SOURCE_STRIDE
    return torch.arange(start, start + shape.numel(), dtype=torch.int32).view(shape)


def find_segment_size(indices: Tensor, multiple: int) -> int:
    """Return the maximum divisor of `multiple` that splits the rows of `indices` into aligned source segments."""
    rows = indices.reshape(-1, indices.shape[-1])
    is_zero = rows == ZERO_INDEX
    is_discontinuous = (rows[:, 1:] - rows[:, :-1] != 1) | is_zero[:, :-1]
    is_discontinuous &= ~(is_zero[:, 1:] & is_zero[:, :-1])
    size = math.gcd(multiple, rows.shape[1], *(is_discontinuous.any(0).nonzero().flatten() + 1).tolist())
    starts = rows.reshape(-1, size)[:, 0]
    offsets = starts[starts != ZERO_INDEX] % ROW_MAP_SOURCE_STRIDE
    return math.gcd(size, *(offsets % size).bincount().nonzero().flatten().tolist())


def convert_to_entries(indices: Tensor, segment_size: int) -> Tensor:
    """Return the `RowMap.entries` for the element `indices` of one image, which consist of `segment_size` runs."""
    starts = indices[..., ::segment_size]
    offsets = starts % ROW_MAP_SOURCE_STRIDE
    entries = torch.where(starts == ZERO_INDEX, ZERO_INDEX, starts - offsets + offsets // segment_size)
    return entries.reshape(-1, *entries.shape[-2:])


def _find_period(rows: Tensor) -> tuple[int, list[int]]:
    """Return the minimum row count after which the entries `rows` repeat, and each source's stride per period.

    A concatenation of channels has a period of one row, so its table does not grow with the feature map.
    """
    row_count = len(rows)
    divisors = [divisor for divisor in range(1, math.isqrt(row_count) + 1) if row_count % divisor == 0]
    for period in sorted({*divisors, *(row_count // divisor for divisor in divisors)} - {row_count}):
        periods = rows.reshape(row_count // period, -1)
        first, second = periods[:2]
        is_read = first != ZERO_INDEX
        source_indices = first.clamp(min=0).long() // ROW_MAP_SOURCE_STRIDE
        strides = rows.new_zeros(MAX_ROW_MAP_SOURCE_COUNT)
        strides.scatter_reduce_(0, source_indices, (second - first) * is_read, "amax")
        steps = strides[source_indices] * is_read
        if (
            torch.equal(second - first, steps)
            and torch.equal(periods[-1] // ROW_MAP_SOURCE_STRIDE, first // ROW_MAP_SOURCE_STRIDE)
            and bool((periods.diff(dim=0) == steps).all())
        ):
            return period, strides.tolist()
    return row_count, [0] * MAX_ROW_MAP_SOURCE_COUNT
