"""Tests of `bench` on the CPU: the timing protocol, the float reference graph, baselines and errors."""

import json
import sys
from collections import Counter

import pytest
import torch
from click.testing import CliRunner

import camoquant
from camoquant._utils import gpu
from camoquant._utils.errors import ArtifactError, SettingError, UnavailableError
from camoquant.api.bench import bench
from camoquant.backends.onnxruntime import runner
from camoquant.benchmark import baseline_files, candidates, protocol
from camoquant.benchmark.float_reference import create_float_reference_graph, trace_graph_module
from camoquant.benchmark.report import BenchmarkRun
from camoquant.benchmark.session import build_fp16_engines
from camoquant.cli import main
from camoquant.frontend.capture.capture import capture_graph
from camoquant.frontend.models import load_model
from camoquant.ir.analysis.mac_count import count_macs
from camoquant.serialization.calibrated_directory import load_calibrated_directory
from camoquant.serialization.onnx_file import load_onnx
from support import pyramid, tiny
from support.call_counts import count_calls


@pytest.fixture
def short_rounds(monkeypatch):
    """Limit each timing round to 10 ms."""
    monkeypatch.setattr(protocol, "MAX_ROUND_SECONDS", 0.01)


def test_timing_protocol_statistics_with_a_mock_clock(monkeypatch):
    clock_seconds, call_counts = [0.0], {"fast": 0, "slow": 0}
    monkeypatch.setattr(protocol.time, "perf_counter", lambda: clock_seconds[0])

    def create_candidate(name, latency_seconds):
        def launch_inference():
            call_counts[name] += 1
            clock_seconds[0] += latency_seconds * (3 if call_counts[name] > 432 else 1)  # The last round is an outlier.

        return protocol.BenchmarkCandidate(name, launch_inference)

    fast_timing, slow_timing = protocol.time_candidates(
        [create_candidate("fast", 0.002), create_candidate("slow", 3.0)], batch_size=4
    )
    assert call_counts == {"fast": 2 + 30 + 5 * 100, "slow": 2 + 5}
    assert (fast_timing.median_ms, fast_timing.most_ms, fast_timing.images_per_second) == pytest.approx((2, 6, 2000))
    assert (fast_timing.forwards, slow_timing.forwards) == (100, 1)
    benchmark_run = BenchmarkRun(
        batch=4, subject=slow_timing, fp32=slow_timing, fp16=[slow_timing, fast_timing], others=[], layers=[]
    )
    assert "SLOWER than the best FP16" in str(benchmark_run)


def test_only_contenders_get_the_full_time_limit(monkeypatch):
    clock_seconds, call_counts = [0.0], Counter()
    monkeypatch.setattr(protocol.time, "perf_counter", lambda: clock_seconds[0])

    def create_candidate(name, latency_seconds, cold_latency_seconds=None):
        def launch_inference():
            clock_seconds[0] += latency_seconds if call_counts[name] else cold_latency_seconds or latency_seconds
            call_counts[name] += 1

        return protocol.BenchmarkCandidate(name, launch_inference)

    subject, fastest = create_candidate("subject", 8.0), create_candidate("fastest", 1 / 32)
    peers = [
        create_candidate("best peer", 1 / 4, cold_latency_seconds=3.0),
        create_candidate("close peer", 5 / 16),
        create_candidate("far peer", 1 / 2),
    ]
    slow_candidates = [
        create_candidate("slower", 1 / 8),
        create_candidate("over one round", 3.0, cold_latency_seconds=3.5),
        create_candidate("over two rounds", 30.0),
    ]
    timings = protocol.time_candidates(
        [subject, fastest, *peers, *slow_candidates], 1, comparison_groups=[[subject], peers, []]
    )
    assert {
        timing.name: (timing.median_ms, timing.rounds, timing.forwards, call_counts[timing.name]) for timing in timings
    } == {
        "subject": (8000, 5, 1, 2 + 5),
        "fastest": (31.25, 5, 64, 2 + 19 + 5 * 64),
        "best peer": (250, 5, 8, 2 + 2 + 5 * 8),
        "close peer": (312.5, 5, 6, 2 + 1 + 5 * 6),
        "far peer": (500, 4, 1, 2 + 4),
        "slower": (125, 5, 3, 2 + 5 * 3),
        "over one round": (3000, 1, 1, 2),
        "over two rounds": (30000, 1, 1, 1),
    }


@pytest.mark.parametrize(
    ("fixture_name", "create_model"),
    [("tiny_directory", tiny.create_tiny_model), ("axisq_directory", pyramid.create_pyramid_model)],
)
def test_float_reference_graph_has_the_mac_counts_of_the_float_model(request, fixture_name, create_model):
    calibrated_model = load_calibrated_directory(request.getfixturevalue(fixture_name))
    input_size, reference_graph = calibrated_model.processing.size, create_float_reference_graph(calibrated_model.graph)
    original_graph = capture_graph(load_model(create_model(), size=input_size))
    assert sorted(count_macs(reference_graph).values()) == sorted(count_macs(original_graph).values())
    image = torch.randn(2, 3, *input_size)
    torch.testing.assert_close(trace_graph_module(reference_graph, {"image": image})(image), reference_graph.run(image))


@pytest.mark.usefixtures("short_rounds")
def test_onnx_file_is_timed_with_float_and_cpu_baselines(tiny_directory, tiny_onnx_files, monkeypatch):
    monkeypatch.setattr(candidates, "has_cpu_fp16_support", lambda: True)
    arguments = ["bench", str(tiny_onnx_files["fp16"]), "--folder", str(tiny_directory), "--batch", "1", "--batch", "3"]
    result = json.loads(CliRunner().invoke(main, [*arguments, "--device", "cpu", "--json"]).stdout)
    assert [benchmark_run["batch"] for benchmark_run in result["races"]] == [1, 3]
    benchmark_run = result["races"][0]
    assert [timing["name"] for timing in (benchmark_run["fp32"], *benchmark_run["fp16"], *benchmark_run["others"])] == [
        "FP32",
        "FP16",
        "simulation",
    ]
    assert "native kernels" in benchmark_run["subject"]["name"]
    assert benchmark_run["over_fp32"] == benchmark_run["fp32"]["median_ms"] / benchmark_run["subject"]["median_ms"]
    baseline_latencies = {timing["name"]: timing["median_ms"] for timing in benchmark_run["onnx_runtime"]}
    assert list(baseline_latencies) == [
        f"ONNX Runtime {precision}" for precision in ("FP32", "dynamic INT8", "static INT8")
    ]
    assert (
        benchmark_run["over_best_onnx_runtime"]
        == min(baseline_latencies.values()) / benchmark_run["subject"]["median_ms"]
    )
    assert {"OpenVINO FP32", "OpenVINO INT8"} <= {timing["name"] for timing in benchmark_run["openvino"]}
    assert {"qkv", "head"} <= {layer["layer"] for layer in benchmark_run["layers"]}


@pytest.mark.usefixtures("short_rounds")
def test_bench_loads_each_file_once(tiny_directory, tiny_onnx_files, monkeypatch):
    call_counts = count_calls(monkeypatch, load_calibrated_directory, load_onnx)
    bench(tiny_onnx_files["fp16"], folder=tiny_directory, batch=[1, 2], device="cpu", peers=False)
    assert call_counts == {"load_calibrated_directory": 1, "load_onnx": 1}


@pytest.mark.usefixtures("short_rounds")
def test_float_model_is_quantized_before_timing(monkeypatch):
    monkeypatch.setattr(candidates, "has_cpu_fp16_support", lambda: False)
    call_counts = count_calls(monkeypatch, load_model)
    result = camoquant.bench(
        tiny.create_tiny_model(), size=tiny.INPUT_SIZE, device="cpu", peers=False, kernels="bodies"
    )
    assert call_counts == {"load_model": 1}
    assert result.baseline == "the model itself" and "function bodies" in result.races[0].subject.name
    assert result.races[0].over_best_onnx_runtime is None and "Not timed: ONNX Runtime's" in str(result)
    assert result.races[0].over_best_fp16 is None and "Not timed: FP16" in str(result)


@pytest.mark.slow
def test_fp16_engines_build_from_a_model_and_from_a_float_reference_graph(
    tensorrt_builder, tiny_directory, monkeypatch
):
    monkeypatch.setattr(gpu, "get_compute_capability", lambda: tensorrt_builder[1][0])
    monkeypatch.setattr(gpu, "get_driver_version", lambda: 13000)
    for source in (
        load_model(tiny.create_tiny_model(), size=tiny.INPUT_SIZE),
        create_float_reference_graph(load_calibrated_directory(tiny_directory).graph),
    ):
        engines = build_fp16_engines(source, [1, 4])
        assert list(engines) == [1, 4] and engines[4].name.startswith("FP16, TensorRT")


def test_invalid_benchmark_requests_are_rejected(tiny_directory, tiny_onnx_files, axisq_directory, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for source, options, error, message in [
        (tiny_onnx_files["fp16"], {}, SettingError, "--folder"),
        (tiny_onnx_files["fp16"], {"folder": axisq_directory}, ArtifactError, "not made from"),
        (tiny_directory, {"batch": 0}, SettingError, "batch"),
        (tiny_directory, {"weights": "some.pth"}, SettingError, "--model"),
        (tiny_directory, {"device": "cuda"}, UnavailableError, "NVIDIA GPU"),
    ]:
        with pytest.raises(error, match=message):
            camoquant.bench(source, **options)


@pytest.mark.usefixtures("short_rounds")
def test_failed_baselines_are_reported_and_cpu_device_overrides_the_cuda_provider(
    tiny_directory, tiny_onnx_files, monkeypatch
):
    script = (
        "import pathlib, sys; from camoquant.benchmark import baseline_process as process; "
        "process.QUANTIZE_FUNCTIONS['dynamic-int8'] = lambda *_: int('Conv'); "
        "process.quantize_variants(pathlib.Path(sys.argv[1]), sys.argv[2:])"
    )
    monkeypatch.setattr(baseline_files, "CHILD_PROCESS_COMMAND", (sys.executable, "-c", script))
    monkeypatch.setattr(baseline_files, "find_spec", lambda _: None)
    monkeypatch.setattr(candidates, "has_cpu_fp16_support", lambda: True)
    monkeypatch.setattr(runner, "has_cuda_provider", lambda: True)
    result = camoquant.bench(tiny_onnx_files["fp16"], folder=tiny_directory, batch=[1, 2], device="cpu")
    assert "native kernels" in result.races[0].subject.name and len(result.races[0].onnx_runtime) == 2
    assert [reason.partition("\n")[0] for reason in result.not_timed] == [
        "ONNX Runtime dynamic INT8. It failed: ValueError: invalid literal for int() with base 10: 'Conv'",
        "OpenVINO. Run `pip install openvino nncf`.",
    ]


@pytest.mark.slow
@pytest.mark.usefixtures("short_rounds")
def test_float_model_is_captured_once_for_the_calibration_and_the_baselines(monkeypatch):
    monkeypatch.setattr(candidates, "has_cpu_fp16_support", lambda: True)
    call_counts = count_calls(monkeypatch, capture_graph)
    result = camoquant.bench(tiny.create_tiny_model(), size=tiny.INPUT_SIZE, device="cpu")
    assert call_counts == {"capture_graph": 1} and result.not_timed == []
