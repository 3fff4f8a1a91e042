"""Input validation, normalization, and the histograms from which all metrics except weighted F are computed."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from camoquant.tasks.metrics.tiles import Box

EPSILON = float(np.finfo(np.float64).eps)
"""Added to denominators, as in the metrics' reference implementations."""

LEVEL_COUNT = 256
BACKGROUND, FOREGROUND = 0, 1

_MAX_BACKGROUND_LEVEL = 128
_TILE_EXTENT = 4096
"""`cv2.calcHist` returns float32 counts, which are exact up to 4096² = 2²⁴."""


class JointHistogram(NamedTuple):
    """Pixel counts by ground-truth class and predicted gray level, in the four quadrants that Sα compares."""

    quadrants: list[Box]
    quadrant_counts: NDArray[np.int64]
    """Indexed by quadrant, class and gray level."""
    counts: NDArray[np.int64]
    """The pixel counts of the full image, indexed by class and gray level."""
    min_level: int
    max_level: int
    """The gray levels that are normalized to 0 and 1. A constant prediction is not stretched, so it has 0 and 255."""
    probabilities: NDArray[np.float64]
    """The normalized value of each gray level."""


def validate_maps(prediction: NDArray[np.uint8], ground_truth: NDArray[np.uint8]) -> None:
    """Raise `TypeError` or `ValueError` unless `prediction` and `ground_truth` are nonempty 2D uint8 of one shape."""
    for name, array in (("prediction", prediction), ("ground_truth", ground_truth)):
        if array.dtype != np.uint8:
            raise TypeError(f"{name}.dtype={array.dtype} must be uint8.")
        if array.ndim != 2 or not array.size:
            raise ValueError(f"{name}.shape={array.shape} must have two nonzero dimensions.")
    if prediction.shape != ground_truth.shape:
        raise ValueError(f"prediction.shape={prediction.shape} must equal ground_truth.shape={ground_truth.shape}.")


def binarize_ground_truth(ground_truth: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return the class of each pixel of `ground_truth`: `BACKGROUND` or `FOREGROUND`."""
    return np.greater(ground_truth, _MAX_BACKGROUND_LEVEL, order="C").view(np.uint8)


def build_histogram(prediction: NDArray[np.uint8], mask: NDArray[np.uint8]) -> JointHistogram:
    """Build the joint histogram of the gray levels in `prediction` and the classes in the binarized `mask`."""
    quadrants = _split_at_centroid(mask)
    quadrant_counts = np.zeros((len(quadrants), 2, LEVEL_COUNT), np.int64)
    for counts, quadrant in zip(quadrant_counts, quadrants, strict=True):
        for tile in quadrant.split_tiles(_TILE_EXTENT, _TILE_EXTENT):
            channels = [mask[tile.slices], prediction[tile.slices]]
            counts += cv2.calcHist(channels, [0, 1], None, [2, LEVEL_COUNT], [0, 2, 0, LEVEL_COUNT]).astype(np.int64)

    counts = quadrant_counts.sum(axis=0)
    levels = np.flatnonzero(counts.any(axis=0))
    min_level, max_level = (int(levels[0]), int(levels[-1])) if len(levels) > 1 else (0, 255)
    # Divide by 255 before the min-max stretch: the rounding errors decide which thresholds a level reaches.
    scaled_levels = np.arange(LEVEL_COUNT) / 255
    probabilities = (
        (scaled_levels - scaled_levels[min_level]) / (scaled_levels[max_level] - scaled_levels[min_level])
    ).clip(0, 1)
    return JointHistogram(quadrants, quadrant_counts, counts, min_level, max_level, probabilities)


def _split_at_centroid(mask: NDArray[np.uint8]) -> list[Box]:
    """Return four quadrants. The top left one includes the foreground's centroid, so the others may be empty."""
    height, width = mask.shape
    row, column = (_find_centroid(cv2.reduce(mask, axis, cv2.REDUCE_SUM, dtype=cv2.CV_32S)) + 1 for axis in (1, 0))
    return [
        Box(top, left, bottom, right)
        for top, bottom in ((0, row), (row, height))
        for left, right in ((0, column), (column, width))
    ]


def _find_centroid(counts: np.ndarray) -> int:
    """Return the mean index weighted by `counts`, rounded half to even, or 0 if all `counts` are 0."""
    return round(int(counts.ravel() @ np.arange(counts.size)) / max(int(counts.sum()), 1))
