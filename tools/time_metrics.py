"""Measure the CPU time and peak memory of `compute_image_scores` against pysodmetrics, on synthetic inputs."""

import time
import tracemalloc
import warnings
from collections.abc import Callable
from functools import partial

import click
import cv2
import numpy as np
import py_sod_metrics  # type: ignore[import-untyped]
from numpy.typing import NDArray
from py_sod_metrics.utils import prepare_data  # type: ignore[import-untyped]
from tables import print_header, print_row

from camoquant.tasks.metrics import Scores, compute_image_scores

IMAGE_SHAPES = {"small": (224, 224), "camo": (336, 448), "medium": (600, 800), "large": (3000, 4000)}
OBJECT_KINDS = ("small", "large", "scattered")
MIN_MEASUREMENT_SECONDS = 0.3
"""The minimum CPU time of one measurement. Faster calls are repeated."""

with warnings.catch_warnings(action="ignore"):  # The constructor emits a deprecation warning.
    F_MEASURE = py_sod_metrics.Fmeasure()


def compute_pysodmetrics_scores(prediction: NDArray[np.uint8], ground_truth: NDArray[np.uint8]) -> Scores:
    """Compute the metrics of `compute_image_scores` for `prediction` and `ground_truth`, normalizing them only once."""
    s_measure, weighted_f = py_sod_metrics.Smeasure(), py_sod_metrics.WeightedFmeasure()
    mae, e_measure = py_sod_metrics.MAE(), py_sod_metrics.Emeasure()
    normalized_masks = prepare_data(prediction, ground_truth)
    for measure in (s_measure, weighted_f, mae, e_measure):
        measure.step(*normalized_masks, normalize=False)
    *_, f_curve = F_MEASURE.cal_pr(*normalized_masks)
    return Scores(s_measure.sms[0], weighted_f.weighted_fms[0], mae.maes[0], e_measure.changeable_ems[0], f_curve)


def generate_masks(shape: tuple[int, int], object_kind: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return a shifted, noisy prediction and its ground truth.

    Args:
        shape: The height and width of both masks.
        object_kind: One of `OBJECT_KINDS`. "scattered" puts object boundaries in every tile.
    """
    height, width = shape
    generator = np.random.default_rng(0)
    ground_truth = np.zeros(shape, np.uint8)
    if object_kind == "scattered":
        noise = cv2.resize(generator.random((height // 16, width // 16), np.float32), (width, height))
        ground_truth[noise > 0.6] = 255
    else:
        radius_fraction = {"small": 0.06, "large": 0.45}[object_kind]
        ellipse_axes = int(width * radius_fraction), int(height * radius_fraction)
        cv2.ellipse(ground_truth, (width // 2, height // 2), ellipse_axes, 10, 0, 360, 255, cv2.FILLED)
    blurred_mask = cv2.blur(np.roll(ground_truth, 3, axis=1), (9, 9))
    return blurred_mask // 4 * 3 + generator.integers(0, 40, shape, np.uint8), ground_truth


def measure_seconds(function: Callable[[], Scores]) -> float:
    """Return the minimum process CPU time of one call of `function`."""
    durations: list[float] = []
    while sum(durations) < MIN_MEASUREMENT_SECONDS:
        start_time = time.process_time()
        function()
        durations.append(time.process_time() - start_time)
    return min(durations)


def measure_peak_bytes(function: Callable[[], Scores]) -> tuple[int, Scores]:
    """Return the peak memory and the result of `function`. OpenCV's and SciPy's scratch buffers are not counted."""
    tracemalloc.start()
    try:
        scores = function()
        return tracemalloc.get_traced_memory()[1], scores
    finally:
        tracemalloc.stop()


@click.command(help=__doc__)
@click.option("--size", "size_names", type=click.Choice(list(IMAGE_SHAPES)), multiple=True, default=list(IMAGE_SHAPES))
def main(size_names: tuple[str, ...]) -> None:
    cv2.setNumThreads(1)
    column_titles = "pysodmetrics ms", "camoquant ms", "Speedup", "pysodmetrics MB", "camoquant MB", "Memory ratio"
    print_header("Image", "Object", *column_titles, "Max difference")
    for height, width in map(IMAGE_SHAPES.__getitem__, size_names):
        for object_kind in OBJECT_KINDS:
            masks = generate_masks((height, width), object_kind)
            functions = partial(compute_pysodmetrics_scores, *masks), partial(compute_image_scores, *masks)
            baseline_seconds, camoquant_seconds = map(measure_seconds, functions)
            (baseline_bytes, expected), (peak_bytes, actual) = map(measure_peak_bytes, functions)
            print_row(
                f"{width}×{height}",
                object_kind,
                f"{baseline_seconds * 1e3:.1f}",
                f"{camoquant_seconds * 1e3:.1f}",
                f"{baseline_seconds / camoquant_seconds:.1f}×",
                f"{baseline_bytes / 1e6:.1f}",
                f"{peak_bytes / 1e6:.1f}",
                f"1/{baseline_bytes / peak_bytes:.1f}",
                f"{np.abs(np.hstack(actual) - np.hstack(expected)).max():.0e}",
            )


if __name__ == "__main__":
    main()
