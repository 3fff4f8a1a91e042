"""Tests of the choice of device, and of native kernels or function bodies, for an ONNX file, and of lazy imports."""

import logging
import platform
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import camoquant
from camoquant._utils import gpu
from camoquant._utils.errors import CamoquantError, SettingError
from camoquant.backends.onnxruntime import runner


@pytest.fixture
def predict_masks(tiny_onnx_files, synthetic_dataset, tmp_path):
    """Return a function that runs `predict` on the tiny FP32 ONNX file, on the CPU by default."""
    return lambda **options: camoquant.predict(
        tiny_onnx_files["fp32"], synthetic_dataset, tmp_path / "masks", **{"device": "cpu"} | options
    )


def test_native_kernels_are_the_default_and_match_the_function_bodies(cpu_kernels, predict_masks):
    native_result = predict_masks()
    assert f"native kernels on {cpu_kernels.instruction_set}" in native_result.runtime
    native_masks = np.int16([Image.open(path) for path in native_result.masks])
    bodies_result = predict_masks(kernels="bodies")
    assert "function bodies" in bodies_result.runtime
    assert (
        np.abs(native_masks - np.int16([Image.open(path) for path in bodies_result.masks])).mean()
        < 0.1 * native_masks.std()
    )


def install_failing_compiler(monkeypatch, directory):
    """Use `monkeypatch` to point CXX at a script in `directory` that exits with status 1."""
    (directory / "cxx").write_text("#!/bin/sh\nexit 1\n")
    (directory / "cxx").chmod(0o755)
    monkeypatch.setenv("CXX", str(directory / "cxx"))


@pytest.mark.parametrize(
    ("disable_library", "expected_message"),
    [
        (lambda monkeypatch, _: monkeypatch.setenv("CXX", "absent++"), "absent++ was not found. Install"),
        (install_failing_compiler, "did not compile. Set CXX"),
        (lambda monkeypatch, _: monkeypatch.setattr(platform, "machine", lambda: "aarch64"), "Linux on x86-64"),
        (lambda monkeypatch, _: monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null"), "XDG_CACHE_HOME"),
    ],
    ids=["no compiler", "a failing compiler", "unsupported architecture", "no cache"],
)
def test_unavailable_library_falls_back_to_function_bodies_with_one_warning(
    predict_masks, monkeypatch, tmp_path, caplog, disable_library, expected_message
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(logging.getLogger("camoquant"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("camoquant"), "propagate", False)
    runner._warn_once.cache_clear()
    disable_library(monkeypatch, tmp_path)
    assert all("function bodies" in predict_masks().runtime for _ in range(2))
    [warning] = (record.getMessage() for record in caplog.records if record.levelno == logging.WARNING)
    assert expected_message in warning and "\n" not in warning
    with pytest.raises(CamoquantError):
        predict_masks(kernels="native")
    assert not next(finding for finding in camoquant.doctor().findings if finding.name == "CPU kernels").present


def test_cached_library_loads_without_a_compiler(cpu_kernels, predict_masks, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "native kernels" in predict_masks().runtime


def test_environment_variable_selects_the_instruction_set(cpu_kernels, predict_masks, monkeypatch):
    monkeypatch.setenv("CAMOQUANT_CPU_ISA", "avx2")
    assert "native kernels on avx2" in predict_masks().runtime
    monkeypatch.setenv("CAMOQUANT_CPU_ISA", "sse")
    with pytest.raises(CamoquantError, match=r"CAMOQUANT_CPU_ISA is sse, but this processor has .*avx2"):
        predict_masks(kernels="native")


def test_inapplicable_or_invalid_kernels_option_is_rejected(predict_masks, tiny_directory, synthetic_dataset):
    with pytest.raises(SettingError, match="--kernels is for an ONNX file"):
        camoquant.evaluate(tiny_directory, synthetic_dataset, kernels="native")
    with pytest.raises(SettingError, match="expected one of auto, native, bodies"):
        predict_masks(kernels="fast")


def test_gpu_is_the_default_only_with_the_cuda_provider(predict_masks, monkeypatch):
    monkeypatch.setattr(gpu, "get_compute_capability", lambda: 89)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    assert runner.choose_device(None) == "cpu"
    with pytest.raises(CamoquantError, match="needs an NVIDIA GPU and onnxruntime-gpu"):
        predict_masks(device="cuda")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(gpu, "get_driver_version", lambda: 13000)
    assert (runner.choose_device(None), runner.choose_device("cpu")) == ("cuda", "cpu")


@pytest.mark.parametrize(("capability", "driver_version", "cause"), [(75, 13000, "sm_75"), (89, 12080, "driver 580")])
def test_unsupported_gpu_falls_back_to_the_cpu(predict_masks, monkeypatch, capability, driver_version, cause):
    warnings = []
    monkeypatch.setattr(runner, "has_cuda_provider", lambda: True)
    monkeypatch.setattr(runner, "_warn_once", warnings.append)
    monkeypatch.setattr(gpu, "get_compute_capability", lambda: capability)
    monkeypatch.setattr(gpu, "get_driver_version", lambda: driver_version)
    assert "native kernels on avx" in predict_masks(device=None).runtime
    assert [cause in warning for warning in warnings] == [True]


@pytest.mark.skipif(runner.has_cuda_provider(), reason="the CUDA provider loads here")
def test_cuda_provider_load_failure_raises_without_fallback(tiny_onnx_files):
    with pytest.raises(CamoquantError, match="CUDA"):
        runner.create_onnx_runner(onnx.load(tiny_onnx_files["fp32"]), None, "cuda")


def list_imported_modules(script, *arguments):
    """Run `script` with `arguments` in a subprocess and return the names in `sys.modules` at exit."""
    exit_hook = "import atexit, sys; atexit.register(lambda: print(*sys.modules))\n"
    command = [sys.executable, "-c", exit_hook + script, *map(str, arguments)]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


CLI_SCRIPT = "from camoquant.cli import main; main()"


def test_help_does_not_import_numpy_torch_or_pydantic():
    assert not list_imported_modules(CLI_SCRIPT, "--help") & {"numpy", "torch", "pydantic"}


def test_predicting_from_an_onnx_file_imports_no_torch(tiny_onnx_files, synthetic_dataset, tmp_path):
    imported_modules = list_imported_modules(
        CLI_SCRIPT, "predict", tiny_onnx_files["fp16"], synthetic_dataset, "-o", tmp_path
    )
    assert "onnxruntime" in imported_modules and not imported_modules & {"torch", "scipy", "sympy"}


def test_predicting_from_an_engine_imports_neither_torch_nor_the_polygraphy_backend(
    tensorrt_builder, tiny_onnx_files, synthetic_dataset, tmp_path
):
    """The GPU check, the engine's execution context and its CUDA graph are mocked, so no GPU is required."""
    camoquant.build(tiny_onnx_files["fp16"], tmp_path / "tiny.engine", mode="native")
    mock_gpu_script = f"""
from unittest import mock
import {tensorrt_builder[0]} as trt
from camoquant._utils import gpu
from camoquant.backends import factory
from camoquant.backends.tensorrt import runner as engine_runner
factory.require_runnable_engine = gpu.require_supported_driver = mock.Mock()
engine = mock.Mock(num_io_tensors=1)
engine.get_tensor_name.return_value, engine.get_tensor_dtype.return_value = "image", trt.float32
engine.get_tensor_mode.return_value = trt.TensorIOMode.INPUT
trt.Runtime = lambda logger: mock.Mock(deserialize_cuda_engine=lambda serialized: engine)
run_inference = lambda feed: {{"prediction": feed["image"][:, :1]}}
engine_runner.EngineExecutor = lambda context, shapes, *_, **__: mock.Mock(
    input_shapes=shapes, run_inference=run_inference
)
"""
    imported_modules = list_imported_modules(
        mock_gpu_script + CLI_SCRIPT, "predict", tmp_path / "tiny.engine", synthetic_dataset, "-o", tmp_path
    )
    # Polygraphy's CUDA wrapper does not find the runtime library of the CUDA 13 wheels.
    assert not imported_modules & {"torch", "polygraphy.backend.trt"}
    assert len(list(tmp_path.glob("*.png"))) == 6
