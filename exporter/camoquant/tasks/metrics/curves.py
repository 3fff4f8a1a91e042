"""The E-measure (Fan et al., IJCAI 2018) and the F-measure, at each threshold from 255 down to 0."""

import numpy as np
from numpy.typing import NDArray

from camoquant.tasks.metrics.histograms import BACKGROUND, EPSILON, FOREGROUND, LEVEL_COUNT, JointHistogram

_BETA_SQUARED = 0.3


def count_positives(histogram: JointHistogram) -> NDArray[np.float64]:
    """Count the pixels of `histogram` at or above each threshold, indexed by class and by 255 − threshold."""
    indices = 255 - (histogram.probabilities * 255).astype(np.intp)
    return np.cumsum([np.bincount(indices, counts, LEVEL_COUNT) for counts in histogram.counts], axis=1, dtype=float)


def compute_f_curve(positive_counts: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the weighted harmonic mean of precision and recall at each threshold, or 0 without a true positive.

    `positive_counts` is the result of `count_positives`.
    """
    true_positives, foreground_count = positive_counts[FOREGROUND], positive_counts[FOREGROUND, -1]
    denominator = _BETA_SQUARED * foreground_count + positive_counts.sum(axis=0)
    return (1 + _BETA_SQUARED) * true_positives / np.maximum(denominator, 1)


def compute_e_curve(positive_counts: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the enhanced alignment at each threshold, summed over the pixels and divided by the pixel count minus 1.

    `positive_counts` is the result of `count_positives`.
    """
    class_counts = positive_counts[:, -1]
    pixel_count = class_counts.sum()
    # Indexed by predicted class, true class and threshold. All pixels of one entry have the same alignment.
    confusion_counts = np.stack([class_counts[:, None] - positive_counts, positive_counts])
    if class_counts.all():
        labels = np.array([BACKGROUND, FOREGROUND])
        prediction_bias = labels[:, None, None] - positive_counts.sum(axis=0) / pixel_count
        mask_bias = labels[:, None] - class_counts[FOREGROUND] / pixel_count
        alignment = 2 * prediction_bias * mask_bias / (prediction_bias**2 + mask_bias**2 + EPSILON)
        alignment_sum = (confusion_counts * ((1 + alignment) / 2) ** 2).sum(axis=(0, 1))
    else:
        alignment_sum = confusion_counts.trace()  # With one true class, the measure counts the correct pixels.
    return alignment_sum / (pixel_count - 1 + EPSILON)
