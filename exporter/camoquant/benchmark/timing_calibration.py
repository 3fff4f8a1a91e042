"""Calibration on one synthetic image, which gives a model that is valid only for timing."""

from functools import partial
from pathlib import Path

from camoquant._utils.storage.temporary import create_scratch_directory
from camoquant.data.batches import read_batches
from camoquant.data.samples import Sample, find_images
from camoquant.data.synthetic import write_synthetic_samples
from camoquant.frontend.capture.passes.transposed_convs import convert_transposed_convs
from camoquant.frontend.capture.verification import verify_capture
from camoquant.frontend.float_model import FloatModel
from camoquant.ir.analysis.ranges import record_range
from camoquant.ir.example_inputs import convert_to_tensors
from camoquant.ir.graph import Graph
from camoquant.quantization.bit_widths import is_layer_quantized
from camoquant.quantization.calibration_inputs import CalibrationInputs
from camoquant.quantization.config import MethodConfig
from camoquant.quantization.quantization_points import prepare_graph_for_quantization
from camoquant.serialization.calibrated_directory import (
    CalibratedModel,
    prepare_calibrated_directory,
    save_calibrated_directory,
)


def calibrate_for_timing(
    float_model: FloatModel, captured_graph: Graph, config: MethodConfig, output_directory: Path
) -> None:
    """Calibrate a model without `quantize`'s trial export and accuracy check.

    Args:
        float_model: A model that takes one RGB image.
        captured_graph: The graph of `float_model`. It is not modified.
        config: The method and its options.
        output_directory: The calibrated directory to write.
    """
    processing, config = float_model.processing, config.adjust_for_input_size(float_model.signature.image_size)
    prepare_calibrated_directory(output_directory)
    with create_scratch_directory() as scratch_directory:
        write_synthetic_samples(scratch_directory / "samples", 1, seed=0)
        [image_path] = find_images(scratch_directory / "samples")
        [batch] = read_batches([image_path], processing, "Reading")
        inputs = convert_to_tensors(batch.inputs)
        graph = convert_transposed_convs(captured_graph, partial(is_layer_quantized, config))
        verify_capture(float_model, graph, inputs)
        if config.prepares_graph:
            prepare_graph_for_quantization(graph)
        calibration_inputs = CalibrationInputs(
            processing, [Sample(image_path, None)], [], scratch_directory, scratch_directory / "cache"
        )
        report = config.load_handler()(graph, calibration_inputs, config)
    graph.compute_outputs(inputs, record_range)
    save_calibrated_directory(output_directory, CalibratedModel(graph, processing), report)
