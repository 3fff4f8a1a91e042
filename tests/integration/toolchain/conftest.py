"""Fixtures that create a fake CUDA driver and executable shell scripts."""

import subprocess

import pytest

DRIVER_SOURCE = """
extern "C" {
int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { *version = VERSION; return STATUS; }
int cuDeviceGet(int* device, int) { *device = 0; return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int) { *value = attribute == 75 ? 8 : 9; return 0; }
}
"""


@pytest.fixture
def compile_driver(tmp_path):
    """Return a function that compiles a fake libcuda.so.1 with one sm_89 device, and returns its path."""

    def compile_library(version, status=0):
        library_path = tmp_path / "driver" / "libcuda.so.1"
        library_path.parent.mkdir()
        command = [
            "g++",
            "-shared",
            "-fPIC",
            f"-DVERSION={version}",
            f"-DSTATUS={status}",
            "-xc++",
            "-",
            "-o",
            library_path,
        ]
        subprocess.run(command, input=DRIVER_SOURCE, text=True, check=True)
        return library_path

    return compile_library


@pytest.fixture
def write_script():
    """Return a function that writes an executable shell script, and returns its path."""

    def write_executable(path, body):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        return path

    return write_executable
