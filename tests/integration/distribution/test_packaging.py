"""Tests of the wheel's contents, the optional dependencies and the C++ example."""

import os
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from camoquant._utils import packages

REPOSITORY_ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """The wheel, unpacked outside the checkout."""
    directory = tmp_path_factory.mktemp("wheel")
    build_command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", directory]
    subprocess.run(build_command, cwd=REPOSITORY_ROOT, check=True, capture_output=True)
    zipfile.ZipFile(next(directory.glob("*.whl"))).extractall(directory / "site")
    return directory / "site"


def test_wheel_contains_every_source_file_and_the_license(site_directory):
    for source_directory, package_directory in (
        (REPOSITORY_ROOT / "plugins", "camoquant/plugins"),
        (REPOSITORY_ROOT / "exporter" / "camoquant", "camoquant"),
    ):
        relative_paths = [
            path.relative_to(source_directory)
            for path in source_directory.rglob("*.*")
            if "__pycache__" not in path.parts
        ]
        assert (
            len(relative_paths) > 50
            and [name for name in relative_paths if not (site_directory / package_directory / name).is_file()] == []
        )
    assert (site_directory / "camoquant" / "py.typed").is_file()
    assert {path.name for path in site_directory.glob("*.dist-info/licenses/*")} == {"LICENSE", "NOTICE"}


def test_base_install_predicts_and_reports_the_missing_extra(
    cpu_kernels, site_directory, tiny_onnx_files, synthetic_dataset, tmp_path
):
    block_imports_statement = f"import sys; sys.modules.update(dict.fromkeys({packages.CALIBRATE_EXTRA_MODULES}))\n"
    program = (
        block_imports_statement
        + f"import camoquant.cli; assert {str(site_directory)!r} in camoquant.__file__; camoquant.cli.main()"
    )

    def run_cli(*arguments):
        command = [sys.executable, "-c", program, *arguments]
        environment = os.environ | {"PYTHONPATH": str(site_directory)}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert "native kernels" in run_cli("predict", tiny_onnx_files["fp16"], synthetic_dataset, "-o", "masks").stdout
    assert "tritonserver" in run_cli("triton", tiny_onnx_files["fp16"], "-o", "models").stdout
    assert "CPU kernels" in run_cli("doctor").stdout
    for result in (run_cli("demo"), run_cli("predict", "swin-tiny-cod", synthetic_dataset, "-o", "masks")):
        assert result.returncode == 2
        assert re.fullmatch(
            r"Error: This needs \w+, from the extra 'calibrate'. Run `pip install .+`.\n", result.stderr
        )


def test_calibrate_extra_matches_its_module_list():
    def normalize_distribution_name(requirement):
        return re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")

    distributions_by_module = metadata.packages_distributions()
    extra_requirements = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]["calibrate"]
    assert {
        normalize_distribution_name(distributions_by_module[module][0]) for module in packages.CALIBRATE_EXTRA_MODULES
    } == set(map(normalize_distribution_name, extra_requirements))


def test_install_command_lists_only_missing_requirements(monkeypatch):
    monkeypatch.setattr(packages, "find_installed_version", lambda requirement: "torch" not in requirement)
    assert packages.format_install_command("calibrate") == "`pip install 'torch>=2.16'`"


def test_cpp_example_compiles_and_reports_invalid_engines(nvcc, tensorrt_include_directory, tmp_path):
    """The example links against TensorRT-RTX, which needs no GPU for these error paths."""
    library_path = next(
        package_path.locate()
        for package_path in metadata.files("tensorrt_rtx_cu13_libs")
        if package_path.match("libtensorrt_rtx.*")
    )
    options = [
        "-std=c++17",
        "-I",
        tensorrt_include_directory,
        "-Xlinker",
        library_path,
        "-Xlinker",
        f"-rpath={library_path.parent}",
    ]
    subprocess.run(
        [nvcc, REPOSITORY_ROOT / "examples" / "run_engine.cpp", *options, "-o", tmp_path / "run"], check=True
    )
    result = subprocess.run([tmp_path / "run", tmp_path / "absent.engine"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "Cannot read the engine.\n")
    result = subprocess.run([tmp_path / "run", __file__], capture_output=True, text=True)
    assert result.returncode == 1 and "the headers of another TensorRT version" in result.stderr
