"""Faster replacements for the two functions that ONNX Runtime's quantizers call for each channel of each weight.

The originals handle every data type and option, in about 0.2 ms per channel. The replacements give the same results for
symmetric INT8, and delegate all other cases.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
from onnx import TensorProto
from onnxruntime.quantization import qdq_quantizer, quant_utils
from onnxruntime.quantization.quant_utils import compute_data_quant_params, quantize_nparray

MIN_SCALE = float(np.finfo(np.float32).tiny)


@contextmanager
def use_fast_weight_quantization() -> Iterator[None]:
    """Replace ONNX Runtime's `compute_data_quant_params` and `quantize_nparray` within the context."""
    with (
        mock.patch.object(qdq_quantizer, "compute_data_quant_params", _compute_zero_point_and_scale),
        mock.patch.object(quant_utils, "compute_data_quant_params", _compute_zero_point_and_scale),
        mock.patch.object(quant_utils, "quantize_nparray", _quantize_values),
    ):
        yield


def _compute_zero_point_and_scale(
    values: np.ndarray, data_type: int, is_symmetric: bool, *args: Any, **kwargs: Any
) -> tuple[np.ndarray, np.ndarray]:
    has_options = any(option is not None and option is not False for option in (*args, *kwargs.values()))
    if data_type == TensorProto.INT8 and is_symmetric and values.dtype == np.float32 and not has_options:
        scale = float(np.abs(values).max(initial=0)) / 127
        if scale >= MIN_SCALE:
            return np.array(0, np.int8), np.array(scale, np.float32)
    return compute_data_quant_params(values, data_type, is_symmetric, *args, **kwargs)


def _quantize_values(
    data_type: int, values: np.ndarray, scale: np.ndarray, zero_point: np.ndarray, *args: Any, **kwargs: Any
) -> np.ndarray:
    if data_type != TensorProto.INT8 or values.dtype != np.float32 or args or kwargs:
        return quantize_nparray(data_type, values, scale, zero_point, *args, **kwargs)
    return np.minimum(np.maximum(np.rint(values / scale) + zero_point, -128), 127).astype(np.int8)
