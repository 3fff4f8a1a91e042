"""The `deploy` command: every stage from calibration to the HTML report, committed as one result."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from camoquant._utils.errors import SettingError
from camoquant._utils.files import prepare_output, write_files
from camoquant._utils.options import (
    BuildMode,
    DeployTarget,
    Device,
    ModelOptions,
    Precision,
    format_option_flag,
    require_choice,
)
from camoquant._utils.progress import log
from camoquant.api.against import load_against_model
from camoquant.api.calibration_data import open_calibration_data
from camoquant.api.deploy_inputs import hash_calibrated_directory, hash_calibration_inputs, hash_samples, hash_values
from camoquant.api.deploy_stages import DeploySettings, DeploySource, StageResults, relocate_deployment, run_stages
from camoquant.api.deploy_target import get_engine_skip_reason
from camoquant.api.deployment import Deployment
from camoquant.api.quantize import run_calibration
from camoquant.backends.factory import is_artifact
from camoquant.backends.onnxruntime.runner import choose_device
from camoquant.backends.tensorrt.target import choose_target
from camoquant.data.samples import find_samples
from camoquant.frontend.float_model import FloatModel
from camoquant.frontend.models import load_model
from camoquant.ir.analysis.tensorrt_limits import require_tensorrt_support
from camoquant.quantization.recipe_file import split_options
from camoquant.reporting.comparison import FloatReference, capture_reference
from camoquant.reporting.render import render_html_report
from camoquant.serialization.calibrated_directory import (
    MANIFEST_FILENAME,
    CalibratedModel,
    link_stage_cache,
    load_calibrated_directory,
)
from camoquant.serialization.report_file import ResultMetadata, append_result_metadata
from camoquant.serialization.result_set import StagedResult, check_existing_result, get_result_paths, stage_result
from camoquant.tasks.file_checks import check_files


def deploy(
    model: str | Path | nn.Module,
    calib: str | Path | Iterable[Any] | None = None,
    data: str | Path | None = None,
    output: str | Path = ".",
    *,
    calib_masks: str | Path | None = None,
    masks: str | Path | None = None,
    against: str | Path | nn.Module | None = None,
    name: str | None = None,
    precision: Precision = "fp16",
    target: DeployTarget = "auto",
    mode: BuildMode = "auto",
    sm: Sequence[int] = (),
    data_label: str | None = None,
    force: bool = False,
    **options: Any,
) -> Deployment:
    """Quantize, export, build, validate and evaluate a model, and write an HTML report.

    A failed parity or accuracy check raises no exception: check `passed` on the result.

    Args:
        model: A float model, as in `quantize`, or a calibrated directory. A calibrated directory is deployed unchanged,
            and accepts neither `calib` nor calibration options.
        calib: The calibration data, as in `quantize`. Required for a float model.
        data: The images or .npz files to validate and evaluate on. Required. Accuracy is measured if they have labels
            or, for the task `raw`, against the float model.
        output: The directory in which `calib_cache/NAME/`, and `NAME.onnx`, `NAME.engine` and `NAME.html` in
            `engines/`, are written.
        calib_masks: The directory of the calibration masks, if it is separate from `calib`.
        masks: The directory of the evaluation masks, if it is separate from `data`.
        against: The float model to compare a calibrated directory with. Without it, only the deployed accuracy is
            reported.
        name: The NAME of the outputs. Defaults to `<model>-<method>-<bits>`, or to the calibrated directory's name.
        precision: The data type of the float operators between quantized layers, `fp16` or `fp32`.
        target: `tensorrt` writes an ONNX file and an engine, and `onnxruntime` only the ONNX file. `auto` selects
            `tensorrt` if a builder and the driver support it, or if `mode` or `sm` is set.
        mode: The engine's build mode, as in `build`.
        sm: The engine's target compute capabilities, as in `build`.
        data_label: The name of the data set in the results. Defaults to the path `data`.
        force: Whether to replace a protected result. Otherwise, only a passing run with the same inputs replaces a
            passing result.
        **options: The model and calibration options, as in `quantize`.

    Returns:
        The output paths, and the parity, accuracy and latency results.

    Raises:
        SettingError: An option is invalid, missing, or does not apply to `model`.
        DataError: An image, a mask or a data directory is invalid.
        ModelError: The model cannot be loaded, captured or exported, or its quantized predictions collapse.
        ArtifactError: The calibrated directory is corrupt, or an existing result is protected and `force` is false.
        UnavailableError: The builder, toolchain or runtime that the options require is missing.
        BuildError: The compiler or TensorRT fails.
    """
    # Validate the arguments of every stage first, because calibration is slow.
    if data is None:
        raise SettingError("data: expected the images to validate and evaluate on, but got None.")
    require_choice("precision", precision, Precision)
    if is_calibrated := is_artifact(model):
        device = choose_device(cast(Device | None, options.pop("device", None)))
        allow_collapse = bool(options.pop("allow_collapse", None))
        directory = Path(str(model))
        result_paths = get_result_paths(Path(output), name or directory.resolve().name, has_calibration=False)
        calibrated_model = load_calibrated_directory(directory)
        input_hashes = hash_calibrated_directory(directory)
        against_model = _load_float_model(
            calibrated_model, against, {"calib": calib, "calib_masks": calib_masks, **options}
        )
        reference = None if against_model is None else capture_reference(against_model, calibrated_model)
        source = DeploySource(directory, calibrated_model, reference, None)
    else:
        if calib is None or against is not None:
            raise SettingError("A MODEL needs --calib. --against applies only to a calibrated directory.")
        config, model_options = split_options(options)
        result_paths = get_result_paths(
            Path(output),
            name or f"{_format_model_name(model)}-{config.name}-{config.budget_label}",
            has_calibration=True,
        )
        allow_collapse = config.allow_collapse
        calibration_data = open_calibration_data(calib, calib_masks, config)
        # A GPU for training need not have onnxruntime-gpu, so only "cpu" applies to the ONNX file.
        device = choose_device("cpu" if options.get("device") == "cpu" else None)
    samples = find_samples(Path(data), masks, require_masks=False, split="test")
    prepare_output(result_paths.onnx_file)
    engine_skip_reason = get_engine_skip_reason(target, mode, sm)
    if not engine_skip_reason:
        choose_target(mode, sm)
        if is_calibrated:
            require_tensorrt_support(calibrated_model.graph)
    settings = DeploySettings(
        precision, mode, sm, engine_skip_reason, device, samples, data_label or str(data), allow_collapse
    )

    with stage_result(result_paths) as staged_result, ExitStack() as stack:
        if not is_calibrated:
            with _seed_random_weights():
                float_model = load_model(model, calibration_data.example, **model_options)
            calibration_samples = stack.enter_context(calibration_data.provide_samples(float_model))
            input_hashes = hash_calibration_inputs(float_model, model_options.get("args"), config, calibration_samples)
        check_files(samples, calibrated_model.processing if is_calibrated else float_model.processing)
        input_hashes["--data"] = hash_samples(samples)
        input_hashes["--precision"] = hash_values([precision])
        input_hashes["--target, --mode or --sm"] = hash_values([target, mode, sorted(set(sm))])
        passing_metadata = None if force else check_existing_result(result_paths, input_hashes)
        with _keep_calibration_on_error(staged_result):
            if (
                staged_directory := staged_result.staged_paths.calibrated_directory
            ) and result_paths.calibrated_directory:
                if config.uses_stage_cache:
                    link_stage_cache(staged_directory, result_paths.calibrated_directory)
                calibration = run_calibration(
                    float_model, calibration_samples, config, staged_directory, needs_tensorrt=not engine_skip_reason
                )
                # Deploy the stored graph, so that parity also covers its serialization.
                calibrated_model = load_calibrated_directory(staged_directory)
                input_hashes = input_hashes | hash_calibrated_directory(staged_directory)
                reference = FloatReference(float_model, calibration.reference_graph, calibration.captured_graph)
                source = DeploySource(staged_directory, calibrated_model, reference, calibration.report)
            stage_results = run_stages(source, settings, staged_result.staged_paths)
            is_saved_as_failed = passing_metadata is not None and not stage_results.deployment.passed
            deployment = relocate_deployment(
                stage_results.deployment, result_paths.get_failed_paths() if is_saved_as_failed else result_paths
            )
            # A run on the result's own calibrated directory keeps the input hashes of the original model.
            input_hashes = (passing_metadata.inputs if passing_metadata else {}) | input_hashes
            _write_report(staged_result.staged_paths.report_file, deployment, stage_results, input_hashes)
        if is_saved_as_failed:
            staged_result.commit_as_failed()
            log.warning("This run failed, so the passing result in %s was kept", result_paths.report_file)
        else:
            staged_result.commit()
    return deployment


def _write_report(
    report_file: Path, deployment: Deployment, results: StageResults, input_hashes: dict[str, str]
) -> None:
    write_files({report_file: render_html_report("deploy.html", deployment, results.comparison.sections)})
    append_result_metadata(
        report_file, ResultMetadata(passed=deployment.passed, inputs=input_hashes, onnx_sha256=results.onnx_sha256)
    )


@contextmanager
def _keep_calibration_on_error(staged_result: StagedResult) -> Iterator[None]:
    """On an exception, commit a complete calibration: it can take hours, and `deploy DIRECTORY` resumes from it."""
    try:
        yield
    except BaseException:
        if (staged_directory := staged_result.staged_paths.calibrated_directory) and (
            staged_directory / MANIFEST_FILENAME
        ).is_file():
            staged_result.commit_as_failed(calibration_only=True)
            log.warning("The calibration was kept in %s", staged_result.paths.get_failed_paths().calibrated_directory)
        raise


@contextmanager
def _seed_random_weights() -> Iterator[None]:
    """Seed the generator, so that parameters absent from the checkpoint are identical in every run."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def _load_float_model(
    calibrated_model: CalibratedModel, against: str | Path | nn.Module | None, options: Mapping[str, Any]
) -> FloatModel | None:
    """Load `against` with `calibrated_model`'s processing. `options` may hold only options of that model."""
    model_options: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    unstored_names = ModelOptions.__optional_keys__ - calibrated_model.processing.get_model_options().keys()
    for name in model_options:
        if against is None or name not in ModelOptions.__optional_keys__:
            reason = "is for the model in --against" if name in unstored_names else "was fixed by the calibration"
            raise SettingError(f"{format_option_flag(name)} does not apply to a calibrated directory: it {reason}.")
    return None if against is None else load_against_model(against, calibrated_model.processing, **model_options)


def _format_model_name(model: str | Path | nn.Module) -> str:
    if isinstance(model, nn.Module):
        return type(model).__name__
    spec = Path(model).name or Path.cwd().name
    return re.sub(r"(\.py)?:", "-", spec.removesuffix(".pt2"))
