"""The tolerances of the parity checks, with their rationale."""

from dataclasses import dataclass

from camoquant._utils.options import Precision
from camoquant.ir.ops.rounding_ties import FLOAT32_TOLERANCE

FLOAT16_UNIT_ROUNDOFF = 2.0**-11
FLOAT16_MIN_SUBNORMAL = 2.0**-24


@dataclass(frozen=True)
class Tolerances:
    """The tolerances that depend on the precision of the float operators."""

    min_identical_code_fraction: float
    """The minimum fraction of codes that equal the simulation's. Every other code must be a rounding tie."""
    matmul_rtol: float
    """The relative tolerance of each output element of a matmul on identical codes."""
    underflow_atol: float
    """The absolute tolerance for results that underflow."""
    float_subgraph_rtol: float
    """The tolerance of the float subgraph between two quantized layers, relative to the tensor's norm."""
    noise_std: float
    """The standard deviation of the relative noise that measures the simulation's sensitivity to rounding."""


TOLERANCES: dict[Precision, Tolerances] = {
    "fp32": Tolerances(0.999, FLOAT32_TOLERANCE, 0.0, 10 * FLOAT32_TOLERANCE, 1e-6),
    # With 11-bit inputs, up to 18 in 2,048 groups have a multiplier exactly on a tie. A matmul rounds twice:
    # its bias and its result. A float subgraph is allowed 32 roundings, because softmax amplifies them.
    "fp16": Tolerances(
        0.99, 2 * FLOAT16_UNIT_ROUNDOFF, FLOAT16_MIN_SUBNORMAL, 32 * FLOAT16_UNIT_ROUNDOFF, FLOAT16_UNIT_ROUNDOFF
    ),
}

MIN_IDENTICAL_OUTPUT_CODE_FRACTION = 0.9
"""`min_identical_code_fraction` for an output quantizer. A tie in the node's input quantizer moves a whole row of the
matmul's result, and a runtime may omit that result's rounding to FP16."""

MAX_NOISE_DISTANCE_RATIO = 1.5
"""The maximum ratio of a runtime's distance from the simulation to the noisy simulation's distance."""

STANDARD_ERROR_MULTIPLIER = 2
"""The number of standard errors of the mean noise distance that are added to the distance limit."""

FLOAT_OUTPUT_STANDARD_ERROR_MULTIPLIER = 5
"""The same for an output that is not a mask. It may have one element, whose distance varies far more between runs."""

MIN_NOISY_RUN_COUNT = 32
"""The minimum number of noisy inferences. With fewer images, each image runs with several noise samples."""

MIN_DISTANCE_TOLERANCE = 0.5 / 255
"""Half a gray level of a saved mask. A smaller mean distance always passes."""

FLOAT_OUTPUT_ROUNDING_COUNT = 8
"""The number of roundings of a float output that always pass too. The noise omits those after the last quantizer."""

CONFIDENCE_LEVEL = 0.999
MIN_METRIC_TOLERANCE = 0.001
"""One unit in the third decimal, the precision of published metrics."""

UNCOMPARED_METRIC_NAMES = frozenset({"iou", "dice"})
"""Each compared metric adds a chance of a false failure, and these only threshold the mask that the others score."""
