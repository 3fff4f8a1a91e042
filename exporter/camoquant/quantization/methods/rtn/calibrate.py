"""Calibration for `rtn`: tdq's passes with a fixed activation scale and nearest rounding, and the same report."""

from torch import Tensor

from camoquant.ir.graph import Graph
from camoquant.ir.layers import Layer
from camoquant.ir.ops.token_groups import TokenGroupQuantizer
from camoquant.quantization.calibration_inputs import CalibrationInputs
from camoquant.quantization.methods.rtn.config import RtnConfig
from camoquant.quantization.methods.tdq.calibrate import calibrate_token_groups
from camoquant.quantization.methods.tdq.candidates import set_fixed_scale
from camoquant.quantization.methods.tdq.config import TdqConfig
from camoquant.quantization.methods.tdq.report import CalibrationReport
from camoquant.quantization.statistics import InputStatistics
from camoquant.quantization.weight_rounding import WeightGrid, compute_min_max_grid

TDQ_DEFAULTS = TdqConfig()
"""Provides the group size and τ, which define the diagnostics."""


def calibrate_rtn(graph: Graph, inputs: CalibrationInputs, config: RtnConfig) -> CalibrationReport:
    """Quantize a graph with `rtn`.

    Args:
        graph: The float graph, which is modified in place.
        inputs: The calibration samples.
        config: The method's options.
    """
    return calibrate_token_groups(graph, inputs, config, _build_static_quantizer, _round_to_nearest, TDQ_DEFAULTS.tau)


def _build_static_quantizer(layer: Layer, bit_width: int, max_abs_value: float) -> list[TokenGroupQuantizer]:
    quantizer = TokenGroupQuantizer(layer.weight.shape[2], bit_width, TDQ_DEFAULTS.group, max_multiplier=1)
    return [set_fixed_scale(quantizer, max_abs_value)]


def _round_to_nearest(weight: Tensor, bit_width: int, _statistics: InputStatistics) -> tuple[WeightGrid, Tensor]:
    grid = compute_min_max_grid(weight, bit_width)
    return grid, grid.quantize_weight(weight)
