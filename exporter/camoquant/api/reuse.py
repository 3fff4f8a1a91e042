"""`quantize --reuse`: a stored calibration at another input size, without calibration data."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from camoquant._utils.errors import CamoquantError, ModelError, SettingError
from camoquant._utils.progress import log
from camoquant.api.reuse_options import resolve_reuse_options
from camoquant.data.processing import Processing
from camoquant.data.synthetic import generate_synthetic_samples
from camoquant.frontend.capture.capture import capture_graph
from camoquant.frontend.capture.passes.transposed_convs import convert_calibrated_transposed_convs
from camoquant.frontend.capture.verification import verify_capture
from camoquant.frontend.float_model import FloatModel, Outputs
from camoquant.frontend.models import load_reference_model
from camoquant.frontend.models.interface import add_signature
from camoquant.ir.analysis.tensorrt_limits import require_tensorrt_support
from camoquant.ir.example_inputs import create_random_inputs
from camoquant.ir.graph import Inputs
from camoquant.quantization.bit_count import compute_effective_bits
from camoquant.quantization.methods.registry import METHOD_CONFIGS
from camoquant.quantization.quantization_points import prepare_graph_for_quantization
from camoquant.quantization.transfer.calibration import create_weights_error, transfer_calibration
from camoquant.quantization.transfer.ranges import transfer_ranges
from camoquant.quantization.transfer.report import ReuseReport, StoredReport, format_size
from camoquant.quantization.transfer.weights import find_changed_constant
from camoquant.serialization.calibrated_directory import (
    CalibratedModel,
    load_calibrated_directory,
    prepare_calibrated_directory,
    save_calibrated_directory,
)
from camoquant.tasks import create_task
from camoquant.tasks.fidelity import Fidelity

CHECK_SAMPLE_COUNT = 2


def reuse_calibration(
    model: str | Path | nn.Module, directory: Path, output: Path, options: Mapping[str, Any]
) -> ReuseReport:
    """Capture a model at a new size, and apply a stored calibration. The caller holds the lock on `output`.

    Args:
        model: As in `quantize`.
        directory: The calibrated directory to read.
        output: The calibrated directory to write.
        options: The keywords of `quantize`.
    """
    stored_model, stored_report = load_calibrated_directory(directory), StoredReport.read_directory(directory)
    if output.exists() and output.samefile(directory):
        raise SettingError(f"The output {output} is the --reuse directory, whose calibration would be lost.")
    processing, model_options = resolve_reuse_options(options, stored_report.recipe, stored_model.processing)
    prepare_calibrated_directory(output)
    size, inputs = processing.signature.image_size, _create_check_inputs(processing)
    float_model, float_outputs = _load_model(model, processing, model_options, inputs)
    processing = float_model.processing
    _require_stored_outputs(processing, stored_model.processing)

    log.info("Capturing the model at %s", format_size(size))
    float_graph = convert_calibrated_transposed_convs(capture_graph(float_model), stored_model.graph)
    graph = float_graph.copy()
    if METHOD_CONFIGS[stored_report.recipe.method].prepares_graph:
        prepare_graph_for_quantization(graph)
    transfer = transfer_calibration(stored_model, graph, float_model.weights_source)
    changed_constant = find_changed_constant(stored_model.graph, float_graph)
    if changed_constant and not _is_change_caused_by_size(model, model_options, stored_model, size):
        raise create_weights_error(changed_constant, float_model.weights_source)

    log.info("Checking the result")
    verify_capture(float_model, float_graph, inputs)
    try:
        require_tensorrt_support(float_graph)
    except ModelError as error:
        log.warning("%s", error)
    outputs = transfer_ranges(stored_model.graph, _create_check_inputs(stored_model.processing), graph, inputs)
    report = ReuseReport(
        recipe=stored_report.recipe,
        images=stored_report.images,
        effective_bits=compute_effective_bits(graph),
        coverage=transfer.coverage,
        weights_source=float_model.weights_source,
        size=size,
        signature=str(processing.signature) if processing.inputs else None,
        calibration_size=stored_report.calibration_size or stored_model.processing.signature.image_size,
        calibration_fidelity=stored_report.calibration_fidelity or stored_model.fidelity,
        layer_count=transfer.layer_count,
        weight_check="fingerprint" if transfer.weight_fingerprints else "similarity",
        padded_layers=transfer.padded_layers,
        check_inputs="synthetic images" if processing.size else "random inputs",
        check_fidelity=_compare_outputs(processing, float_outputs, outputs),
    )
    save_calibrated_directory(output, CalibratedModel(graph, processing, None, transfer.weight_fingerprints), report)
    return report


def _create_check_inputs(processing: Processing) -> Inputs:
    """Return synthetic images or, for a model that takes only arrays, random values that are valid for a logarithm."""
    if processing.size is None:
        return [
            tensor.abs() if tensor.is_floating_point() else tensor
            for tensor in create_random_inputs(processing.signature, CHECK_SAMPLE_COUNT)
        ]
    images = [image for image, _ in generate_synthetic_samples(CHECK_SAMPLE_COUNT, seed=0)]
    return [torch.from_numpy(processing.preprocess_images(images))]


def _load_model(
    model: str | Path | nn.Module, processing: Processing, model_options: Mapping[str, Any], inputs: Inputs
) -> tuple[FloatModel, Outputs]:
    """Return the float model with `processing` and the output shapes at its size, and the outputs for `inputs`."""
    float_model = load_reference_model(model, processing, **model_options)
    outputs = float_model.run_per_sample(inputs)
    float_model.processing = add_signature(float_model, outputs)
    return float_model, outputs


def _require_stored_outputs(processing: Processing, stored_processing: Processing) -> None:
    actual, expected = (
        [(spec.name, len(spec.shape)) for spec in signature.outputs]
        for signature in (processing.signature, stored_processing.signature)
    )
    if actual != expected:
        raise ModelError(
            f"The model has the signature {processing.signature}, but the calibration has "
            f"{stored_processing.signature}. Pass the same --select as for the calibration."
        )


def _is_change_caused_by_size(
    model: str | Path | nn.Module,
    model_options: Mapping[str, Any],
    stored_model: CalibratedModel,
    size: tuple[int, int],
) -> bool:
    """Return whether the model has the stored constants at the stored size, so that they differ only with `size`."""
    if size == stored_model.processing.signature.image_size:
        return False
    log.info("A constant differs, so the model is also captured at the calibrated size")
    try:
        graph = capture_graph(load_reference_model(model, stored_model.processing, **model_options))
    except CamoquantError as error:  # The model was built for the new size only.
        log.info("%s", error)
        return False
    graph = convert_calibrated_transposed_convs(graph, stored_model.graph)
    return find_changed_constant(stored_model.graph, graph) is None


def _compare_outputs(processing: Processing, float_outputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Fidelity:
    task = create_task(processing)
    expected_samples, actual_samples = (
        list(zip(*(batch.numpy() for batch in batches), strict=True)) for batches in (float_outputs, outputs)
    )
    expected, actual = (
        list(map(task.normalize_outputs, samples, expected_samples)) for samples in (expected_samples, actual_samples)
    )
    return Fidelity.compare_outputs(expected, actual, is_held_out=True, task=processing.task)
