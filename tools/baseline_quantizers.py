"""ONNX Runtime's quantizers as baselines, applied to the float model's ONNX file with the same calibration images."""

from pathlib import Path

import onnx
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from camoquant.benchmark.int8_baselines import quantize_dynamic_int8, quantize_static_int8


def quantize_weights_int4(input_path: Path, output_path: Path, _calibration_batches: object) -> None:
    """Quantize the weights of Linear layers to 4 bits in blocks of 32. Activations and convolutions stay in float.

    Args:
        input_path: The float ONNX file.
        output_path: The quantized ONNX file to write.
        _calibration_batches: Unused, because weight-only quantization needs no calibration.
    """
    quantizer = MatMulNBitsQuantizer(onnx.load(input_path), block_size=32)
    quantizer.process()
    quantizer.model.save_model_to_file(str(output_path))


BASELINE_QUANTIZERS = {
    "ORT static INT8": quantize_static_int8,
    "ORT dynamic INT8": quantize_dynamic_int8,
    "ORT 4-bit weights": quantize_weights_int4,
}
