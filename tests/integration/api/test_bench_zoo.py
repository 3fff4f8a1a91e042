"""Tests of tools/bench_zoo.py on the CPU, with a miniature network."""

import importlib
import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from camoquant.benchmark import protocol
from camoquant.frontend.capture.capture import capture_graph
from support.call_counts import count_calls

TOOLS_DIRECTORY = Path(__file__).parents[3] / "tools"

pytestmark = pytest.mark.slow


@pytest.fixture
def run_tool(monkeypatch, tmp_path):
    """Return a function that runs the tool on a miniature, and returns each table row as a dict by column title."""
    monkeypatch.syspath_prepend(TOOLS_DIRECTORY)
    monkeypatch.setattr(protocol, "MAX_ROUND_SECONDS", 0.01)
    tool = importlib.import_module("bench_zoo")
    monkeypatch.setitem(tool.NETWORKS, "cfrn", ("support.pyramid:create_pyramid_model", {"size": 128}))

    def run_with_options(*options):
        arguments = ["--device=cpu", "--network=cfrn", "--jobs=1", f"--keep={tmp_path}", *options]
        result = CliRunner().invoke(tool.main, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        titles, _, *rows = (line[2:-2].split(" | ") for line in result.stdout.splitlines())
        return [dict(zip(titles, row, strict=True)) for row in rows]

    return run_with_options


def test_benchmark_reuses_the_prepared_files(run_tool, tmp_path, monkeypatch):
    run_tool("--prepare-only")
    call_counts = count_calls(monkeypatch, capture_graph)
    [row] = run_tool()
    assert not call_counts
    [run] = json.loads((tmp_path / "results" / "cfrn-auto-bench-cpu.json").read_text())["races"]
    assert row["Speedup over the best"] == f"{min(run['over_best_onnx_runtime'], run['over_best_openvino']):.2f}×"
    assert row["OpenVINO INT8, ms"] and run["layers"]


def test_every_method_is_counted(run_tool):
    rows = run_tool("--counts-only", "--method=tdq", "--method=axisq")
    assert [row["Network"] for row in rows] == ["`cfrn`, `tdq`", "`cfrn`, `axisq`"]
    assert all(int(row["Standard nodes"]) < int(row["Launches"]) for row in rows)


def test_memory_is_computed_for_each_batch_size(run_tool, nvcc):
    [row] = run_tool("--counts-only", "--memory", "--method=tdq")
    peak_1, reserved_1, peak_16, reserved_16 = (
        float(row[f"{quantity} MB at batch {batch_size} (FP16)"].split()[0])
        for batch_size in (1, 16)
        for quantity in ("Peak", "Reserved")
    )
    assert 0 < peak_1 < reserved_1 and 8 * peak_1 < peak_16 < reserved_16
