"""Shared fixtures. Most imports are local, because tests/kernels must also run where only torch is installed."""

import functools
import gc
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import camoquant
from support.shared_artifacts import copy_shared_artifacts

CPU_BACKENDS = ("emulator", "avx2", "avx512", "avx-vnni", "avx512-vnni")
LONG_TEST_FILENAMES = ("test_reference_model.py", "test_manual.py")
"""These contain tests that take minutes. They run first, because at the end one worker would run them alone."""

# Imports and traces allocate millions of small objects. At the default threshold, GC takes 1/7 of the run time.
gc.set_threshold(100_000)


def pytest_addoption(parser):
    parser.addoption("--kernels", action="append", choices=["cuda", *CPU_BACKENDS], help="kernel backend to test")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", metafunc.config.getoption("--kernels") or CPU_BACKENDS)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in LONG_TEST_FILENAMES)


@pytest.fixture(autouse=True)
def set_random_seed():
    torch.manual_seed(0)


def _resolve_tool_or_skip(resolve_tool):
    """Return `resolve_tool()`, or skip if the tool is missing. In CI, fail instead, so that no skip goes unnoticed."""
    try:
        return resolve_tool()
    except camoquant.CamoquantError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


@pytest.fixture(scope="session")
def nvcc():
    from camoquant.backends.native.toolchain import find_nvcc

    return _resolve_tool_or_skip(find_nvcc)


@pytest.fixture(scope="session")
def cpu_kernels():
    from camoquant.backends.native.cpu_library import load_cpu_library

    return _resolve_tool_or_skip(load_cpu_library)


@pytest.fixture(scope="session")
def tensorrt_include_directory(nvcc):
    from camoquant.backends.native.tensorrt_headers import resolve_tensorrt_headers

    return _resolve_tool_or_skip(resolve_tensorrt_headers).directory


@pytest.fixture(scope="session")
def tensorrt_builder():
    from camoquant.backends.tensorrt.target import choose_builder

    return _resolve_tool_or_skip(lambda: choose_builder(()))


def _get_directory_from_environment(variable_name, content_description):
    return Path(
        os.environ.get(variable_name)
        or pytest.skip(f"{variable_name} is not set to a directory with {content_description}")
    )


@pytest.fixture(scope="session")
def research_data_directory():
    return _get_directory_from_environment("CAMOQUANT_TEST_DATA", "the research-only data")


@pytest.fixture(scope="session")
def reference_outputs_directory():
    return _get_directory_from_environment("CAMOQUANT_TEST_MODELS", "the published models' state dict keys and logits")


@pytest.fixture(scope="session")
def synthetic_dataset(tmp_path_factory):
    from camoquant.data.synthetic import write_synthetic_samples

    directory = tmp_path_factory.mktemp("synthetic")
    write_synthetic_samples(directory, 6, seed=0)
    return directory


@pytest.fixture(scope="session")
def tiny_directory(tmp_path_factory, synthetic_dataset):
    """TinyNet calibrated by tdq, with DCRP and percentile clipping enabled to cover every branch of the quantizer."""
    from support.tiny import INPUT_SIZE, create_tiny_model

    options = {"size": INPUT_SIZE, "method": "tdq", "dcrp": "guarded", "percentile": 96}
    return _calibrate_model(tmp_path_factory, "calibrated", create_tiny_model, synthetic_dataset, **options)[0]


@pytest.fixture(scope="session")
def tiny_onnx_files(tmp_path_factory, tiny_directory):
    return _export_onnx_files(tmp_path_factory, "tiny", tiny_directory)


@pytest.fixture(scope="session")
def axisq_calibration(tmp_path_factory, synthetic_dataset):
    """The calibrated directory and its report. The tile is smaller than the grid, so a feature map has several."""
    from support.pyramid import AXISQ_OPTIONS, create_pyramid_model, use_short_schedule

    options = {"bits": "w3a2", "tile": (4, 5), **AXISQ_OPTIONS}
    with use_short_schedule():
        return _calibrate_model(tmp_path_factory, "axisq", create_pyramid_model, synthetic_dataset, **options)


@pytest.fixture(scope="session")
def axisq_directory(axisq_calibration):
    return axisq_calibration[0]


@pytest.fixture(scope="session")
def axisq_onnx_files(tmp_path_factory, axisq_directory):
    return _export_onnx_files(tmp_path_factory, "axisq", axisq_directory)


@pytest.fixture(scope="session")
def blocks_directory(tmp_path_factory, synthetic_dataset):
    from support.blocks import INPUT_SIZE, create_blocks_model

    options = {"size": INPUT_SIZE, "method": "tdq", "dcrp": "off"}
    return _calibrate_model(tmp_path_factory, "blocks", create_blocks_model, synthetic_dataset, **options)[0]


@pytest.fixture(scope="session")
def blocks_onnx_files(tmp_path_factory, blocks_directory):
    return _export_onnx_files(tmp_path_factory, "blocks", blocks_directory)


@pytest.fixture(scope="session")
def auto_directory(tmp_path_factory, synthetic_dataset):
    from support.blocks import INPUT_SIZE, create_blocks_model
    from support.pyramid import use_short_schedule

    options = {"size": INPUT_SIZE, "bits": "w3a3"}
    with use_short_schedule():
        return _calibrate_model(tmp_path_factory, "auto", create_blocks_model, synthetic_dataset, **options)[0]


@pytest.fixture(scope="session")
def auto_onnx_files(tmp_path_factory, auto_directory):
    return _export_onnx_files(tmp_path_factory, "auto", auto_directory)


@pytest.fixture(params=["tiny", "axisq", pytest.param("blocks", marks=pytest.mark.slow), "auto"])
def deployment_artifacts(request):
    """A calibrated directory and its ONNX files by precision. The cases cover each method's ops and every fusion."""
    return request.getfixturevalue(f"{request.param}_directory"), request.getfixturevalue(f"{request.param}_onnx_files")


@pytest.fixture(scope="session")
def get_signature_artifacts(tmp_path_factory):
    """A function that calibrates (with tdq) and exports a key of `SIGNATURE_CASES`, once per test session."""
    from support.signatures import SIGNATURE_CASES

    @functools.cache
    def create_artifacts(case_name):
        case = SIGNATURE_CASES[case_name]

        def write_artifacts(root):
            data, directory = case.write_dataset(root / "data"), root / "calibrated"
            camoquant.quantize(case.create_network(), data, directory, method="tdq", dcrp="off", **case.options)
            onnx_path = camoquant.export(directory, root / "model.onnx").path
            return [path.relative_to(root) for path in (data, directory, onnx_path)]

        root, relative_paths = copy_shared_artifacts(tmp_path_factory, case_name, write_artifacts)
        data, directory, onnx_path = (root / path for path in relative_paths)
        return SimpleNamespace(case=case, data=data, directory=directory, onnx_path=onnx_path)

    return create_artifacts


@pytest.fixture(params=["semantic", "features", "rgbd", "prompt"])
def signature_artifacts(request, get_signature_artifacts):
    """The `case`, `data`, calibrated `directory` and FP16 `onnx_path` of each task and kind of signature."""
    return get_signature_artifacts(request.param)


def _calibrate_model(tmp_path_factory, name, create_model, data, **options):
    """Return the calibrated directory and its report."""
    return copy_shared_artifacts(
        tmp_path_factory, name, lambda directory: camoquant.quantize(create_model(), data, directory, **options)
    )


def _export_onnx_files(tmp_path_factory, name, calibrated_directory):
    filenames = {precision: f"{precision}.onnx" for precision in ("fp16", "fp32")}

    def write_files(output_directory):
        for precision, filename in filenames.items():
            camoquant.export(calibrated_directory, output_directory / filename, precision=precision)

    directory, _ = copy_shared_artifacts(tmp_path_factory, f"exported-{name}", write_files)
    return {precision: directory / filename for precision, filename in filenames.items()}
