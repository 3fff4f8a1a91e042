"""Tests of replacing the results of `deploy`, `export` and `build`.

The slow stages are stubs that copy artifacts from tests/released. The locks, checks and commits are not mocked.
"""

import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest
import torch
from torch import nn

import camoquant
from camoquant._utils.errors import ArtifactError, BuildError, SettingError
from camoquant._utils.files import compute_sha256
from camoquant._utils.storage import locks
from camoquant.api import build, deploy, export
from camoquant.api.deploy_stages import StageResults
from camoquant.api.deployment import Deployment
from camoquant.api.export import ExportReport
from camoquant.api.quantize import CalibrationResult
from camoquant.serialization.calibrated_directory import (
    CACHE_DIRECTORY_NAME,
    MANIFEST_FILENAME,
    REPORT_FILENAME,
    load_calibrated_directory,
    save_calibrated_directory,
)
from camoquant.serialization.engine_file import EngineInfo, load_engine, load_source_onnx, save_engine
from camoquant.serialization.onnx_file import load_onnx
from support.crashes import RELEASED_ARTIFACTS_DIRECTORY, kill_at_every_write, read_tree
from support.tiny import wrap_image_model

OLD_RELEASE = RELEASED_ARTIFACTS_DIRECTORY / "format-1"
NEW_RELEASE = RELEASED_ARTIFACTS_DIRECTORY / "format-1-axisq"


def create_model(seed=0, stride=1):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(3, 1, 3, stride))


def write_stub_engine(source, onnx_path, output, *_):
    engine_bytes = f"engine of {source.sha256}".encode()
    engine_info = EngineInfo.parse_json((OLD_RELEASE / "model.engine.json").read_bytes(), OLD_RELEASE)
    engine_fields = {
        "engine_bytes": len(engine_bytes),
        "engine_sha256": compute_sha256(engine_bytes),
        "onnx_sha256": source.sha256,
    }
    save_engine(
        output, engine_bytes, engine_info := engine_info.model_copy(update=engine_fields | {"onnx_path": onnx_path})
    )
    return engine_info


class StubStages:
    def __init__(self):
        self.release = OLD_RELEASE
        self.is_passing = True
        self.calibration_count = 0
        self.post_calibration_hook = lambda: None

    def run_calibration(self, float_model, samples, config, output, **options):
        self.calibration_count += 1
        self.calibrated_directory = output
        for path in (self.release / "calibrated").iterdir():
            (output / path.name).write_bytes(path.read_bytes())
        self.post_calibration_hook()
        return CalibrationResult(None, None, None)

    def write_onnx(self, calibrated_model, output, precision, **options):
        output.write_bytes((self.release / "model.onnx").read_bytes())
        return ExportReport.model_construct(path=output)

    def run_stages(self, source, settings, staged_paths):
        export_report = self.write_onnx(source.calibrated_model, staged_paths.onnx_file, settings.precision)
        if not settings.engine_skip_reason:
            write_stub_engine(load_onnx(staged_paths.onnx_file), staged_paths.onnx_file.name, staged_paths.engine_file)
        deployment = Deployment.model_construct(
            folder=source.directory,
            onnx=export_report,
            engine_file=None if settings.engine_skip_reason else staged_paths.engine_file,
        )
        comparison = SimpleNamespace(sections=None)
        return StageResults(deployment, comparison, compute_sha256(staged_paths.onnx_file.read_bytes()))

    def render_html_report(self, template_name, deployment, sections):
        return f"{self.release.name} {'passed' if deployment.passed else 'FAILED'}".encode()


@pytest.fixture
def stages(monkeypatch):
    stages = StubStages()
    for name in ("run_calibration", "run_stages", "render_html_report"):
        monkeypatch.setattr(deploy, name, getattr(stages, name))
    for name in ("capture_reference", "check_files", "choose_target"):
        monkeypatch.setattr(deploy, name, lambda *_: None)

    def load_model(model, example, *, size, **options):
        module = model if isinstance(model, nn.Module) else nn.Conv2d(3, 1, 1)
        return wrap_image_model(module, (size, size))

    monkeypatch.setattr(deploy, "load_model", load_model)
    monkeypatch.setattr(Deployment, "passed", property(lambda _: stages.is_passing))
    monkeypatch.setattr(export, "write_onnx", stages.write_onnx)
    monkeypatch.setattr(build, "write_engine", write_stub_engine)
    monkeypatch.setattr(locks, "OUTPUT_TIMEOUT_SECONDS", 0)
    return stages


@pytest.fixture
def run_deploy(stages, synthetic_dataset):
    image_path = min((synthetic_dataset / "Imgs").iterdir())
    default_options = {"model": create_model(), "calib": image_path, "data": image_path, "size": 16, "name": "net"}
    default_options |= {"target": "tensorrt", "device": "cpu"}
    return lambda output, **options: camoquant.deploy(output=output, **default_options | options)


def read_visible_files(root_directory):
    return {
        name: content for name, content in read_tree(root_directory).items() if content and ".camoquant-" not in name
    }


def test_deploy_killed_at_every_write_leaves_old_or_new_result(stages, run_deploy, tmp_path):
    run_deploy(tmp_path / "old")
    stages.release = NEW_RELEASE
    deploy_new_release = partial(run_deploy, force=True)
    deploy_new_release(tmp_path / "new")
    old_files, new_files = (read_visible_files(tmp_path / name) for name in ("old", "new"))
    outcomes = []
    for index, root in enumerate(kill_at_every_write(deploy_new_release, tmp_path / "old")):
        visible_files = read_visible_files(root)
        assert visible_files.items() <= old_files.items() or visible_files.items() <= new_files.items()
        assert "engines/net.html" not in visible_files or visible_files in (old_files, new_files)
        if index % 2:
            load_onnx(root / "engines" / "net.onnx")
        else:
            load_calibrated_directory(root / "calib_cache" / "net")
        outcomes.append([old_files, new_files].index(read_visible_files(root)))
        deploy_new_release(root)
        assert read_tree(root) == read_tree(tmp_path / "new")
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


def test_deploy_to_onnxruntime_removes_stale_engine(run_deploy, tmp_path):
    assert run_deploy(tmp_path).engine_file.is_file()
    run_deploy(tmp_path, target="onnxruntime", force=True)
    assert set(read_tree(tmp_path / "engines")) == {"net.onnx", "net.html"}


def test_calibration_killed_at_every_write_keeps_report_and_weights_together(tmp_path):
    calibrated_model = load_calibrated_directory(NEW_RELEASE / "calibrated")
    save_new_calibration = partial(
        save_calibrated_directory, calibrated=calibrated_model, report=calibrated_model.processing
    )
    initial_directory = shutil.copytree(OLD_RELEASE / "calibrated", tmp_path / "old")
    for path in initial_directory.iterdir():
        path.chmod(0o600)
    save_new_calibration(tmp_path / "new")
    old_files, new_files = read_tree(initial_directory), read_tree(tmp_path / "new")
    for directory in kill_at_every_write(save_new_calibration, initial_directory):
        files = read_visible_files(directory)
        assert REPORT_FILENAME not in files or files in (old_files, new_files)
        load_calibrated_directory(directory)
        assert read_visible_files(directory) in (old_files, new_files)
        save_new_calibration(directory)
        assert read_tree(directory) == new_files
        assert {path.stat().st_mode & 0o777 for path in directory.iterdir()} == {0o600}


@pytest.mark.parametrize(
    ("get_options", "difference"),
    [
        (lambda dataset_directory: {"model": create_model(seed=1)}, "the weights"),
        (lambda dataset_directory: {"model": create_model(stride=2)}, "the model"),
        (lambda dataset_directory: {"size": 24}, "the model's options"),
        (lambda dataset_directory: {"seed": 1}, "the calibration options"),
        (lambda dataset_directory: {"calib": dataset_directory}, "--calib"),
        (lambda dataset_directory: {"data": dataset_directory}, "--data"),
        (lambda dataset_directory: {"precision": "fp32"}, "--precision"),
        (lambda dataset_directory: {"target": "onnxruntime"}, "--target, --mode or --sm"),
    ],
)
def test_different_inputs_are_rejected_before_calibration(
    stages, run_deploy, synthetic_dataset, tmp_path, get_options, difference
):
    run_deploy(tmp_path)
    expected = read_tree(tmp_path)
    stages.release = NEW_RELEASE
    with pytest.raises(ArtifactError, match=f"These differ: {difference}\\. Pass --force"):
        run_deploy(tmp_path, **get_options(synthetic_dataset))
    assert stages.calibration_count == 1 and read_tree(tmp_path) == expected
    assert (
        run_deploy(tmp_path, force=True, **get_options(synthetic_dataset)).page.read_text().startswith(NEW_RELEASE.name)
    )


def test_same_inputs_replace_result_with_final_paths_and_modes(stages, run_deploy, synthetic_dataset, tmp_path):
    """The model has unseeded random weights, and the data is a copy."""
    run_deploy(tmp_path, model="net.py:build", data=synthetic_dataset).onnx.path.chmod(0o600)
    stages.release = NEW_RELEASE
    result = run_deploy(tmp_path, model="net.py:build", data=shutil.copytree(synthetic_dataset, tmp_path / "copy"))
    assert result.folder == tmp_path / "calib_cache" / "net"
    artifact_paths = [result.onnx.path, result.engine_file, result.page]
    assert artifact_paths == [tmp_path / "engines" / f"net.{suffix}" for suffix in ("onnx", "engine", "html")]
    assert load_source_onnx(result.engine_file, load_engine(result.engine_file)[1]) == load_onnx(
        NEW_RELEASE / "model.onnx"
    )
    assert result.onnx.path.stat().st_mode & 0o777 == 0o600

    assert camoquant.deploy(result.folder, data=synthetic_dataset, output=tmp_path, target="tensorrt").passed
    assert run_deploy(tmp_path, model="net.py:build", data=synthetic_dataset).passed


def test_demo_runs_twice(stages, tmp_path, monkeypatch):
    monkeypatch.setattr("camoquant.api.demo.SYNTHETIC_SAMPLE_COUNT", 1)
    monkeypatch.setattr(deploy, "load_model", partial(deploy.load_model, size=16))
    assert all(camoquant.demo(output=tmp_path, target="onnxruntime").passed for _ in range(2))
    assert camoquant.demo(output=tmp_path, target="tensorrt", force=True).engine_file.is_file()


def test_failing_run_is_stored_separately_from_passing_result(stages, run_deploy, tmp_path):
    run_deploy(tmp_path)
    expected = read_tree(tmp_path)
    stages.release = NEW_RELEASE
    stages.is_passing = False
    failed_deployment = run_deploy(tmp_path)
    assert {name: content for name, content in read_tree(tmp_path).items() if ".failed" not in name} == expected
    assert (
        failed_deployment.page == tmp_path / "engines" / "net.failed" / "net.html"
        and "FAILED" in failed_deployment.page.read_text()
    )
    assert read_tree(failed_deployment.folder) == read_tree(NEW_RELEASE / "calibrated")
    assert load_source_onnx(failed_deployment.engine_file, load_engine(failed_deployment.engine_file)[1]) == load_onnx(
        failed_deployment.onnx.path
    )


def test_failing_result_is_not_protected(stages, run_deploy, tmp_path):
    stages.is_passing = False
    assert run_deploy(tmp_path).page == tmp_path / "engines" / "net.html"
    stages.is_passing = True
    assert "passed" in run_deploy(tmp_path, model=create_model(seed=1)).page.read_text()


def test_error_after_calibration_keeps_old_result_and_new_calibration(stages, run_deploy, tmp_path, monkeypatch):
    def raise_build_error(source, settings, staged_paths):
        staged_paths.onnx_file.write_text("exported")
        raise BuildError("no engine")

    run_deploy(tmp_path)
    expected = read_tree(tmp_path)
    stages.release = NEW_RELEASE
    monkeypatch.setattr(deploy, "run_stages", raise_build_error)
    with pytest.raises(BuildError):
        run_deploy(tmp_path)
    failed_directory = tmp_path / "calib_cache" / "net.failed"
    assert read_tree(failed_directory) == read_tree(NEW_RELEASE / "calibrated")
    shutil.rmtree(failed_directory)
    assert read_tree(tmp_path) == expected


def test_stage_cache_persists_after_interrupted_deploy(stages, run_deploy, tmp_path):
    def interrupt_calibration():
        (stages.calibrated_directory / CACHE_DIRECTORY_NAME / "block.stage").write_text("finished")
        (stages.calibrated_directory / MANIFEST_FILENAME).unlink()
        raise KeyboardInterrupt

    stages.post_calibration_hook = interrupt_calibration
    with pytest.raises(KeyboardInterrupt):
        run_deploy(tmp_path, method="axisq")
    cached_contents = []
    stages.post_calibration_hook = lambda: cached_contents.extend(
        read_tree(stages.calibrated_directory / CACHE_DIRECTORY_NAME).values()
    )
    result = run_deploy(tmp_path, method="axisq")
    assert cached_contents == [b"finished"] and read_tree(result.folder / CACHE_DIRECTORY_NAME) == {
        "block.stage": b"finished"
    }


def test_concurrent_runs_are_rejected_unless_names_differ(stages, run_deploy, tmp_path):
    def run_concurrent_commands():
        stages.post_calibration_hook = lambda: None
        calibrated_model = load_calibrated_directory(NEW_RELEASE / "calibrated")
        for command in (
            partial(run_deploy, tmp_path, force=True),
            partial(
                save_calibrated_directory,
                tmp_path / "calib_cache" / "net",
                calibrated_model,
                calibrated_model.processing,
            ),
            partial(camoquant.export, NEW_RELEASE / "calibrated", tmp_path / "engines" / "net.onnx"),
            partial(camoquant.build, NEW_RELEASE / "model.onnx", tmp_path / "engines" / "net.engine"),
        ):
            with pytest.raises(ArtifactError, match="Another camoquant run is writing"):
                pool.submit(command).result()
        assert pool.submit(run_deploy, tmp_path, name="other").result().passed

    stages.post_calibration_hook = run_concurrent_commands
    with ThreadPoolExecutor(1) as pool:
        assert run_deploy(tmp_path).passed
    assert len(list((tmp_path / "engines").iterdir())) == 8 and not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize("name", ["../../x", "a/b", "..", "net.failed"])
def test_invalid_name_writes_nothing(run_deploy, tmp_path, name):
    with pytest.raises(SettingError, match="name: "):
        run_deploy(tmp_path / "a" / "b", name=name)
    assert read_tree(tmp_path) == {}


@pytest.mark.parametrize("suffix", ["onnx", "onnx.data", "engine", "engine.json", "html"])
def test_foreign_file_is_replaced_only_with_force(stages, run_deploy, tmp_path, suffix):
    (foreign_path := tmp_path / "engines" / f"net.{suffix}").parent.mkdir()
    commands = [partial(run_deploy, tmp_path)]
    if suffix.startswith("onnx"):
        commands.append(partial(camoquant.export, OLD_RELEASE / "calibrated", foreign_path.with_name("net.onnx")))
    if suffix.startswith("engine"):
        commands.append(partial(camoquant.build, OLD_RELEASE / "model.onnx", foreign_path.with_name("net.engine")))
    for command in commands:
        foreign_path.write_bytes(b"foreign")
        with pytest.raises(ArtifactError, match=r"Refusing to replace.*--force"):
            command()
        assert foreign_path.read_bytes() == b"foreign"
        command(force=True)
        assert b"foreign" not in read_tree(tmp_path).values()
        command()


def test_export_replaces_previous_export_unless_edited(stages, tiny_onnx_files, tmp_path):
    path = Path(shutil.copy(tiny_onnx_files["fp16"], tmp_path))
    model = onnx.load(path)
    camoquant.export(OLD_RELEASE / "calibrated", path)
    assert path.read_bytes() == (OLD_RELEASE / "model.onnx").read_bytes()
    next(node for node in model.graph.node if node.op_type == "Conv").op_type = "ConvTranspose"
    onnx.save(model, path)
    with pytest.raises(ArtifactError, match="was edited"):
        camoquant.export(OLD_RELEASE / "calibrated", path)


def test_export_and_build_do_not_replace_the_model_of_a_passing_report(stages, run_deploy, tmp_path):
    result = run_deploy(tmp_path)
    camoquant.export(result.folder, result.onnx.path)
    camoquant.build(result.onnx.path, result.engine_file)
    expected = read_tree(tmp_path)
    stages.release = NEW_RELEASE
    with pytest.raises(ArtifactError, match="part of the passing result"):
        camoquant.export(NEW_RELEASE / "calibrated", result.onnx.path)
    with pytest.raises(ArtifactError, match="part of the passing result"):
        camoquant.build(NEW_RELEASE / "model.onnx", result.engine_file)
    assert read_tree(tmp_path) == expected and result.page.exists()
    camoquant.export(NEW_RELEASE / "calibrated", result.onnx.path, force=True)
    assert not result.page.exists()
