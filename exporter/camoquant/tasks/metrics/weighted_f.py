"""The weighted F-measure (Margolin et al., CVPR 2014), with β = 1.

The definition uses a full-image distance transform with indices, but both of its uses are local:

- A foreground error is replaced by the Gaussian mean of the errors around it, if that is lower. A background pixel
  contributes the error of its nearest foreground pixel, which matters only within the Gaussian's radius.
- A background error is weighted by 2 − 0.5^(distance / 5), which converges to 2.

So both are computed in tiles with a halo, and only near the foreground. Errors are in gray levels until summed.
"""

import math

import cv2
import numpy as np
from numpy.typing import NDArray

from camoquant.tasks.metrics.histograms import BACKGROUND, EPSILON, FOREGROUND, JointHistogram
from camoquant.tasks.metrics.tiles import Box, find_bounding_box

_GAUSSIAN_RADIUS = 3
_GAUSSIAN_KERNEL = cv2.getGaussianKernel(2 * _GAUSSIAN_RADIUS + 1, 5, cv2.CV_64F)
_SEARCH_RADIUS = math.isqrt(2 * _GAUSSIAN_RADIUS**2)
"""The maximum row or column offset from a pixel under the Gaussian kernel to its nearest foreground pixel."""

_MAX_DISTANCE = 128
"""From this distance on the weight is taken as 2. The relative error is below 1e-8."""
_DISCOUNTS = 0.5 ** (np.sqrt(np.arange(_MAX_DISTANCE**2 + 1)) / 5)
"""2 minus the weight, indexed by squared distance. It is 0 for the foreground and at `_MAX_DISTANCE`."""
_DISCOUNTS[[0, -1]] = 0

_FOREGROUND_TILE_SHAPE = 112, 256
_DISTANCE_TILE_SHAPE = 1024, 1024
"""With the halo, squared coordinates must stay below 2²⁴, because OpenCV computes distances in float32."""
_STRIP_PIXEL_COUNT = 16384


def compute_weighted_f(prediction: NDArray[np.uint8], mask: NDArray[np.uint8], histogram: JointHistogram) -> float:
    """Return the harmonic mean of weighted precision and weighted recall, or 0 if `mask` has no foreground.

    Args:
        prediction: The predicted gray levels, [height, width].
        mask: The binarized ground truth, 0 or 1, of the same shape.
        histogram: The result of `build_histogram(prediction, mask)`.
    """
    foreground_count = histogram.counts[FOREGROUND].sum()
    if not foreground_count:
        return 0.0
    bounding_box = find_bounding_box(mask)
    level_range = histogram.max_level - histogram.min_level

    false_negatives = _sum_foreground_errors(prediction, mask, bounding_box, histogram.max_level) / level_range
    discount = _sum_background_discounts(prediction, mask, bounding_box, histogram.min_level) / level_range
    false_positives = 2 * histogram.counts[BACKGROUND] @ histogram.probabilities - discount
    true_positives = max(foreground_count - false_negatives, 0)

    recall = true_positives / foreground_count
    precision = true_positives / (true_positives + false_positives + EPSILON)
    return float(2 * precision * recall / (precision + recall + EPSILON))


def _sum_foreground_errors(
    prediction: NDArray[np.uint8], mask: NDArray[np.uint8], bounding_box: Box, max_level: int
) -> float:
    """Sum, over the foreground, the minimum of the error and its Gaussian mean."""
    image_box = Box(0, 0, *mask.shape)
    error_sum = 0.0
    for tile in bounding_box.split_tiles(*_FOREGROUND_TILE_SHAPE):
        if not mask[tile.slices].any():
            continue
        window = tile.add_margin(_GAUSSIAN_RADIUS + _SEARCH_RADIUS, image_box)
        pixel_errors = np.uint8(max_level) - prediction[window.slices]
        if not mask[window.slices].all():
            pixel_errors = _propagate_nearest_values(pixel_errors, mask[window.slices])
        error_sum += _sum_smoothed_errors(pixel_errors, tile.translate_origin(window), mask[tile.slices])
    return error_sum


def _sum_smoothed_errors(pixel_errors: NDArray[np.uint8], tile: Box, tile_mask: NDArray[np.uint8]) -> float:
    smoothed_errors = cv2.sepFilter2D(
        pixel_errors, cv2.CV_64F, _GAUSSIAN_KERNEL, _GAUSSIAN_KERNEL, borderType=cv2.BORDER_CONSTANT
    )
    smoothed_errors = smoothed_errors[tile.slices]
    # Errors are not negative, so the minimum with 0 also masks out the background.
    return float(np.minimum(smoothed_errors, pixel_errors[tile.slices] * tile_mask, out=smoothed_errors).sum())


def _propagate_nearest_values(values: NDArray[np.uint8], mask: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return the value of each pixel's nearest foreground pixel within `_SEARCH_RADIUS` rows and columns.

    Ties go to the lowest column, then the lowest row, as in SciPy's distance transform. Each candidate has a sort key:

        bit 24: is background | 23..16: squared distance | 15..12: column offset | 11..8: row offset | 7..0: value

    The key is a sum of a row term and a column term, so its minimum is separable: one pass along each axis.
    """
    height, width = values.shape
    radius = _SEARCH_RADIUS
    background_key = 1 << 24
    row_stride = width + 2 * radius
    padded_keys = np.full((height + 2 * radius, row_stride), background_key, np.int32)
    np.copyto(padded_keys[radius:-radius, radius:-radius], values, where=mask.view(np.bool_))

    keys = padded_keys.ravel()
    del padded_keys  # The first pass releases the buffer.
    for stride, offset_shift in ((row_stride, 8), (1, 12)):
        candidate_count = len(keys) - 2 * radius * stride
        minima, candidates = np.full(len(keys), background_key, np.int32), np.empty(candidate_count, np.int32)
        for index in range(2 * radius + 1):
            penalty = (index - radius) ** 2 << 16 | index << offset_shift
            np.add(keys[index * stride : index * stride + candidate_count], penalty, out=candidates)
            np.minimum(minima[:candidate_count], candidates, out=minima[:candidate_count])
        keys = minima
    return keys.reshape(-1, row_stride)[:height, :width].astype(np.uint8)


def _sum_background_discounts(
    prediction: NDArray[np.uint8], mask: NDArray[np.uint8], bounding_box: Box, min_level: int
) -> float:
    """Sum, over the background, the error times its entry of `_DISCOUNTS`."""
    region = bounding_box.add_margin(_MAX_DISTANCE, Box(0, 0, *mask.shape))
    return sum(
        _sum_tile_discounts(prediction, mask, tile, tile.add_margin(_MAX_DISTANCE, region), min_level)
        for tile in region.split_tiles(*_DISTANCE_TILE_SHAPE)
    )


def _sum_tile_discounts(
    prediction: NDArray[np.uint8], mask: NDArray[np.uint8], tile: Box, window: Box, min_level: int
) -> float:
    if mask[tile.slices].all() or not mask[window.slices].any():
        return 0.0
    distances = cv2.distanceTransform(mask[window.slices] ^ 1, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    discount_sum = 0.0
    tile_width = tile.shape[1]
    for strip in tile.split_tiles(max(_STRIP_PIXEL_COUNT // tile_width, 1), tile_width):
        # Rounding recovers the integer squared distance, so the result does not depend on OpenCV's float32 errors.
        squared_distances = np.square(distances[strip.translate_origin(window).slices])
        discounts = _DISCOUNTS.take(np.rint(squared_distances, out=squared_distances).astype(np.intp), mode="clip")
        discounts *= prediction[strip.slices] - np.uint8(min_level)
        discount_sum += float(discounts.sum())
    return discount_sum
