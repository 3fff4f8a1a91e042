"""The orthonormal 2-D DCT-II over the tiles of channels-last feature maps. Band (u, v) has index u · width + v."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

MAX_TILE_EXTENT = 16
"""The kernels keep one row or column of a tile in registers."""


def build_dct_basis(tile_size: Sequence[int], bands: Tensor | None = None) -> Tensor:
    """Return the basis, [bands, tokens per tile], for the (height, width) `tile_size`. `bands=None` selects all."""
    basis = torch.kron(*map(_build_dct_matrix, tile_size)).float()
    return basis if bands is None else basis.to(bands.device)[bands.long()]


def apply_dct(feature_map: Tensor, basis: Tensor, tile_size: Sequence[int]) -> Tensor:
    """Return the DCT coefficients of each tile, as [feature maps, tile rows, tile columns, bands, channels].

    Args:
        feature_map: Shape [feature maps, height, width, channels].
        basis: The result of `build_dct_basis`.
        tile_size: The (height, width) of a tile.
    """
    tiles = feature_map.unflatten(2, (-1, tile_size[1])).unflatten(1, (-1, tile_size[0])).transpose(2, 3).flatten(3, 4)
    return _transform_tiles(basis, tiles)


def apply_inverse_dct(coefficients: Tensor, basis: Tensor, tile_size: Sequence[int]) -> Tensor:
    """Invert `apply_dct`, and return [feature maps, height, width, channels].

    Args:
        coefficients: Shape [feature maps, tile rows, tile columns, bands, channels].
        basis: The result of `build_dct_basis`. Bands that it omits are treated as zero.
        tile_size: The (height, width) of a tile.
    """
    return (
        _transform_tiles(basis.T, coefficients)
        .unflatten(3, tuple(tile_size))
        .transpose(2, 3)
        .flatten(3, 4)
        .flatten(1, 2)
    )


def _transform_tiles(matrix: Tensor, tiles: Tensor) -> Tensor:
    # With implicit broadcasting, matmul would transpose and copy the tiles.
    return matrix.expand(*tiles.shape[:3], -1, -1) @ tiles


def _build_dct_matrix(extent: int) -> Tensor:
    indices = torch.arange(extent, dtype=torch.float64)
    cosines = torch.cos(math.pi / extent * indices[:, None] * (indices + 0.5)) * math.sqrt(2 / extent)
    cosines[0] /= math.sqrt(2)
    return cosines
