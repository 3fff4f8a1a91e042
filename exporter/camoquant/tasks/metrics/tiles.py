"""Rectangular regions of an image, which bound the size of temporary arrays."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray


class Box(NamedTuple):
    """Rows `top:bottom` and columns `left:right`."""

    top: int
    left: int
    bottom: int
    right: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    @property
    def slices(self) -> tuple[slice, slice]:
        return np.s_[self.top : self.bottom, self.left : self.right]

    def add_margin(self, margin: int, bounds: "Box") -> "Box":
        """Return the box with `margin` more pixels on each side, clipped to `bounds`."""
        return Box(
            max(self.top - margin, bounds.top),
            max(self.left - margin, bounds.left),
            min(self.bottom + margin, bounds.bottom),
            min(self.right + margin, bounds.right),
        )

    def translate_origin(self, crop_box: "Box") -> "Box":
        """Return the box in the coordinates of an array that was cropped to `crop_box`."""
        return Box(
            self.top - crop_box.top, self.left - crop_box.left, self.bottom - crop_box.top, self.right - crop_box.left
        )

    def split_tiles(self, max_height: int, max_width: int) -> Iterator["Box"]:
        """Yield a partition of the box into tiles of at most `max_height` by `max_width` pixels, in row-major order."""
        for top in range(self.top, self.bottom, max_height):
            for left in range(self.left, self.right, max_width):
                yield Box(top, left, min(top + max_height, self.bottom), min(left + max_width, self.right))


def find_bounding_box(mask: NDArray[np.uint8]) -> Box:
    """Return the smallest box that contains the nonzero pixels of `mask`."""
    left, top, width, height = cv2.boundingRect(mask)
    return Box(top, left, top + height, left + width)
