"""Tests of tools/install, in a minimal checkout with a stub uv that logs its arguments and installs nothing."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from camoquant._utils import gpu

REPOSITORY_ROOT = Path(__file__).parents[3]
PYTHON_VERSION = (REPOSITORY_ROOT / ".python-version").read_text().strip()
UV_SCRIPT = """echo "$*" >>uv.log
case "$1 $2 $*" in
"pip show "*) [ -e "$6.installed" ] ;;
venv*) mkdir -p .venv/bin && ln -s "$TEST_PYTHON" .venv/bin/python && cp "$0" .venv/bin/uv ;;
esac"""


@pytest.fixture
def checkout(tmp_path):
    directory = tmp_path / "check out"
    (directory / "tools").mkdir(parents=True)
    for name in ("tools/install", ".python-version"):
        shutil.copy(REPOSITORY_ROOT / name, directory / name)
    (directory / "exporter").symlink_to(REPOSITORY_ROOT / "exporter")
    return directory


@pytest.fixture
def virtual_environment(checkout, write_script):
    write_script(checkout / ".venv" / "bin" / "uv", UV_SCRIPT)
    (checkout / ".venv" / "bin" / "python").symlink_to(sys.executable)
    return checkout / ".venv"


def run_install(checkout, *arguments, **environment_variables):
    command = [checkout / "tools" / "install", *arguments]
    return subprocess.run(command, env=os.environ | environment_variables, capture_output=True, text=True)


def read_uv_log(checkout):
    return (checkout / "uv.log").read_text()


def test_requested_extras_are_installed_without_a_gpu(checkout, virtual_environment):
    assert run_install(checkout, "rtx", "dev", CUDA_VISIBLE_DEVICES="").returncode == 0
    uv_log = read_uv_log(checkout)
    assert "--editable .[calibrate,dev,rtx]\n" in uv_log and "--group no-deps" in uv_log and "--excludes" not in uv_log


@pytest.mark.parametrize(("driver_version", "is_warning_expected"), [(13000, False), (12080, True)])
def test_gpu_host_installs_tensorrt_and_onnxruntime_gpu(
    checkout, virtual_environment, compile_driver, driver_version, is_warning_expected
):
    (checkout / "onnxruntime.installed").touch()
    result = run_install(checkout, LD_LIBRARY_PATH=str(compile_driver(driver_version).parent))
    *_, uninstall_command, install_command = read_uv_log(checkout).splitlines()
    assert result.returncode == 0
    assert uninstall_command.startswith("pip uninstall") and uninstall_command.endswith("onnxruntime onnxruntime-gpu")
    assert "--excludes" in install_command and install_command.endswith(".[calibrate,cuda,tensorrt]")
    assert (f"only CUDA {gpu.format_cuda_version(driver_version)}" in result.stderr) == is_warning_expected


def test_existing_onnxruntime_gpu_is_not_overwritten(checkout, virtual_environment):
    (checkout / "onnxruntime-gpu.installed").touch()
    assert run_install(checkout, CUDA_VISIBLE_DEVICES="").returncode == 0
    assert "--excludes" in read_uv_log(checkout) and "uninstall" not in read_uv_log(checkout)


def test_environment_of_another_python_version_is_preserved(checkout, write_script):
    python_path = write_script(checkout / ".venv" / "bin" / "python", '[ "$1" = --version ] && echo Python 3.15.1')
    result = run_install(checkout)
    assert result.returncode == 1 and f"has Python 3.15.1, but camoquant needs Python {PYTHON_VERSION}" in result.stderr
    assert python_path.is_file()


def test_failing_shim_falls_back_to_uv(checkout, tmp_path, write_script):
    write_script(tmp_path / "bin" / f"python{PYTHON_VERSION}", "exit 127")
    write_script(tmp_path / "bin" / "uv", UV_SCRIPT)
    for name in ("bash", "cp", "dirname", "ln", "mkdir", "mktemp", "paste", "rm", "sed", "sort"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    result = run_install(checkout, PATH=str(tmp_path / "bin"), TEST_PYTHON=sys.executable)
    assert result.returncode == 0, result.stderr
    assert f"--python {PYTHON_VERSION} .venv\n" in read_uv_log(checkout) and "--editable" in read_uv_log(checkout)
