"""Tests that two CPU processes under torchrun produce the results of a single process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import camoquant
from camoquant._utils.errors import SettingError

TESTS_DIRECTORY = Path(__file__).parents[2]
LOOPBACK_OPTIONS = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
TORCHRUN_ARGUMENTS = ["-m", "torch.distributed.run", "--nproc-per-node=2", *LOOPBACK_OPTIONS]


def run_python(*arguments):
    environment = os.environ | {"PYTHONPATH": str(TESTS_DIRECTORY), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


@pytest.mark.slow
def test_distributed_quantize_matches_single_process_statistics(synthetic_dataset, tmp_path):
    for name, launcher_arguments, worker_arguments in (
        ("single", [], []),
        ("distributed", TORCHRUN_ARGUMENTS, ["distributed"]),
    ):
        result = run_python(
            *launcher_arguments, "-m", "support.torchrun_worker", synthetic_dataset, tmp_path / name, *worker_arguments
        )
        assert result.returncode == 0, result.stderr
    single_reports, distributed_reports = (
        json.loads((tmp_path / name / "reports.json").read_text()) for name in ("single", "distributed")
    )
    single_moments, distributed_moments = (
        torch.load(tmp_path / name / "moments.pt") for name in ("single", "distributed")
    )
    assert (single_reports["read_fraction"], distributed_reports["read_fraction"]) == (1, 0.5)

    # auto fits each layer on the outputs of the preceding quantized layers, so a rounding difference propagates.
    for name, tolerance in (("_round_weights", 1e-5), ("solve_weights", 5e-2)):
        relative_errors = [
            (expected - actual).norm() / expected.norm()
            for expected, actual in zip(single_moments[name], distributed_moments[name], strict=True)
        ]
        assert relative_errors[0] < 1e-5 and max(relative_errors) < tolerance
    for single_layer, distributed_layer in zip(
        single_reports["tdq"]["layers"], distributed_reports["tdq"]["layers"], strict=True
    ):
        assert distributed_layer["diagnostics"] == {
            name: value and pytest.approx(value) for name, value in single_layer["diagnostics"].items()
        }
    assert distributed_reports["auto"]["layers"] == single_reports["auto"]["layers"]
    assert distributed_reports["auto"]["distillation"] == pytest.approx(single_reports["auto"]["distillation"], rel=0.1)
    assert distributed_reports["axisq"]["layers"] == single_reports["axisq"]["layers"]
    for key in ("error_before", "error_after"):
        assert distributed_reports["axisq"]["blocks"][0][key] == pytest.approx(
            single_reports["axisq"]["blocks"][0][key], rel=0.02
        )
    for method in ("tdq", "auto", "axisq"):
        assert camoquant.evaluate(tmp_path / "distributed" / method, synthetic_dataset).metrics.images == 6


def test_distributed_evaluate_prints_single_process_metrics_once(cpu_kernels, tiny_onnx_files, synthetic_dataset):
    command = [*TORCHRUN_ARGUMENTS, "-m", "camoquant"]
    result = run_python(
        *command, "evaluate", tiny_onnx_files["fp16"], "--data", synthetic_dataset, "--device", "cpu", "--json"
    )
    assert result.returncode == 0, result.stderr
    assert (
        json.loads(result.stdout)
        == camoquant.evaluate(tiny_onnx_files["fp16"], synthetic_dataset, device="cpu").model_dump()
    )
    assert "Run doctor without torchrun" in run_python(*command, "doctor").stderr


def test_distributed_option_is_rejected_without_torchrun(tiny_onnx_files, synthetic_dataset):
    with pytest.raises(SettingError, match="torchrun"):
        camoquant.evaluate(tiny_onnx_files["fp16"], synthetic_dataset, distributed=True)
