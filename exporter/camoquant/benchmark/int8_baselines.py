"""ONNX Runtime's and OpenVINO's INT8 quantizers, each with the settings that were fastest on the published models."""

import importlib
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onnxruntime import quantization

from camoquant._utils.storage.temporary import create_scratch_directory
from camoquant.benchmark.onnxruntime_calibration import measure_ranges, use_consumer_index
from camoquant.benchmark.onnxruntime_weights import use_fast_weight_quantization
from camoquant.data.arrays import Arrays

STATIC_INT8_OP_TYPES = ["MatMul", "Gemm", "Conv"]


def quantize_static_int8(source_path: Path, output_path: Path, batches: Iterable[Arrays]) -> None:
    """Quantize only the matmuls, with unsigned activations. The defaults are slower on a transformer.

    Args:
        source_path: The FP32 ONNX file.
        output_path: The quantized ONNX file to write.
        batches: The calibration batches, each with the inputs by name.
    """
    with (
        create_scratch_directory() as scratch_directory,
        _suppress_root_logging(),
        use_consumer_index(),
        use_fast_weight_quantization(),
    ):
        ranges_path = scratch_directory / "ranges.json"
        quantization.save_tensors_data(measure_ranges(source_path, STATIC_INT8_OP_TYPES, batches), ranges_path)
        quantization.quantize_static(
            source_path,
            output_path,
            calibration_cache_path=ranges_path,
            op_types_to_quantize=STATIC_INT8_OP_TYPES,
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )


def quantize_dynamic_int8(source_path: Path, output_path: Path, _batches: Iterable[Arrays]) -> None:
    """Quantize the linear layers dynamically, as ONNX Runtime's documentation recommends for transformers.

    Args:
        source_path: The FP32 ONNX file.
        output_path: The quantized ONNX file to write.
        _batches: Unused. It matches the signature of `quantize_static_int8`.
    """
    with _suppress_root_logging(), use_fast_weight_quantization():
        quantization.quantize_dynamic(source_path, output_path, op_types_to_quantize=["MatMul"], per_channel=True)


def import_openvino() -> Any:
    """Import and return the optional package openvino, with its telemetry disabled."""
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")  # Otherwise the import sends telemetry to Intel.
    return importlib.import_module("openvino")


def quantize_openvino_int8(source_path: Path, output_path: Path, batches: Iterable[Arrays]) -> None:
    """Quantize with NNCF, without its bias correction, which does not affect the latency.

    Args:
        source_path: The FP32 ONNX file.
        output_path: The OpenVINO `.xml` file to write. The weights are written beside it.
        batches: The calibration batches, each with the inputs by name.
    """
    openvino, nncf, feeds = import_openvino(), importlib.import_module("nncf"), list(batches)
    nncf.set_log_level(logging.ERROR)
    model = nncf.quantize(
        openvino.Core().read_model(source_path),
        nncf.Dataset(feeds),
        subset_size=len(feeds),
        advanced_parameters=nncf.AdvancedQuantizationParameters(disable_bias_correction=True),
    )
    openvino.save_model(model, output_path, compress_to_fp16=False)


@contextmanager
def _suppress_root_logging() -> Iterator[None]:
    """Attach a null handler to the root logger, so that the quantizer's log calls do not install a default one."""
    logging.root.addHandler(null_handler := logging.NullHandler())
    try:
        yield
    finally:
        logging.root.removeHandler(null_handler)
