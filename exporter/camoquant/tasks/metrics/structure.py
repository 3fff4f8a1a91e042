"""Sα, the structure measure (Fan et al., ICCV 2017), with α = 0.5."""

import math

import numpy as np
from numpy.typing import NDArray

from camoquant.tasks.metrics.histograms import BACKGROUND, EPSILON, FOREGROUND, JointHistogram


def compute_s_alpha(histogram: JointHistogram) -> float:
    """Return the mean of the object-aware and region-aware similarities, computed from `histogram`.

    A foreground whose centroid is in the last row or column leaves quadrants empty. Empty quadrants have weight 0 here.
    pysodmetrics returns NaN instead, which would propagate to the dataset's mean.
    """
    counts, probabilities = histogram.counts, histogram.probabilities
    pixel_count = counts.sum()
    agreements = np.stack([1 - probabilities, probabilities])
    if not counts.any(axis=1).all():
        return float((counts * agreements).sum() / pixel_count)

    object_sum = sum(
        counts[label].sum() * _compute_object_similarity(counts[label], agreements[label])
        for label in (BACKGROUND, FOREGROUND)
    )
    region_sum = sum(
        quadrant_counts.sum() * _compute_ssim(quadrant_counts, probabilities, quadrant.shape)
        for quadrant, quadrant_counts in zip(histogram.quadrants, histogram.quadrant_counts, strict=True)
        if 0 not in quadrant.shape
    )
    return max(float((object_sum + region_sum) / (2 * pixel_count)), 0.0)


def _compute_object_similarity(counts: NDArray[np.int64], values: NDArray[np.float64]) -> float:
    """Return 1 if all counted `values` are 1, and less for a lower mean or a higher standard deviation."""
    pixel_count = counts.sum()
    mean = float(counts @ values / pixel_count)
    variance = counts @ (values - mean) ** 2 / max(int(pixel_count) - 1, 1)
    return 2 * mean / (1 + mean**2 + math.sqrt(variance) + EPSILON)


def _compute_ssim(counts: NDArray[np.int64], probabilities: NDArray[np.float64], shape: tuple[int, int]) -> float:
    """Return the structural similarity of one quadrant's prediction and mask."""
    level_counts = counts.sum(axis=0)
    pixel_count, foreground_count = level_counts.sum(), counts[FOREGROUND].sum()
    if foreground_count in (0, pixel_count):
        # The covariance is 0. The similarity is 0/0, defined as 1, if the prediction's variance is 0 too.
        values = probabilities[level_counts > 0]
        return float(len(values) == 1 and _has_exact_mean(values[0], shape))

    prediction_mean, mask_mean = level_counts @ probabilities / pixel_count, foreground_count / pixel_count
    deviations = probabilities - prediction_mean
    covariance = counts[FOREGROUND] @ deviations / (pixel_count - 1)
    variance_sum = (level_counts @ deviations**2 + foreground_count * (1 - mask_mean)) / (pixel_count - 1)
    denominator = (prediction_mean**2 + mask_mean**2) * variance_sum + EPSILON
    return 4 * prediction_mean * mask_mean * covariance / denominator


def _has_exact_mean(value: float, shape: tuple[int, int]) -> bool:
    """Return whether NumPy's mean of an image crop of `shape`, filled with `value`, has no rounding error.

    Otherwise pysodmetrics finds a variance near 1e-33, and scores the quadrant 0 instead of 1. A broadcast row is
    summed in the same order as a crop of a row-major image, without the crop's memory.
    """
    return value in (0, 1) or bool(np.broadcast_to(np.full(shape[1], value), shape).mean() == value)
