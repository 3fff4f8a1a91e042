"""Tests of the nvcc search order, and of linking with the nvcc from NVIDIA's wheel."""

import ctypes
import subprocess
from importlib import metadata
from types import SimpleNamespace

import pytest

from camoquant._utils.errors import UnavailableError
from camoquant.backends.native import toolchain
from camoquant.backends.native.cmake_project import find_cmake

CMAKE_PROJECT = """
cmake_minimum_required(VERSION 3.22)
set(CMAKE_CUDA_ARCHITECTURES 80)
project(probe LANGUAGES CUDA)
add_library(probe SHARED probe.cu)
"""
PROBE_SOURCE = """
#include <cuda/std/cstdint>
__global__ void store_one(cuda::std::int32_t* output) { *output = 1; }
extern "C" const char* get_error_name() { return cudaGetErrorName(cudaSuccess); }
"""


@pytest.fixture
def install_nvcc(tmp_path, monkeypatch, write_script):
    """Replace the host's toolkits with empty directories, and return a function that installs a stub nvcc in one."""
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(tmp_path / "path" / "bin"))
    monkeypatch.setattr(toolchain, "DEFAULT_TOOLKIT_DIRECTORY", tmp_path / "default")
    return lambda name, release: write_script(tmp_path / name / "bin" / "nvcc", f"echo 'tools, release {release}, V'")


def test_nvcc_search_order_is_cuda_home_path_default_wheel(install_nvcc):
    assert toolchain.resolve_nvcc().origin == "NVIDIA's wheel"
    for name in ("default", "path", "home"):
        path = install_nvcc(name, "12.8")
        assert toolchain.find_nvcc() == path
    assert str(toolchain.resolve_nvcc()) == f"nvcc 12.8 from CUDA_HOME ({path})"


@pytest.mark.parametrize("release", ["12.6", "unparsable"])
def test_unusable_system_nvcc_is_skipped_for_the_wheel(install_nvcc, release):
    install_nvcc("path", release)
    assert toolchain.resolve_nvcc().origin == "NVIDIA's wheel"


def test_error_names_the_rejected_nvcc_and_the_wheel(install_nvcc, monkeypatch):
    path = install_nvcc("path", "11.8")
    monkeypatch.setattr(toolchain, "metadata", SimpleNamespace(distributions=lambda name: []))
    with pytest.raises(UnavailableError, match=rf"12\.8 or later.*{path} is version 11\.8.*pip install 'cuda-toolkit"):
        toolchain.find_nvcc()


def test_wheel_nvcc_links_a_library_with_the_static_runtime(tmp_path):
    toolkit_directory = tmp_path / "path with spaces"
    toolkit_directory.symlink_to(metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13"))
    (tmp_path / "CMakeLists.txt").write_text(CMAKE_PROJECT)
    (tmp_path / "probe.cu").write_text(PROBE_SOURCE)
    options = toolchain.get_nvcc_cmake_options(toolkit_directory / "bin" / "nvcc")
    subprocess.run([find_cmake(), "-S", tmp_path, "-B", tmp_path / "build", *options], check=True)
    subprocess.run([find_cmake(), "--build", tmp_path / "build"], check=True)
    library_path = tmp_path / "build" / "libprobe.so"
    get_error_name = ctypes.CDLL(str(library_path)).get_error_name
    get_error_name.restype = ctypes.c_char_p
    assert get_error_name() == b"cudaSuccess"
    assert b"libcudart.so" not in subprocess.check_output(["ldd", library_path])
