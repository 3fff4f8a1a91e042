"""Tests of CUDA driver detection and of the findings that `doctor` reports."""

import ctypes
import re
import sys
from types import SimpleNamespace

import pytest

from camoquant._utils import gpu, packages
from camoquant._utils.errors import UnavailableError
from camoquant.api import doctor

REINSTALL_PATTERN = r"`pip uninstall -y onnxruntime onnxruntime-gpu && pip install .*'onnxruntime-gpu\[cuda,cudnn\]"


@pytest.fixture
def load_driver(compile_driver, monkeypatch):
    def load_library(version, status=0):
        driver = ctypes.CDLL(str(compile_driver(version, status)))
        monkeypatch.setattr(gpu, "_load_driver", lambda: driver)

    return load_library


@pytest.fixture
def run_doctor(cpu_kernels, tensorrt_include_directory):
    return lambda: {finding.name: finding for finding in doctor.doctor().findings}


@pytest.mark.parametrize("version", [13000, 13020])
def test_cuda_13_driver_is_supported(load_driver, version):
    load_driver(version)
    gpu.require_supported_driver()
    assert (gpu.get_driver_version(), gpu.get_compute_capability()) == (version, 89)


def test_older_driver_is_rejected_with_its_version(load_driver):
    load_driver(12080)
    with pytest.raises(UnavailableError, match=r"only CUDA 12\.8\. The CUDA 13 wheels need driver 580 or later"):
        gpu.require_supported_driver()


def test_stub_library_is_not_a_driver(load_driver):
    load_driver(13000, status=34)  # CUDA_ERROR_STUB_LIBRARY
    assert gpu.get_driver_version() is None
    with pytest.raises(UnavailableError, match="No NVIDIA driver"):
        gpu.require_supported_driver()


@pytest.mark.parametrize(
    ("version", "is_present", "expected_detail"), [(13010, True, "CUDA 13.1"), (12040, False, "CUDA 12.4")]
)
def test_doctor_reports_versions_and_origins(load_driver, run_doctor, version, is_present, expected_detail):
    load_driver(version)
    findings = run_doctor()
    assert findings["NVIDIA driver"].present == is_present and expected_detail in findings["NVIDIA driver"].detail
    assert findings["nvcc"].detail.startswith("nvcc 1") and " from " in findings["nvcc"].detail
    assert " headers from " in findings["TensorRT headers"].detail


@pytest.mark.parametrize(
    ("distributions", "providers", "expected_presence", "expected_pattern"),
    [
        (["onnxruntime"], ["CPUExecutionProvider"], (True, False), REINSTALL_PATTERN),
        (["onnxruntime-gpu"], ["CUDAExecutionProvider"], (True, True), "from onnxruntime-gpu 1.32"),
        (
            ["onnxruntime", "onnxruntime-gpu"],
            ["CPUExecutionProvider"],
            (False, False),
            f"overwrite.*{REINSTALL_PATTERN}",
        ),
        (["onnxruntime-gpu"], None, (False, False), "--force-reinstall --no-deps onnxruntime-gpu"),
    ],
    ids=["cpu", "gpu", "overwritten", "files-deleted"],
)
def test_doctor_diagnoses_onnxruntime(
    run_doctor, monkeypatch, distributions, providers, expected_presence, expected_pattern
):
    def get_installed_version(name):
        return f"{name} 1.32" if name in distributions else None

    for module in (doctor, packages):
        monkeypatch.setattr(module, "find_installed_version", get_installed_version)
    monkeypatch.setitem(
        sys.modules, "onnxruntime", providers and SimpleNamespace(get_available_providers=lambda: providers)
    )
    findings = run_doctor()
    assert (findings["ONNX Runtime"].present, findings["CUDA provider"].present) == expected_presence
    assert re.search(expected_pattern, findings["CUDA provider"].detail)
