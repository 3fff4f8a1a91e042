"""Tests of `bench` and of the latency measurement of `deploy`, for each task and kind of signature."""

import pytest
import torch

import camoquant
from camoquant._utils.errors import CamoquantError
from camoquant.backends.factory import create_runtime
from camoquant.benchmark import protocol
from camoquant.benchmark.candidates import create_float_candidates
from camoquant.benchmark.float_reference import create_float_reference_graph
from camoquant.benchmark.inputs import convert_to_fp16, create_input_batch
from camoquant.reporting import latency
from camoquant.serialization.calibrated_directory import load_calibrated_directory
from support.signatures import INPUT_SIZE, SIGNATURE_CASES


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    """Limit each timing round to 1 ms."""
    monkeypatch.setattr(protocol, "MAX_ROUND_SECONDS", 0.001)
    monkeypatch.setattr(latency, "MAX_ROUND_SECONDS", 0.001)


def load_float_reference_graph(artifacts):
    return create_float_reference_graph(load_calibrated_directory(artifacts.directory).graph)


def test_fp16_conversion_preserves_integers_and_the_layout_of_prompts():
    inputs = convert_to_fp16(
        {
            "image": torch.zeros(2, 4, 8, 8),
            "points": torch.zeros(2, 3, 5, 2),
            "labels": torch.full((2,), 2049),
            "mask": torch.ones(2, 8, 8, dtype=torch.bool),
        }
    )
    assert [tensor.dtype for tensor in inputs.values()] == [torch.half, torch.half, torch.int64, torch.bool]
    assert inputs["image"].is_contiguous(memory_format=torch.channels_last) and inputs["points"].is_contiguous()


def test_float_candidates_compute_every_output_from_their_arguments(get_signature_artifacts):
    graph = load_float_reference_graph(get_signature_artifacts("prompt"))
    inputs = create_input_batch(graph.signature, 2)
    fp32_candidate, fp16_candidate = create_float_candidates(graph, inputs, use_torch_compile=False)
    expected = graph.compute_outputs(inputs.values())
    torch.testing.assert_close(fp32_candidate.launch_inference(), expected)
    torch.testing.assert_close(
        fp16_candidate.launch_inference(), [output.half() for output in expected], atol=0.2, rtol=0.02
    )


def test_deploy_latency_is_measured(signature_artifacts):
    runtime = create_runtime(signature_artifacts.onnx_path, "cpu")
    timings = latency.measure_latencies(load_float_reference_graph(signature_artifacts), runtime, use_gpu=False)
    assert [timing.name for timing in timings] == ["FP32", runtime.runner.name]


def test_directory_is_timed_against_its_float_model(get_signature_artifacts):
    artifacts = get_signature_artifacts("prompt")
    report = camoquant.bench(
        artifacts.directory,
        model=artifacts.case.create_network(),
        batch=3,
        device="cpu",
        peers=False,
        **artifacts.case.options,
    )
    assert report.baseline == "the model itself" and "mixer" in {layer.layer for layer in report.races[0].layers}


@pytest.mark.parametrize("case_name", ["semantic", pytest.param("features", marks=pytest.mark.slow)])
def test_float_model_of_another_task_is_quantized_before_timing(case_name):
    case = SIGNATURE_CASES[case_name]
    [benchmark_run] = camoquant.bench(case.create_network(), device="cpu", peers=False, **case.options).races
    assert any("LowBitConv" in layer.node for layer in benchmark_run.layers)


@pytest.mark.parametrize("case_name", ["rgbd", "prompt"])
def test_float_model_with_several_inputs_is_rejected_with_the_alternative(case_name):
    with pytest.raises(CamoquantError, match="`bench DIRECTORY --model MODEL` on its calibrated directory"):
        camoquant.bench(SIGNATURE_CASES[case_name].create_network(), size=INPUT_SIZE, device="cpu")


@pytest.mark.slow
def test_every_cpu_baseline_runs(signature_artifacts):
    report = camoquant.bench(signature_artifacts.onnx_path, folder=signature_artifacts.directory, batch=3, device="cpu")
    assert [reason for reason in report.not_timed if not reason.startswith("FP16")] == []
    assert len(report.races[0].onnx_runtime) == 3 and report.races[0].openvino[-1].name == "OpenVINO INT8"
