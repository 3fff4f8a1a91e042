"""The `quantize` command: post-training quantization of a float model into a calibrated directory."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from camoquant._utils import process_group
from camoquant._utils.errors import ModelError, SettingError
from camoquant._utils.files import require_disk_space
from camoquant._utils.progress import log
from camoquant.api.calibration_check import (
    check_calibration,
    describe_collapse,
    hold_out_samples,
    read_probe_batch,
    split_samples,
)
from camoquant.api.calibration_data import open_calibration_data
from camoquant.api.reuse import reuse_calibration
from camoquant.data.samples import Sample
from camoquant.frontend.capture.capture import capture_graph
from camoquant.frontend.capture.passes.transposed_convs import convert_transposed_convs
from camoquant.frontend.capture.verification import verify_capture
from camoquant.frontend.float_model import FloatModel
from camoquant.frontend.models import load_model
from camoquant.ir.analysis.tensorrt_limits import require_tensorrt_support
from camoquant.ir.graph import Graph
from camoquant.quantization.bit_widths import is_layer_quantized
from camoquant.quantization.calibration_inputs import CalibrationInputs
from camoquant.quantization.config import FLOAT_PRECISION, BitWidths, MethodConfig
from camoquant.quantization.quantization_points import prepare_graph_for_quantization
from camoquant.quantization.recipe_file import split_options
from camoquant.quantization.report import CalibrationSummary
from camoquant.quantization.transfer.report import ReuseReport
from camoquant.quantization.transfer.weights import compute_weight_fingerprints
from camoquant.serialization.calibrated_directory import (
    CACHE_DIRECTORY_NAME,
    CalibratedModel,
    lock_calibrated_directory,
    prepare_calibrated_directory,
    save_calibrated_directory,
)
from camoquant.tasks.file_checks import check_files
from camoquant.validation.exportability import check_exportability


class CalibrationResult(NamedTuple):
    """The results of a calibration that are needed besides the calibrated directory."""

    report: CalibrationSummary
    reference_graph: Graph
    """The captured float graph, with the same layer names as the calibrated graph."""
    captured_graph: Graph
    """The float graph with the model's own transposed convolutions, for float baselines."""


def quantize(
    model: str | Path | nn.Module,
    calib: str | Path | Iterable[Any] | None = None,
    output: str | Path | None = None,
    *,
    reuse: str | Path | None = None,
    calib_masks: str | Path | None = None,
    distributed: bool = False,
    **options: Any,
) -> CalibrationSummary | ReuseReport:
    """Quantize a float model on calibration images, and write a self-contained calibrated directory.

    Args:
        model: A zoo name, `file.py:callable`, `package.module:callable`, a `.pt2` file or a `torch.nn.Module`. A module
            is copied and never modified.
        calib: A directory of images or .npz files, whose train split is used if it has splits; or an iterable of
            tensors, tuples or dicts that are ready for the model, such as a DataLoader. Labels are optional.
        output: The calibrated directory to write. Required.
        reuse: A calibrated directory of the same model, whose calibration is applied at `size` instead of `calib`.
            Its method and processing options carry over, and only `size` and `fit` may differ.
        calib_masks: The directory of the masks, if it is separate from `calib`. Requires options with which the
            method uses masks.
        distributed: Whether to shard the images across the processes of torchrun. Every process must make this call.
        **options: The keys of `ModelOptions`, such as `weights`; `method` and the fields of its config class, such as
            `bits`; and `recipe`, a TOML file that sets any of those. None selects an option's default.

    Returns:
        The calibration report of the selected method, including the agreement of the quantized and float masks.
        With `reuse`, a `ReuseReport`.

    Raises:
        SettingError: An option is invalid, does not apply to the method, or contradicts `reuse`.
        DataError: An image, a mask or the calibration directory is invalid.
        ModelError: The model cannot be loaded, captured or exported, or its quantized masks collapse and
            `allow_collapse` is not set, or it does not have the layers and weights that `reuse` was calibrated from.
        ArtifactError: `output` is not writable, or contains files that are not a calibration result, or `reuse`
            is not a valid calibrated directory.
    """
    if output is None:
        raise SettingError("output is required: pass the calibrated directory to write.")
    if (calib is None) == (reuse is None):
        raise SettingError(
            "Pass either --calib, with the calibration data, or --reuse, with a calibrated directory of the same "
            f"model. {'Neither was' if calib is None else 'Both were'} given."
        )
    if reuse is not None:
        if calib_masks is not None or distributed:
            raise SettingError("--reuse reads no data, so --calib-masks and torchrun (distributed) do not apply.")
        with lock_calibrated_directory(Path(output)):
            return reuse_calibration(model, Path(reuse), Path(output), options)
    assert calib is not None
    with process_group.init_process_group(distributed), lock_calibrated_directory(Path(output)):
        config, model_options = split_options(options)
        calibration_data = open_calibration_data(calib, calib_masks, config)
        float_model = load_model(model, calibration_data.example, **model_options)
        with calibration_data.provide_samples(float_model) as samples:
            return run_calibration(float_model, samples, config, Path(output)).report


def run_calibration(
    float_model: FloatModel,
    available_samples: Sequence[Sample],
    config: MethodConfig,
    output: Path,
    *,
    needs_tensorrt: bool = False,
) -> CalibrationResult:
    """Capture, calibrate and save a model. The caller provides the process group and the lock on `output`.

    Args:
        float_model: The model, which is not modified.
        available_samples: The samples from which the calibration set and the held-out set are selected.
        config: The method and its options.
        output: The calibrated directory to write.
        needs_tensorrt: Whether a node that TensorRT cannot build raises ModelError instead of logging a warning.
    """
    available_samples, held_out_samples = hold_out_samples(
        available_samples, config.get_held_out_count(len(available_samples))
    )
    config = config.adjust_for_input_size(float_model.signature.image_size)
    split = split_samples(available_samples, config.images, held_out_samples)
    samples = split.calibration_samples
    if len(samples) < process_group.get_world_size():
        raise SettingError(
            f"There are {process_group.get_world_size()} processes, but only {len(samples)} calibration images."
        )
    check_files(
        [*samples, *(held_out_samples or split.held_out_samples)],
        float_model.processing,
        require_variation=True,
    )
    prepare_calibrated_directory(output)
    if float_model.processing.inputs:
        log.info("Signature: %s", float_model.signature)
    log.info("Capturing the model")
    captured_graph = capture_graph(float_model)
    graph = convert_transposed_convs(captured_graph, partial(is_layer_quantized, config))
    verify_capture(float_model, graph, read_probe_batch(samples, float_model.processing))
    float_graph = graph.copy()
    require_disk_space(output, _estimate_min_disk_bytes(graph, len(samples), config))
    try:
        require_tensorrt_support(graph)
    except ModelError as error:
        if needs_tensorrt:
            raise
        log.warning("%s", error)
    check_exportability(graph)
    log.info("Calibrating on %d images", len(samples))
    if config.prepares_graph:
        prepare_graph_for_quantization(graph)
    reference_graph, weight_fingerprints = graph.copy(), compute_weight_fingerprints(graph)
    inputs = CalibrationInputs(float_model.processing, samples, held_out_samples, output, output / CACHE_DIRECTORY_NAME)
    report = config.load_handler()(graph, inputs, config)
    fidelity = process_group.run_on_rank_zero(
        lambda: check_calibration(float_graph, graph, float_model.processing, split)
    )
    calibrated_model = CalibratedModel(graph, float_model.processing, fidelity, weight_fingerprints)
    if fidelity.is_collapsed and not config.may_collapse:
        raise ModelError(describe_collapse(reference_graph, calibrated_model, split))
    report = report.model_copy(update={"weights_source": float_model.weights_source, "fidelity": fidelity})
    process_group.run_on_rank_zero(lambda: save_calibrated_directory(output, calibrated_model, report))
    return CalibrationResult(report, reference_graph, captured_graph)


def _estimate_min_disk_bytes(graph: Graph, image_count: int, config: MethodConfig) -> int:
    """Return a lower bound: every constant at the minimum bit width, plus the images that the method caches."""
    min_weight_bits = min(
        BitWidths.parse_string(bits).weight_bits
        for bits in (config.bits, *config.layers.values())
        if bits != FLOAT_PRECISION
    )
    weight_bytes = sum(tensor.numel() for tensor in graph.constants.values()) * min_weight_bits // 8
    bytes_per_sample = 4 * sum(spec.element_count for spec in graph.signature.inputs)
    return weight_bytes + (image_count * bytes_per_sample if config.caches_images else 0)
