"""Comparison of the deployed model with the float model: accuracy, layer errors, size and latency."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from camoquant._utils.errors import ModelError
from camoquant.backends.factory import create_float_runtime
from camoquant.backends.runtime import Runtime
from camoquant.benchmark.float_reference import create_float_reference_graph
from camoquant.benchmark.protocol import Timing
from camoquant.data.samples import Sample, select_evenly_spaced
from camoquant.frontend.capture.capture import capture_graph
from camoquant.frontend.capture.passes.transposed_convs import convert_calibrated_transposed_convs
from camoquant.frontend.float_model import FloatModel
from camoquant.ir.analysis.find_layers import find_layers
from camoquant.ir.graph import Graph
from camoquant.ir.ops import LOW_BIT_MATMUL_OPS, TOKEN_GROUP_QUANTIZE
from camoquant.quantization.quantization_points import prepare_graph_for_quantization
from camoquant.reporting.latency import measure_latencies
from camoquant.reporting.layer_effects import rank_layers
from camoquant.reporting.layers import compute_layer_statistics
from camoquant.reporting.render import ReportSections
from camoquant.reporting.worst_images import find_worst_cases
from camoquant.serialization.calibrated_directory import CalibratedModel
from camoquant.tasks.scoring import has_ground_truth
from camoquant.validation.evaluation import Evaluation, evaluate_runtime

STATISTICS_IMAGE_COUNT, MAX_UNLABELED_SAMPLE_COUNT = 4, 64


@dataclass(frozen=True)
class FloatReference:
    """The float model that a deployment is compared with."""

    model: FloatModel
    graph: Graph
    """The model's captured graph, whose layer names match the calibrated graph's."""
    captured_graph: Graph
    """The graph with the model's own transposed convolutions, for the float size and latency."""


@dataclass(frozen=True)
class FloatComparison:
    """The measurements in the HTML report. `skipped_measurements` explains each one that is missing."""

    float_bytes: int
    is_on_gpu: bool
    float_accuracy: Evaluation | None
    deployed_accuracy: Evaluation | None
    sections: ReportSections
    latency: list[Timing]
    skipped_measurements: list[str]


def capture_reference(model: FloatModel, calibrated_model: CalibratedModel) -> FloatReference:
    """Capture the graph of `model`. Raises ModelError if it lacks a layer of `calibrated_model`."""
    captured_graph = capture_graph(model)
    graph = convert_calibrated_transposed_convs(captured_graph, calibrated_model.graph)
    # auto and axisq name their layers in the node order of the prepared graph.
    if not any(calibrated_model.graph.find_calls(TOKEN_GROUP_QUANTIZE)):
        prepare_graph_for_quantization(graph)
    layer_names = {layer.name for layer in find_layers(graph)[0]}
    if missing_layers := [
        node.meta["layer"]
        for node in calibrated_model.graph.find_calls(*LOW_BIT_MATMUL_OPS)
        if node.meta["layer"] not in layer_names
    ]:
        raise ModelError(f"The float model is not the calibrated one: it has no layer {missing_layers[0]!r}.")
    return FloatReference(model, graph, captured_graph)


def compare_with_float_model(
    reference: FloatReference | None,
    calibrated_model: CalibratedModel,
    deployed_runtime: Runtime,
    samples: Sequence[Sample],
    *,
    parity_passed: bool,
) -> FloatComparison:
    """Measure the deployed model and the float model. A measurement that fails is listed as skipped.

    Args:
        reference: The float model. With None, size and latency are those of a graph with the same shapes.
        calibrated_model: The model that was deployed.
        deployed_runtime: The runtime that executes the deployed model.
        samples: The evaluation samples. Accuracy needs their masks or, if the task has no labels, `reference`.
        parity_passed: Whether the parity checks passed.

    Raises:
        ModelError: Evaluation fails although `parity_passed` is true, so that no check has reported the fault.
    """
    float_graph = reference.graph if reference else None
    float_runtime = create_float_runtime(reference.model) if reference else None
    image_paths = [sample.path for sample in select_evenly_spaced(samples, STATISTICS_IMAGE_COUNT)]
    layer_statistics = compute_layer_statistics(float_graph, calibrated_model, image_paths)
    task, skipped_measurements = deployed_runtime.task, []
    lacks_labels = task.has_labels and not samples[0].mask
    accuracy, worst_cases, layer_effects, latency = None, [], [], []
    try:
        if float_runtime or has_ground_truth(task, samples):
            # If labels are missing, the scores only select the worst images.
            scored_samples = select_evenly_spaced(samples, MAX_UNLABELED_SAMPLE_COUNT) if lacks_labels else samples
            evaluation = evaluate_runtime(deployed_runtime, scored_samples, float_runtime)
            worst_cases = find_worst_cases(evaluation, scored_samples, deployed_runtime, float_runtime)
            accuracy = None if lacks_labels else evaluation
    except ModelError as error:
        if parity_passed:
            raise
        skipped_measurements.append(f"Accuracy was not measured, and no image is shown: {error}")
    try:
        layer_effects = rank_layers(float_graph, calibrated_model, image_paths)
    except ModelError as error:
        skipped_measurements.append(str(error))
    baseline_graph = reference.captured_graph if reference else create_float_reference_graph(calibrated_model.graph)
    is_on_gpu = deployed_runtime.device == "cuda" and torch.cuda.is_available()
    try:
        # The user's module may not support a GPU or FP16, so on a GPU the captured graph is timed.
        latency = measure_latencies(
            reference.model if reference and not is_on_gpu else baseline_graph, deployed_runtime, is_on_gpu
        )
    except ModelError as error:
        skipped_measurements.append(str(error))
    omissions = {
        "Accuracy was not measured: there are no masks.": lacks_labels,
        "Accuracy was not compared with the float model: specify that model with --against. "
        "The float size and latency are those of a network with the same shapes.": reference is None,
        "The float model on the GPU: this PyTorch has no CUDA.": deployed_runtime.device == "cuda" and not is_on_gpu,
        "torch.compile and TensorRT in FP16. The bench command times these baselines.": is_on_gpu,
        "FP16, and other tools in INT8. The bench command times these baselines.": not is_on_gpu,
    }
    return FloatComparison(
        float_bytes=sum(tensor.nbytes for tensor in baseline_graph.constants.values()),
        is_on_gpu=is_on_gpu,
        float_accuracy=accuracy.against if accuracy else None,
        deployed_accuracy=Evaluation(runtime=accuracy.runtime, metrics=accuracy.metrics) if accuracy else None,
        sections=ReportSections(
            worst_cases, layer_statistics, len(image_paths), layer_effects, len(image_paths), reference is not None
        ),
        latency=latency,
        skipped_measurements=skipped_measurements + [omission for omission, applies in omissions.items() if applies],
    )
