"""Helpers that bound the difference that rounding ties cause between a runtime's codes and the simulated codes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from camoquant.ir.ops.quantization_parameters import QuantizationParameters
from camoquant.ir.schemas.constants import CODE_ALIGNMENT

FLOAT32_TOLERANCE = 1e-5
"""About 80 ULP, which covers a different summation order, fused multiply-adds and fast division."""


class TieTolerance(NamedTuple):
    """The permitted error of a quantizer's two outputs."""

    codes: Tensor
    """The maximum difference of each code. It is zero except at ties."""
    scale: Tensor | float = 0.0
    """The maximum relative error of each row's scale that the input error can cause."""


def compute_static_tie_tolerance(parameters: QuantizationParameters, values: Tensor, error: Tensor) -> TieTolerance:
    """Return the tie tolerance of a static quantizer.

    Args:
        parameters: The quantization parameters, broadcastable to `values`.
        values: The values to quantize.
        error: The bound on the absolute error of each of `values`.
    """
    level_error = (error + FLOAT32_TOLERANCE * parameters.range_min.abs()) * parameters.inverse_step_size
    code_tolerance = count_rounding_thresholds(
        parameters.compute_unrounded_levels(values),
        level_error,
        torch.zeros_like(parameters.quant_max),
        parameters.quant_max,
    )
    return TieTolerance(functional.pad(code_tolerance * parameters.multiplier, (0, -values.shape[-1] % CODE_ALIGNMENT)))


def count_rounding_thresholds(values: Tensor, error: Tensor, min_level: Any, max_level: Any) -> Tensor:
    """Return the number of rounding thresholds near each value.

    Args:
        values: The unrounded levels.
        error: The maximum distance from a value to a threshold that counts.
        min_level, max_level: The range to which the rounded levels are clamped.
    """
    return (values + error).round_().clamp_(min_level, max_level) - (values - error).round_().clamp_(
        min_level, max_level
    )
