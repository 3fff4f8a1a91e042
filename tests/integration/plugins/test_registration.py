"""Tests that loading the plugin library registers its creators.

Each case runs in a separate process, because the plugin registries are global.
"""

import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from camoquant.backends.tensorrt import target
from camoquant.backends.tensorrt.builder import prepare_builder_environment
from camoquant.serialization.onnx_file import list_custom_nodes
from support.fused_op_cases import FUSED_OP_NAMES

TENSORRT_MODULE_NAMES = ["tensorrt_rtx", "tensorrt_lean"]  # tensorrt_lean has the plugin registry of TensorRT 11.
COUNT_CREATORS_STATEMENT = (
    "print(sum(creator.plugin_namespace == 'camoquant' for creator in trt.get_plugin_registry().all_creators))"
)


@pytest.fixture(scope="module")
def library_path(tensorrt_builder, tensorrt_include_directory):
    return target.choose_target("plugin", ()).library


def run_python(*statements, library_path):
    command = [sys.executable, "-c", "\n".join(["import ctypes, sys", *statements]), library_path]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return result.stdout.splitlines()[-1], result.stderr


@pytest.mark.parametrize("module_name", TENSORRT_MODULE_NAMES)
@pytest.mark.parametrize(
    "load_statement", ["ctypes.CDLL(sys.argv[1])", "assert trt.get_plugin_registry().load_library(sys.argv[1])"]
)
def test_every_creator_is_registered_once(library_path, module_name, load_statement):
    creator_count, stderr = run_python(
        f"import {module_name} as trt", load_statement, COUNT_CREATORS_STATEMENT, library_path=library_path
    )
    assert int(creator_count) == len(FUSED_OP_NAMES) and "camoquant" not in stderr and "exists already" not in stderr


def test_creators_stay_registered_after_dlclose(library_path):
    close_statement = "import _ctypes; _ctypes.dlclose(ctypes.CDLL(sys.argv[1])._handle)"
    creator_count, _ = run_python(
        "import tensorrt_rtx as trt", close_statement, COUNT_CREATORS_STATEMENT, library_path=library_path
    )
    assert int(creator_count) == len(FUSED_OP_NAMES)


def test_loading_without_tensorrt_prints_one_warning_line(library_path):
    block_imports_statement = "sys.modules.update(tensorrt=None, tensorrt_rtx=None)"
    _, stderr = run_python(
        block_imports_statement, "ctypes.CDLL(sys.argv[1])", "print('done')", library_path=library_path
    )
    assert stderr.startswith("camoquant: no plugin is registered") and stderr.count("\n") == 1


def test_polygraphy_builds_an_engine_with_the_plugins(tensorrt_builder, library_path, tiny_onnx_files, tmp_path):
    """Polygraphy loads the plugin library before importing TensorRT."""
    environment = prepare_builder_environment(tensorrt_builder[0], tmp_path)
    environment["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(tensorrt_builder[0] == target.TENSORRT_RTX_BUILDER))
    command = [
        Path(sys.executable).with_name("polygraphy"),
        "convert",
        tiny_onnx_files["fp16"],
        "--plugins",
        library_path,
    ]
    command += ["--convert-to=trt", "-o", tmp_path / "tiny.engine", "-vv"]
    log = subprocess.run(command, env=environment, capture_output=True, text=True).stdout
    assert log.count("Successfully created plugin") == len(list_custom_nodes(onnx.load(tiny_onnx_files["fp16"])))
