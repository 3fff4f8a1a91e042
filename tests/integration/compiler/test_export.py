"""Tests of the ONNX files that `export` writes: structure, size, numerics and loading."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.inliner import inline_local_functions
from onnx.reference import ReferenceEvaluator
from torch import nn

import camoquant
from camoquant._utils.errors import ArtifactError, ModelError
from camoquant.backends.onnxruntime import runner as ort_runner
from camoquant.serialization import onnx_file
from camoquant.serialization.onnx_file import list_custom_nodes, load_onnx
from camoquant.validation import exportability
from support.markers import parametrize_deployment_artifacts
from support.tiny import INPUT_SIZE, Lambda

IMAGES = np.random.default_rng(0).standard_normal((3, 3, *INPUT_SIZE), np.float32)


def run_default_onnxruntime(path, images):
    return onnxruntime.InferenceSession(path).run(["prediction"], {"image": images})[0]


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", onnx.TensorProto.FLOAT16), ("fp32", onnx.TensorProto.FLOAT)])
def test_onnx_file_has_expected_nodes_and_dtypes(tiny_onnx_files, precision, dtype):
    path = tiny_onnx_files[precision]
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path)
    node_by_layer_name = {node.name.split("/")[0]: node for node in list_custom_nodes(model)}
    assert {function.name for function in model.functions} == {node.op_type for node in list_custom_nodes(model)}
    assert (node_by_layer_name["qkv"].op_type, len(list_custom_nodes(model))) == (
        "Norm_TokenGroupQuantize_LowBitGemm",
        {"fp16": 12, "fp32": 9}[precision],
    )
    initializer_dtypes = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    _, norm_dtype, _, _, col_scale_dtype, bias_dtype = (
        initializer_dtypes.get(name) for name in node_by_layer_name["qkv"].input
    )
    assert (norm_dtype, col_scale_dtype, bias_dtype) == (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT, dtype)
    [convolution] = (node for node in model.graph.node if node.op_type == "Conv")
    assert initializer_dtypes[convolution.input[1]] == dtype
    assert b".py" not in path.read_bytes()


@parametrize_deployment_artifacts(["precision"], [("fp16",), ("fp32",)], slow_cases=[("auto", "fp32")])
def test_batched_output_equals_per_image_outputs(deployment_artifacts, precision):
    path = deployment_artifacts[1][precision]
    images = np.random.default_rng(0).standard_normal((3, 3, *load_onnx(path).info.processing.size), np.float32)
    batched_output = run_default_onnxruntime(path, images)
    per_image_output = np.concatenate([run_default_onnxruntime(path, image[None]) for image in images])
    np.testing.assert_allclose(batched_output, per_image_output, atol=1e-5)
    assert np.abs(batched_output[0] - batched_output[1]).max() > 0.1


def test_function_bodies_match_the_onnx_reference_evaluator(tiny_onnx_files):
    [expected] = ReferenceEvaluator(inline_local_functions(onnx.load(tiny_onnx_files["fp32"]))).run(
        None, {"image": IMAGES[:1]}
    )
    assert (
        np.abs(run_default_onnxruntime(tiny_onnx_files["fp32"], IMAGES[:1]) - expected).mean() < 0.01 * expected.std()
    )


def test_file_size_scales_with_bit_width(synthetic_dataset, tmp_path):
    file_sizes = {}
    for bit_width in (2, 3, 8):
        module = nn.Sequential(nn.Conv2d(3, 512, 4, 4), nn.Conv2d(512, 512, 1), nn.Conv2d(512, 1, 1))
        camoquant.quantize(module, synthetic_dataset, tmp_path, size=8, method="tdq", bits=f"w{bit_width}a4")
        file_sizes[bit_width] = camoquant.export(tmp_path, tmp_path / "model.onnx").file_bytes
    stored_weight_count = 512 * 64 + 512 * 512 + 16 * 512
    assert file_sizes[3] - file_sizes[2] == pytest.approx(stored_weight_count / 8, rel=0.05)
    assert file_sizes[8] - file_sizes[3] == pytest.approx(stored_weight_count * 5 / 8, rel=0.05)


def test_fp16_decomposed_norm_is_accurate_for_large_and_zero_inputs(synthetic_dataset, tmp_path):
    def run_forward(model, x):
        feature_map = 1000 * model.stem(x)
        centered_features = feature_map - feature_map.mean(1, keepdim=True)
        return model.head(centered_features / (centered_features.pow(2).mean(1, keepdim=True) + 1e-12).sqrt())

    module = Lambda(run_forward, stem=nn.Conv2d(3, 16, 1, bias=False), head=nn.Conv2d(16, 1, 1))
    module.stem.weight.data[0], module.stem.weight.data[1] = 0, 1e-9
    camoquant.quantize(module, synthetic_dataset, tmp_path, size=INPUT_SIZE, method="tdq", bits="w8a8")
    path = camoquant.export(tmp_path, tmp_path / "model.onnx").path
    images = IMAGES * np.array([1, 1, 0], np.float32)[:, None, None, None]
    # ONNX Runtime's CPU provider implicitly upcasts FP16 operations, which would hide an overflow.
    [actual] = ReferenceEvaluator(inline_local_functions(onnx.load(path))).run(None, {"image": images})
    np.testing.assert_allclose(actual, module(torch.from_numpy(images)).detach(), atol=0.1)


def test_truncated_and_foreign_files_are_rejected(tiny_onnx_files, tmp_path):
    (tmp_path / "truncated.onnx").write_bytes(tiny_onnx_files["fp16"].read_bytes()[:5000])
    with pytest.raises(ArtifactError, match="truncated"):
        load_onnx(tmp_path / "truncated.onnx")
    onnx.save(onnx.ModelProto(ir_version=10), tmp_path / "foreign.onnx")
    with pytest.raises(ArtifactError, match="not written by `camoquant export`"):
        load_onnx(tmp_path / "foreign.onnx")


def test_file_above_the_protobuf_limit_uses_external_data(
    tensorrt_builder,
    tensorrt_include_directory,
    tiny_directory,
    tiny_onnx_files,
    synthetic_dataset,
    tmp_path,
    monkeypatch,
):
    monkeypatch.setattr(onnx_file, "MAX_INLINE_BYTES", 1000)
    camoquant.export(tiny_directory, tmp_path / "original" / "model.onnx")
    moved_directory = (tmp_path / "original").rename(tmp_path / "moved")
    path, data_path = sorted(moved_directory.iterdir())
    assert (path.name, data_path.name) == ("model.onnx", "model.onnx.data")
    assert np.array_equal(
        run_default_onnxruntime(path, IMAGES), run_default_onnxruntime(tiny_onnx_files["fp16"], IMAGES)
    )
    assert camoquant.validate(tiny_directory, path, synthetic_dataset).passed
    assert camoquant.build(path, tmp_path / "model.engine", mode="plugin").plugin_layers == 12
    content = data_path.read_bytes()
    for corrupted_content in (content[::-1], content[:100], None):
        data_path.write_bytes(corrupted_content) if corrupted_content else data_path.unlink()
        with pytest.raises(ArtifactError, match="weights beside"):
            load_onnx(path)


def test_fp16_export_keeps_grid_sample_coordinates_in_fp32(synthetic_dataset, tmp_path):
    def run_forward(model, x):
        offsets = 0 * x[:, :2, :, :].permute(0, 2, 3, 1)
        return nn.functional.grid_sample(model.conv(x), model.grid + offsets, align_corners=False)

    module = Lambda(run_forward, conv=nn.Conv2d(3, 1, 1), grid=nn.Parameter(torch.rand(2, 600, 2) * 2 - 1))
    camoquant.quantize(module, synthetic_dataset, tmp_path, size=(2, 600), method="tdq")
    path = camoquant.export(tmp_path, tmp_path / "model.onnx").path
    assert camoquant.validate(tmp_path, path, synthetic_dataset).passed
    [grid] = (tensor for tensor in onnx.load(path).graph.initializer if tensor.dims == [2, 600, 2])
    assert grid.data_type == onnx.TensorProto.FLOAT


def test_unpacking_weights_in_every_run_gives_the_same_output(deployment_artifacts, monkeypatch):
    loaded_file = load_onnx(deployment_artifacts[1]["fp32"])
    feed = {"image": np.random.default_rng(0).standard_normal((1, 3, *loaded_file.info.processing.size), np.float32)}
    monkeypatch.setattr(ort_runner, "MAX_UNPACKED_WEIGHT_COUNT", 0)
    with ort_runner.create_onnx_runner(loaded_file.model) as runner:
        actual = runner.infer(feed)["prediction"]
    np.testing.assert_allclose(
        actual, run_default_onnxruntime(deployment_artifacts[1]["fp32"], feed["image"]), atol=1e-4
    )


def test_fp16_export_preserves_a_tensor_epsilon(synthetic_dataset, tmp_path):
    def run_forward(model, x):
        feature_map = model.conv(x).relu()
        return feature_map / (feature_map + model.epsilon) - 0.5

    module = Lambda(run_forward, conv=nn.Conv2d(3, 1, 1), epsilon=nn.Parameter(torch.tensor(1e-8)))
    camoquant.quantize(module, synthetic_dataset, tmp_path, size=INPUT_SIZE, method="tdq")
    assert np.isfinite(run_default_onnxruntime(camoquant.export(tmp_path, tmp_path / "model.onnx").path, IMAGES)).all()


def test_patch_extraction_transposes_one_axis_at_a_time(synthetic_dataset, tmp_path):
    camoquant.quantize(
        nn.Sequential(nn.Conv2d(3, 1, (4, 2), (4, 2))), synthetic_dataset, tmp_path, size=INPUT_SIZE, method="tdq"
    )
    path = camoquant.export(tmp_path, tmp_path / "model.onnx", fuse=False).path
    permutations = [node.attribute[0].ints for node in onnx.load(path).graph.node if node.op_type == "Transpose"]
    assert permutations[:2] == [[0, 2, 3, 4, 5, 1], [0, 1, 3, 2, 4]]
    assert camoquant.validate(tmp_path, path, synthetic_dataset).passed


def test_pool_divisor_is_preserved_in_onnx(synthetic_dataset, tmp_path):
    """The exporter in `torch.onnx` drops `divisor_override`."""
    pooling_module = Lambda(lambda _, x: nn.functional.avg_pool2d(x, 2, divisor_override=1))
    module = nn.Sequential(nn.Conv2d(3, 1, 1), pooling_module)
    camoquant.quantize(module, synthetic_dataset, tmp_path, size=INPUT_SIZE, method="tdq", bits="w8a8")
    actual = run_default_onnxruntime(camoquant.export(tmp_path, tmp_path / "model.onnx").path, IMAGES)
    np.testing.assert_allclose(actual, module(torch.from_numpy(IMAGES)).detach(), atol=0.2)


def test_operator_with_onnx_mismatch_is_rejected_before_calibration(synthetic_dataset, tmp_path, monkeypatch):
    run_exported_nodes = exportability._run_exported_nodes
    monkeypatch.setattr(exportability, "_exportable_signatures", set())
    monkeypatch.setattr(
        exportability, "_run_exported_nodes", lambda examples: (x + 1 for x in run_exported_nodes(examples))
    )
    with pytest.raises(ModelError, match=r"The operator aten.* gives another result in ONNX"):
        camoquant.quantize(nn.Sequential(nn.Conv2d(3, 1, 1)), synthetic_dataset, tmp_path, size=8)
