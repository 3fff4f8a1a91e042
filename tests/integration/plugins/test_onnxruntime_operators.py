"""Tests of the custom operators for ONNX Runtime's CUDA provider.

The emulator build registers the operators for the CPU provider, so ONNX Runtime itself is the test harness.
"""

import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from camoquant._utils.errors import ModelError
from camoquant.backends.native.cmake_project import PLUGIN_SOURCE_DIRECTORY
from camoquant.backends.native.plugin_library import build_emulator_library, build_gpu_library
from camoquant.backends.onnxruntime.runner import KernelLibrary, create_onnx_runner, create_onnx_session
from camoquant.benchmark.layer_profile import profile_onnxruntime_nodes
from camoquant.serialization.calibrated_directory import load_calibrated_directory
from camoquant.serialization.onnx_file import list_custom_nodes, load_onnx
from camoquant.validation.parity.node_parity import check_nodes
from camoquant.validation.parity.onnx_graph import OnnxGraph
from camoquant.validation.parity.tolerances import TOLERANCES
from support.blocks import INPUT_SIZE
from support.markers import parametrize_deployment_artifacts
from support.onnxruntime_headers import fetch_onnxruntime_headers


@pytest.fixture(scope="module")
def emulator_library(tensorrt_include_directory):
    return KernelLibrary(build_emulator_library(tensorrt_include_directory), "the emulator")


@parametrize_deployment_artifacts(
    ["precision", "batch_size"], [("fp16", 2), ("fp32", 1)], slow_cases=[("axisq", "fp16", 2)]
)
def test_every_node_of_an_exported_file_matches_the_simulation(
    emulator_library, deployment_artifacts, precision, batch_size
):
    calibrated_model = load_calibrated_directory(deployment_artifacts[0])
    model = load_onnx(deployment_artifacts[1][precision]).model
    images = np.random.default_rng(0).standard_normal((batch_size, 3, *calibrated_model.processing.size), np.float32)
    checks = check_nodes(
        OnnxGraph(model),
        {"image": torch.from_numpy(images)},
        TOLERANCES[precision],
        lambda probe: create_onnx_runner(probe, emulator_library, runs_once=True),
    )
    assert len(checks) > len(list_custom_nodes(model)) and [check for check in checks if not check.verdict] == []


def test_custom_operators_replace_every_function_body(emulator_library, auto_onnx_files):
    model = onnx.load(auto_onnx_files["fp16"])
    execution_counts = Counter(
        layer_timing.node
        for layer_timing in profile_onnxruntime_nodes(
            model, emulator_library, {"image": torch.zeros(1, 3, *INPUT_SIZE)}
        )
    )
    assert execution_counts >= Counter(node.op_type for node in list_custom_nodes(model))


def test_gpu_library_registers_no_kernel_for_the_cpu_provider(nvcc, auto_onnx_files):
    """The GPU kernels would dereference host pointers. The session must not fall back to the function bodies."""
    library = KernelLibrary(build_gpu_library([80, 120], None), "sm_80, sm_120")
    assert b"CUDAExecutionProvider" in library.path.read_bytes()
    with pytest.raises(ModelError, match="Could not find an implementation for GatherRows_BalancedQuantize"):
        create_onnx_session(onnx.load(auto_onnx_files["fp16"]), library)


def test_kernel_error_names_the_op_type_and_the_attribute(emulator_library, auto_onnx_files):
    model = onnx.load(auto_onnx_files["fp16"])
    node = next(node for node in list_custom_nodes(model) if node.op_type.endswith("BalancedQuantize"))
    next(attribute for attribute in node.attribute if attribute.name == "rotation").i = 7
    with pytest.raises(Exception, match=f"{node.op_type}: rotation=7 must be a power of two that divides channels="):
        create_onnx_session(model, emulator_library).run(None, {"image": np.zeros((1, 3, *INPUT_SIZE), np.float32)})


def test_api_declarations_match_the_onnxruntime_header():
    source_path = Path(__file__).with_name("check_onnxruntime_api.cpp")
    entry_names = [
        line.split(" = {")[0].split()[-1]
        for line in (PLUGIN_SOURCE_DIRECTORY / "onnxruntime/api.h").open()
        if " = {" in line
    ]
    assert len(entry_names) > 20
    entry_checks = " ".join(f"CHECK_ENTRY({name})" for name in entry_names)
    include_options = "-I", PLUGIN_SOURCE_DIRECTORY / "onnxruntime", "-I", fetch_onnxruntime_headers()
    subprocess.run(
        ["c++", "-std=c++17", "-fsyntax-only", *include_options, f"-DCHECK_ENTRIES={entry_checks}", source_path],
        check=True,
    )
