"""The comparison of a captured graph's output with the output that the model gives for each image separately."""

from torch import Tensor

RELATIVE_TOLERANCE = 1e-3
"""The maximum RMS error, as a fraction of the output's standard deviation."""


def compute_rms(values: Tensor) -> float:
    """Return the root mean square of `values`."""
    return values.double().square().mean().sqrt().item()


def compute_rms_tolerance(expected: Tensor, rounding_error: float) -> float:
    """Return the maximum RMS difference from `expected` at which an output is considered equal.

    Args:
        expected: The model's output.
        rounding_error: The error that is added to `RELATIVE_TOLERANCE`, as a fraction of the RMS of `expected`.
    """
    return RELATIVE_TOLERANCE * compute_rms(expected - expected.mean()) + rounding_error * compute_rms(expected)
