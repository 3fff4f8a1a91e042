"""Tests of the cache and the child processes of the CPU baselines, with mock quantizers."""

import signal
import sys

import onnx
import pytest

from camoquant._utils.errors import ModelError
from camoquant.benchmark import baseline_files
from camoquant.benchmark.baseline_process import get_model_path, stage_model_file
from camoquant.data.signature import ModelSignature, TensorSpec

SIGNATURE = ModelSignature((TensorSpec("image", (3, 8, 8)),), (TensorSpec("prediction", (1, 8, 8)),))


@pytest.fixture
def prepare_files(tmp_path, monkeypatch):
    """Return a function that calls `prepare_baseline_files` with a Python script in place of the quantizers."""
    monkeypatch.setattr(baseline_files, "has_openvino", lambda: True)

    def prepare_with_script(script, export_float_model=onnx.ModelProto):
        monkeypatch.setattr(baseline_files, "CHILD_PROCESS_COMMAND", (sys.executable, "-c", script))
        return baseline_files.prepare_baseline_files(tmp_path, SIGNATURE, export_float_model)

    return prepare_with_script


def test_only_missing_files_are_prepared(prepare_files, tmp_path):
    for variant in ("float", "dynamic-int8", "openvino-int8"):
        with stage_model_file(get_model_path(tmp_path, variant)) as staged_path:
            staged_path.write_text(variant)
    with prepare_files("", lambda: pytest.fail("The float model is cached.")) as files:
        assert {variant: process.args[4:] for variant, process in files.processes.items()} == {
            "static-int8": ["static-int8"]
        }
        assert files.wait_for_file("openvino-int8", "OpenVINO INT8").read_text() == "openvino-int8"


def test_incomplete_file_and_stale_error_are_not_reused(prepare_files, tmp_path):
    with pytest.raises(KeyboardInterrupt), stage_model_file(get_model_path(tmp_path, "static-int8")) as staged_path:
        staged_path.write_text("truncated")
        raise KeyboardInterrupt
    (tmp_path / "static-int8.error").write_text("An earlier error.")
    with (
        prepare_files("raise SystemExit(3)") as files,
        pytest.raises(ModelError, match=r"^Static\. Its quantizer exited with status 3\.$"),
    ):
        files.wait_for_file("static-int8", "Static")


def test_running_quantizers_are_killed_on_exit(prepare_files):
    with prepare_files("import time; time.sleep(20)") as files:
        assert len(set(files.processes.values())) == 2
    assert {process.returncode for process in files.processes.values()} == {-signal.SIGKILL}
