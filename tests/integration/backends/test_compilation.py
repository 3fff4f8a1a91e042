"""Tests of the compile cache's integrity and the lifetime of child processes."""

import os
import select
import subprocess
import sys
from pathlib import Path

import pytest

from camoquant.backends.native.cmake_project import PLUGIN_SOURCE_DIRECTORY, CMakeProject

PARENT_PROGRAM = """
import sys
from camoquant.backends.native.cmake_project import CMakeProject
CMakeProject.run_command(None, "/bin/sh", "-c", 'exec 3>"$0"; sleep 60 & echo started >&3; wait', sys.argv[1])
"""


def test_child_and_grandchild_exit_when_parent_is_killed(tmp_path):
    """Both processes keep a FIFO open, so the reader gets end-of-file only after both have exited."""
    os.mkfifo(fifo := tmp_path / "fifo")
    with (
        os.fdopen(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reader,
        subprocess.Popen([sys.executable, "-c", PARENT_PROGRAM, fifo]) as parent_process,
    ):
        try:
            assert select.select([reader], [], [], 30)[0] and reader.read() == b"started\n"
            assert reader.read() is None
        finally:
            parent_process.kill()
        assert select.select([reader], [], [], 30)[0] and reader.read() == b""


@pytest.mark.parametrize(
    ("corrupt_content", "has_checksum", "expected_build_count"),
    [
        (lambda library_bytes: library_bytes, True, 1),
        (lambda library_bytes: library_bytes, False, 1),
        (lambda library_bytes: library_bytes[:-5000], True, 2),
        (lambda library_bytes: library_bytes[:-5000], False, 2),
        (lambda library_bytes: b"", False, 2),
        (lambda library_bytes: library_bytes[:8192] + b"\xff" * 4096 + library_bytes[12288:], True, 2),
    ],
)
def test_only_corrupted_library_is_rebuilt(
    cpu_kernels, tmp_path, monkeypatch, corrupt_content, has_checksum, expected_build_count
):
    library_bytes = cpu_kernels.path.read_bytes()
    build_directories = []

    def run_cmake(project, cmake, action, directory, *options):
        if action == "--build":
            build_directories.append(directory)
            Path(directory).mkdir()
            Path(directory, project.library_filename).write_bytes(library_bytes)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(CMakeProject, "run_command", run_cmake)
    project = CMakeProject("a library", PLUGIN_SOURCE_DIRECTORY / "cpu", "libtest.so", ())
    library_path = project.build_cached_library([], list)
    library_path.write_bytes(corrupt_content(library_bytes))
    if not has_checksum:
        library_path.with_suffix(".so.crc32").unlink()
    assert project.build_cached_library([], list).read_bytes() == library_bytes
    assert len(build_directories) == expected_build_count and not build_directories[-1].exists()
