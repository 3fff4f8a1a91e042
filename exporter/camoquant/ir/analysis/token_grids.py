"""Inference of feature map and window sizes from the image positions of a tensor's tokens."""

import torch
from torch import Tensor

POSITION_RESOLUTION = 2**14
"""Positions that differ by at most 1 / POSITION_RESOLUTION are treated as equal."""


def infer_grid_size(positions: Tensor) -> tuple[int, int] | None:
    """Return the number of distinct image rows and columns in `positions`, or None if all positions are NaN."""
    # Broadcast axes have stride 0 and only repeat positions.
    unexpanded_positions = positions[tuple(slice(None) if stride else slice(1) for stride in positions.stride())]
    valid_positions = unexpanded_positions[~unexpanded_positions.isnan()]
    if not len(valid_positions):
        return None
    return _compute_dense_ranks(valid_positions.real)[1], _compute_dense_ranks(valid_positions.imag)[1]


def infer_token_grid(positions: Tensor) -> tuple[int, int] | str:
    """Return the (height, width) of the consecutive feature maps or windows in `positions`, or why there are none.

    Neighbors in a feature map must be neighbors in the image. They may wrap around, as in a shifted window.
    """
    if undefined_count := int(positions.isnan().sum()):
        return (
            f"{undefined_count} of its {len(positions)} tokens have no position in the image (class or padding tokens)"
        )
    (rows, row_count), (columns, column_count) = (
        _compute_dense_ranks(positions.real),
        _compute_dense_ranks(positions.imag),
    )
    width = _count_leading_matches(rows == rows[0])
    height = _count_leading_matches(columns[::width] == columns[0])
    if len(positions) % (height * width) == 0 and (width > 1 or column_count == 1):
        rows, columns = rows.view(-1, height, width), columns.view(-1, height, width)
        expected_rows = (rows[:, :1, :1] + torch.arange(height)[:, None]) % row_count
        expected_columns = (columns[:, :1, :1] + torch.arange(width)) % column_count
        if (rows == expected_rows).all() and (columns == expected_columns).all():
            return height, width
    return "its tokens do not run row by row through maps or windows"


def _compute_dense_ranks(coordinates: Tensor) -> tuple[Tensor, int]:
    """Return the rank of each of `coordinates` among the distinct values, and the number of distinct values."""
    unique_values, inverse_indices = coordinates.unique(return_inverse=True)
    ranks = (unique_values.diff(prepend=unique_values[:1]) > 1 / POSITION_RESOLUTION).cumsum(0)
    return ranks[inverse_indices], int(ranks[-1]) + 1


def _count_leading_matches(matches: Tensor) -> int:
    return int(matches.long().cumprod(0).sum())
