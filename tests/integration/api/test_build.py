"""Tests of `build`: builder selection, plugin engines, engine metadata and batch profiles."""

import importlib
import json
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import onnx
import pytest

import camoquant
from camoquant._utils import gpu
from camoquant._utils.errors import ArtifactError, BuildError, SettingError, UnavailableError
from camoquant.backends.native.plugin_library import build_emulator_library
from camoquant.backends.native.tensorrt_headers import resolve_tensorrt_headers
from camoquant.backends.tensorrt import target
from camoquant.backends.tensorrt.builder import build_engine, describe_failure, prepare_builder_environment
from camoquant.backends.tensorrt.builder_process import BatchProfile, BuildJob, configure_builder, set_batch_profile
from camoquant.serialization.engine_file import load_engine
from camoquant.serialization.onnx_file import list_custom_nodes

pytestmark = pytest.mark.usefixtures("tensorrt_builder")

PRINT_SHAPES_PROGRAM = """
import importlib, json, sys
trt = importlib.import_module(sys.argv[1])
logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
builder = trt.Builder(logger)
if sys.argv[3:]:
    builder.get_plugin_registry().load_library(sys.argv[3])
network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
parser = trt.OnnxParser(network, logger)
assert parser.parse_from_file(sys.argv[2])
outputs = map(network.get_output, range(network.num_outputs))
print(json.dumps({tensor.name: list(tensor.shape)[1:] for tensor in outputs}))
"""


@pytest.fixture(scope="module")
def engine_path(tensorrt_builder, tensorrt_include_directory, tiny_onnx_files, tmp_path_factory):
    path = tmp_path_factory.mktemp("engine") / "tiny.engine"
    camoquant.build(tiny_onnx_files["fp32"], path, mode="plugin")
    return path


def test_plugin_engine_embeds_library_and_has_metadata(engine_path):
    content, engine_info = load_engine(engine_path)
    assert (engine_info.mode, engine_info.plugin_layers, engine_info.processing.size) == ("plugin", 9, (38, 50))
    assert target.choose_target("plugin", ()).library.read_bytes() in content
    assert engine_info.builder_version[0].isdigit()
    resolved_headers = resolve_tensorrt_headers()
    assert (engine_info.headers.origin, engine_info.headers.version) == (
        resolved_headers.origin,
        resolved_headers.version,
    )
    assert f"headers of TensorRT {resolved_headers.version}, from" in str(engine_info)
    assert ("NOT run" in str(engine_info)) == (gpu.get_compute_capability() not in engine_info.architectures)


@pytest.mark.parametrize("mode", ["plugin", "native"])
def test_tensorrt_infers_the_same_shapes_as_torch(tensorrt_include_directory, deployment_artifacts, tmp_path, mode):
    """TensorRT's parser silently drops some attributes of function bodies, which would change the shapes."""
    model = onnx.load(deployment_artifacts[1]["fp16"])
    custom_output_names = {node.output[0] for node in list_custom_nodes(model)}
    model.graph.output.extend(value for value in model.graph.value_info if value.name in custom_output_names)
    onnx.save(model, tmp_path / "marked_outputs.onnx")
    build_target = target.choose_target(mode, ())
    command = [
        sys.executable,
        "-c",
        PRINT_SHAPES_PROGRAM,
        build_target.builder,
        tmp_path / "marked_outputs.onnx",
        *filter(None, [build_target.library]),
    ]
    shape_by_output_name = json.loads(
        subprocess.check_output(command, env=prepare_builder_environment(build_target.builder, tmp_path))
    )
    assert len(shape_by_output_name) == len(custom_output_names) + 1 > 7
    assert shape_by_output_name == {
        value.name: [dimension.dim_value for dimension in value.type.tensor_type.shape.dim[1:]]
        for value in model.graph.output
    }


def test_fallback_to_function_body_fails_plugin_build(tensorrt_include_directory, tiny_onnx_files, tmp_path):
    model = onnx.load(tiny_onnx_files["fp16"])
    node = next(node for node in model.graph.node if node.name.startswith("qkv/"))
    next(attribute for attribute in node.attribute if attribute.name == "plugin_version").s = b"99"
    onnx.save(model, tmp_path / "newer.onnx")
    with pytest.raises(BuildError, match=r"1 of \d+ custom nodes are not plugin layers, such as qkv/Norm_"):
        camoquant.build(tmp_path / "newer.onnx", tmp_path / "newer.engine", mode="plugin")
    assert not (tmp_path / "newer.engine").exists()


def test_builder_accepts_plugins_with_custom_tactics(tensorrt_include_directory, tiny_onnx_files):
    """The plugins report tactics only if a GPU is present, and the emulator library reports a GPU."""
    build_target = replace(
        target.choose_target("native", ()), library=build_emulator_library(tensorrt_include_directory)
    )
    if build_target.builder != target.TENSORRT_RTX_BUILDER:
        pytest.skip("TensorRT would run the emulator's kernels on GPU memory")
    serialized_engine, _ = build_engine(onnx.load(tiny_onnx_files["fp16"]), build_target, BatchProfile(opt=1, max=2))
    assert b"Norm_TokenGroupQuantize_LowBitGemm" in serialized_engine.replace(build_target.library.read_bytes(), b"")


def test_missing_headers_are_reported_in_auto_mode_and_fail_plugin_mode(tiny_onnx_files, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORRT_ROOT", str(tmp_path))
    engine_info = camoquant.build(tiny_onnx_files["fp32"], tmp_path / "tiny.engine")
    assert (engine_info.mode, engine_info.plugin_layers) == ("native", 0)
    assert "No plugins: TensorRT's C++ headers were not found" in str(engine_info)
    with pytest.raises(UnavailableError, match="TENSORRT_ROOT"):
        camoquant.build(tiny_onnx_files["fp32"], tmp_path / "tiny.engine", mode="plugin")


@pytest.mark.parametrize(
    ("capability", "installed_builders", "sm", "expected"),
    [
        (None, ["tensorrt_rtx"], [], ("tensorrt_rtx", [80, 86, 89, 120])),
        (90, ["tensorrt", "tensorrt_rtx"], [], ("tensorrt", [90])),
        (90, ["tensorrt", "tensorrt_rtx"], [89], ("tensorrt_rtx", [89])),
        (90, ["tensorrt_rtx"], [], ("tensorrt_rtx", [80, 86, 89, 120])),
        (90, ["tensorrt_rtx"], [90], "not for sm_90"),
        (None, ["tensorrt"], [], "TensorRT-RTX on any machine"),
    ],
)
def test_builder_selection_depends_on_gpu_and_installed_packages(
    monkeypatch, capability, installed_builders, sm, expected
):
    monkeypatch.setattr(gpu, "get_compute_capability", lambda: capability)
    monkeypatch.setattr(target, "is_builder_installed", installed_builders.__contains__)
    if isinstance(expected, str):
        with pytest.raises(UnavailableError, match=expected):
            target.choose_builder(sm)
    else:
        assert target.choose_builder(sm) == expected


@pytest.mark.parametrize(
    ("capability", "metadata_changes", "byte_count", "message"),
    [
        (None, {}, None, "needs an NVIDIA GPU"),
        (61, {}, None, "this GPU is sm_61"),
        (89, {"architectures": [89], "builder_version": "0.9"}, None, "0.9, but the installed version is"),
        (89, {}, 1000, "truncated"),
        (89, {"engine_sha256": "0"}, None, "not the engine"),
    ],
)
def test_incompatible_engine_is_rejected_before_deserialization(
    engine_path, synthetic_dataset, tmp_path, monkeypatch, capability, metadata_changes, byte_count, message
):
    (tmp_path / "copy.engine").write_bytes(engine_path.read_bytes()[:byte_count])
    (tmp_path / "copy.engine.json").write_text(
        load_engine(engine_path)[1].model_copy(update=metadata_changes).model_dump_json()
    )
    monkeypatch.setattr(gpu, "get_compute_capability", lambda: capability)
    with pytest.raises((ArtifactError, UnavailableError), match=message):
        camoquant.evaluate(tmp_path / "copy.engine", synthetic_dataset)


def test_builder_disables_tf32_and_requires_no_user_allocation(tensorrt_builder):
    trt = importlib.import_module(tensorrt_builder[0])
    build_settings = {
        "library": None,
        "embed_library": True,
        "plugin_nodes": [],
        "batch_profile": BatchProfile(opt=1, max=1),
    }
    trt_builder = trt.Builder(trt.Logger(trt.Logger.INTERNAL_ERROR))
    assert trt_builder.create_builder_config().get_flag(trt.BuilderFlag.TF32)
    config = configure_builder(
        trt, trt_builder, BuildJob(builder=tensorrt_builder[0], architectures=tensorrt_builder[1], **build_settings)
    )
    assert not config.get_flag(trt.BuilderFlag.TF32)
    # With this flag, a program that calls create_execution_context() without arguments could not run the engine.
    assert tensorrt_builder[0] != target.TENSORRT_RTX_BUILDER or not config.get_flag(
        trt.BuilderFlag.REQUIRE_USER_ALLOCATION
    )


def test_opt_batch_is_set_in_profile_and_metadata(tensorrt_include_directory, tiny_onnx_files, tmp_path):
    engine_info = camoquant.build(tiny_onnx_files["fp32"], tmp_path / "tiny.engine", mode="plugin", opt_batch=24)
    assert (engine_info.opt_batch, engine_info.max_batch) == (24, 24) and "tuned for batch 24" in str(engine_info)
    profile = mock.Mock()
    network = mock.Mock(num_inputs=1, **{"get_input.return_value.shape": (-1, 3, 8, 9)})
    set_batch_profile(profile, network, BatchProfile(opt=5, max=7))
    profile.set_shape.assert_called_once_with(mock.ANY, [1, 3, 8, 9], [5, 3, 8, 9], [7, 3, 8, 9])


def test_profile_covers_the_batch_axis_of_every_input():
    inputs = [SimpleNamespace(name="image", shape=(-1, 4, 8, 9)), SimpleNamespace(name="index", shape=(-1,))]
    profile = mock.Mock()
    set_batch_profile(profile, SimpleNamespace(num_inputs=2, get_input=inputs.__getitem__), BatchProfile(opt=5, max=7))
    assert profile.set_shape.call_args_list == [
        mock.call("image", [1, 4, 8, 9], [5, 4, 8, 9], [7, 4, 8, 9]),
        mock.call("index", [1], [5], [7]),
    ]


@pytest.mark.parametrize("mode", ["plugin", pytest.param("native", marks=pytest.mark.slow)])
def test_engine_with_several_inputs_and_outputs_builds(
    tensorrt_include_directory, get_signature_artifacts, tmp_path, mode
):
    camoquant.build(get_signature_artifacts("prompt").onnx_path, tmp_path / "prompt.engine", mode=mode, opt_batch=3)
    content, engine_info = load_engine(tmp_path / "prompt.engine")
    signature = engine_info.processing.signature
    assert signature.input_names + signature.output_names == ["image", "box", "prompt_type", "masks", "score"]
    assert b"prompt_type" in content  # Listing the engine's tensors needs a GPU.


@pytest.mark.parametrize("options", [{"opt_batch": 0}, {"opt_batch": 9, "max_batch": 8}])
def test_opt_batch_outside_the_range_is_rejected(tiny_onnx_files, tmp_path, options):
    with pytest.raises(SettingError, match="opt_batch: expected 1 to max_batch="):
        camoquant.build(tiny_onnx_files["fp32"], tmp_path / "tiny.engine", **options)


def test_outdated_driver_is_reported_before_tensorrt_is_called(
    engine_path, tiny_onnx_files, synthetic_dataset, tmp_path, monkeypatch
):
    monkeypatch.setattr(gpu, "get_compute_capability", lambda: load_engine(engine_path)[1].architectures[0])
    monkeypatch.setattr(gpu, "get_driver_version", lambda: 12080)
    with pytest.raises(UnavailableError, match="driver 580"):
        camoquant.build(tiny_onnx_files["fp32"], tmp_path / "tiny.engine")
    with pytest.raises(UnavailableError, match="driver 580"):
        camoquant.predict(engine_path, synthetic_dataset, tmp_path)


@pytest.mark.parametrize("capability", [None, 89])
def test_driver_error_is_filtered_only_without_a_gpu(monkeypatch, capability):
    monkeypatch.setattr(gpu, "get_compute_capability", lambda: capability)
    message = describe_failure(-11, "cudaError 35: the driver is too old\n" * 20 + "last line")
    assert message.count("cudaError 35") == bool(capability) and "last line" in message
