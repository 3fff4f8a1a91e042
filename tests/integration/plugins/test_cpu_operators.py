"""Tests of the CPU library as custom operators in a stock ONNX Runtime session. tests/kernels covers the arithmetic."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from camoquant.serialization.onnx_file import list_custom_nodes, load_onnx
from support.cases import assert_matches_reference
from support.fused_op_cases import generate_fused_op_case, get_supported_dtypes
from support.fused_op_parameters import list_fused_op_parameters
from support.single_node_model import build_single_node_model, run_onnx_session


@pytest.fixture
def create_session(cpu_kernels):
    """Return a function that creates an inference session with the CPU library registered."""

    def create_inference_session(model, **session_options):
        options = onnxruntime.SessionOptions()
        options.register_custom_ops_library(str(cpu_kernels.path))
        for name, value in {"intra_op_num_threads": 1, "log_severity_level": 4, **session_options}.items():
            setattr(options, name, value)
        return onnxruntime.InferenceSession(model, options)

    return create_inference_session


def generate_images(onnx_path, image_count):
    """Return `image_count` Gaussian images of the input size of the model at `onnx_path`."""
    input_size = load_onnx(onnx_path).info.processing.size
    return np.random.default_rng(0).standard_normal((image_count, 3, *input_size), np.float32)


@pytest.mark.parametrize("name", list_fused_op_parameters())
def test_every_fused_op_matches_the_reference(create_session, name):
    for seed, dtype in enumerate(get_supported_dtypes(name), 40):
        case = generate_fused_op_case(name, dtype, seed)
        model, feed = build_single_node_model(*case, initializer_names=["weights", "output_weights"])
        assert_matches_reference(*case, run_onnx_session(create_session(model), feed))


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_every_custom_node_runs_on_its_kernel(create_session, deployment_artifacts, precision, tmp_path):
    onnx_path = deployment_artifacts[1][precision]
    session = create_session(onnx_path, enable_profiling=True, profile_file_prefix=str(tmp_path / "profile"))
    session.run(None, {"image": generate_images(onnx_path, 1)})
    event_names = {event["name"] for event in json.loads(Path(session.end_profiling()).read_bytes())}
    assert {f"{node.name}_kernel_time" for node in list_custom_nodes(onnx.load(onnx_path))} <= event_names


def test_results_are_independent_of_thread_count_and_concurrent_runs(create_session, deployment_artifacts):
    onnx_path = deployment_artifacts[1]["fp16"]
    feeds = [{"image": generate_images(onnx_path, image_count)} for image_count in (40, 1, 7, 40, 3, 16)]
    single_thread_session, shared_session = create_session(onnx_path), create_session(onnx_path, intra_op_num_threads=3)
    with ThreadPoolExecutor(3) as pool:
        for feed, [actual] in zip(feeds, pool.map(lambda feed: shared_session.run(None, feed), feeds), strict=True):
            np.testing.assert_array_equal(actual, single_thread_session.run(None, feed)[0])


def test_library_starts_no_threads(create_session, blocks_onnx_files):
    session = create_session(blocks_onnx_files["fp16"], intra_op_num_threads=2)
    initial_threads = set(Path("/proc/self/task").iterdir())
    session.run(None, {"image": generate_images(blocks_onnx_files["fp16"], 8)})
    assert set(Path("/proc/self/task").iterdir()) <= initial_threads


def test_non_initializer_weights_are_rejected(create_session):
    with pytest.raises(Exception, match="camoquant LowBitGemm: the weights must be an initializer"):
        create_session(build_single_node_model(*generate_fused_op_case("LowBitGemm"))[0])


@pytest.mark.parametrize(
    ("corrupt_attribute", "message"),
    [
        (lambda attribute: setattr(attribute, "name", "other"), "attribute channels"),
        (lambda attribute: setattr(attribute, "i", attribute.i + 64), r"codes has shape \[.*\] for channels=\d+\.$"),
    ],
)
def test_corrupted_attribute_is_rejected(create_session, corrupt_attribute, message):
    serialized_model, feed = build_single_node_model(
        *generate_fused_op_case("LowBitConv"), initializer_names=["weights"]
    )
    model = onnx.load_from_string(serialized_model)
    corrupt_attribute(next(attribute for attribute in model.graph.node[0].attribute if attribute.name == "channels"))
    with pytest.raises(Exception, match=f"camoquant LowBitConv: .*{message}"):
        create_session(model.SerializeToString()).run(None, feed)


def test_avx512_and_vnni_instructions_occur_only_in_internal_linkage_functions(cpu_kernels):
    """The linker keeps one copy of each inline function, and that copy must run on every processor."""
    disassembly = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", cpu_kernels.path], text=True)
    functions = re.findall(r"^[0-9a-f]+ <(.*)>:\n((?:.+\n)+)", disassembly, re.MULTILINE)
    extended_isa_functions = [
        name
        for name, function_disassembly in functions
        if re.search(r"vpdpbusd|%zmm|%k[0-7]|%[xy]mm(1[6-9]|[23]\d)", function_disassembly)
    ]
    assert len(extended_isa_functions) > 20
    assert [name for name in extended_isa_functions if "_GLOBAL__N_" not in name] == []
