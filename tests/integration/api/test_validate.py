"""Tests that `validate` accepts correct ONNX files and engines, and locates the node of an injected fault."""

import shutil
from dataclasses import asdict

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import camoquant
from camoquant._utils.errors import ArtifactError
from camoquant.backends import factory
from camoquant.backends.onnxruntime.runner import create_onnx_runner
from camoquant.compiler import pipeline
from camoquant.compiler.passes import quantize_gemm
from camoquant.ir.ops.fused_op import FusedOp
from camoquant.ir.ops.token_groups import TokenGroupQuantizer, compute_token_group_tie_tolerance
from camoquant.serialization.calibrated_directory import load_calibrated_directory
from camoquant.serialization.engine_file import load_engine
from camoquant.serialization.onnx_file import list_custom_nodes
from camoquant.validation.parity import checks
from camoquant.validation.parity.comparators import compare_codes
from camoquant.validation.parity.directory_parity import find_directory_mismatches
from camoquant.validation.parity.end_to_end import check_paired_differences
from camoquant.validation.parity.node_parity import check_nodes
from camoquant.validation.parity.onnx_graph import OnnxGraph
from camoquant.validation.parity.output_distances import check_mean_distance
from camoquant.validation.parity.tolerances import TOLERANCES
from support.checksums import save_with_checksum
from support.markers import parametrize_deployment_artifacts
from support.tiny import INPUT_SIZE, Lambda, create_tiny_model


@pytest.fixture(params=["fp16", "fp32"])
def validate_edited(request, tiny_directory, tiny_onnx_files, synthetic_dataset, tmp_path):
    def edit_and_validate(edit_graph, calibrated_directory=tiny_directory, onnx_files=tiny_onnx_files, **options):
        model = onnx.load(onnx_files[request.param])
        edit_graph(model.graph)
        save_with_checksum(model, tmp_path / "edited.onnx")
        return camoquant.validate(calibrated_directory, tmp_path / "edited.onnx", synthetic_dataset, **options)

    return edit_and_validate


def find_node(graph, node_pattern):
    """Return the node of `graph` that matches `node_pattern`, which is `layer/op` for any op of a fused node."""
    layer_name, op_name = node_pattern.split("/")
    return next(
        node for node in graph.node if node.name.startswith(f"{layer_name}/") and op_name in node.op_type.split("_")
    )


def get_failed_node_names(report):
    return {check.node for check in report.failed_nodes}


def is_only_match(node_pattern, node_names):
    """Return whether `node_names` contains exactly one name, and that name matches `node_pattern`."""
    layer_name, op_name = node_pattern.split("/")
    return len(node_names) == 1 and all(
        node_name.startswith(f"{layer_name}/") and op_name in node_name for node_name in node_names
    )


def create_operand_edit(node_pattern, operand_name, transform):
    """Return a graph edit that applies `transform` to the initializer `operand_name` of the matching node."""

    def edit_graph(graph):
        node = find_node(graph, node_pattern)
        initializer_name = node.input[FusedOp.from_op_type(node.op_type).operand_names.index(operand_name)]
        tensor = next(tensor for tensor in graph.initializer if tensor.name == initializer_name)
        operand_values = numpy_helper.to_array(tensor)
        tensor.CopyFrom(numpy_helper.from_array(transform(operand_values).astype(operand_values.dtype), tensor.name))

    return edit_graph


def shuffle_values(values):
    return np.random.default_rng(0).permutation(values.flatten()).reshape(values.shape)


@pytest.mark.parametrize(("kernels", "expected_runtime"), [(None, "native kernels"), ("bodies", "function bodies")])
def test_unmodified_file_passes_and_report_names_the_runtime(validate_edited, cpu_kernels, kernels, expected_runtime):
    graphs = []
    report = validate_edited(graphs.append, kernels=kernels)
    assert report.passed, str(report)
    assert report.runtime.startswith("ONNX Runtime") and expected_runtime in report.runtime
    custom_node_names = {node.name for node in graphs[0].node if node.domain == "camoquant"}
    assert len(custom_node_names) >= 9 and custom_node_names <= {check.node for check in report.nodes}
    assert len(report.whole_model.metrics) == 3


@pytest.mark.parametrize("node_pattern", ["mlp.0/LowBitGemm", "dilated/LowBitConv"])
@pytest.mark.parametrize(
    ("operand_name", "transform"),
    [("weights", shuffle_values), ("col_scale", lambda scale: scale * (1 + 0.01 * (np.arange(len(scale)) == 5)))],
    ids=["shuffled weights", "one scale 1% off"],
)
def test_only_the_corrupted_layer_fails(validate_edited, node_pattern, operand_name, transform):
    report = validate_edited(create_operand_edit(node_pattern, operand_name, transform))
    assert not report.passed
    assert is_only_match(node_pattern, get_failed_node_names(report))
    assert f"FAILED {min(get_failed_node_names(report))}" in str(report)


def test_unmodified_axisq_file_passes(validate_edited, axisq_directory, axisq_onnx_files):
    report = validate_edited(lambda graph: None, axisq_directory, axisq_onnx_files)
    assert report.passed, str(report)
    assert any("LowBitBandGemm" in check.node for check in report.nodes)


def create_row_transform(row_index, transform):
    """Return a function that applies `transform` to row `row_index` of a table only."""
    return lambda table: np.where(np.arange(len(table))[:, None] == row_index, transform(table), table)


@pytest.mark.parametrize(
    ("node_pattern", "operand_name", "transform"),
    [
        ("block.k/LowBitBandGemm", "weights", shuffle_values),
        ("block.k/LowBitBandGemm", "col_scale", lambda scale: scale * (1 + 0.01 * (np.arange(len(scale)) == 5))),
        (
            "block.mlp.0/DctBandQuantize",
            "balance",
            create_row_transform(1, lambda smoothing_scale: 1.01 * smoothing_scale),
        ),
        (
            "block.mlp.0/DctBandQuantize",
            "levels",
            create_row_transform(1, lambda inverse_step_size: 1.001 * inverse_step_size),
        ),
        ("fuse/ChannelQuantize", "levels", create_row_transform(1, lambda inverse_step_size: 1.01 * inverse_step_size)),
    ],
    ids=[
        "shuffled weights",
        "one scale 1% off",
        "smoothing scales 1% off",
        "band step sizes 0.1% off",
        "channel step sizes 1% off",
    ],
)
def test_only_the_corrupted_axisq_node_fails(
    validate_edited, axisq_directory, axisq_onnx_files, node_pattern, operand_name, transform
):
    report = validate_edited(
        create_operand_edit(node_pattern, operand_name, transform), axisq_directory, axisq_onnx_files
    )
    assert is_only_match(node_pattern, get_failed_node_names(report))


def test_incorrect_quantizer_attribute_fails_its_node(validate_edited):
    def edit_graph(graph):
        next(
            attribute
            for attribute in find_node(graph, "qkv/TokenGroupQuantize").attribute
            if attribute.name == "max_multiplier"
        ).i = 16

    assert is_only_match("qkv/TokenGroupQuantize", get_failed_node_names(validate_edited(edit_graph)))


def test_corrupted_norm_fails_its_fused_node(validate_edited):
    assert is_only_match(
        "qkv/Norm",
        get_failed_node_names(validate_edited(create_operand_edit("qkv/Norm", "norm", lambda table: 1.01 * table))),
    )


def test_corrupted_float_subgraph_fails_the_next_custom_node(validate_edited):
    def edit_graph(graph):
        [convolution] = (node for node in graph.node if node.op_type == "Conv")
        [tensor] = (tensor for tensor in graph.initializer if tensor.name == convolution.input[1])
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor)[::-1], tensor.name))

    assert is_only_match("patches/TokenGroupQuantize", get_failed_node_names(validate_edited(edit_graph)))


@pytest.mark.parametrize("kernels", ["native", "bodies"])
def test_every_fusion_passes(validate_edited, blocks_directory, blocks_onnx_files, kernels):
    report = validate_edited(lambda graph: None, blocks_directory, blocks_onnx_files, kernels=kernels)
    assert report.passed, str(report)


def test_kernels_option_selects_the_validated_implementation(
    cpu_kernels, tiny_directory, tiny_onnx_files, synthetic_dataset, tmp_path
):
    model = onnx.load(tiny_onnx_files["fp32"])
    function_body = next(function for function in model.functions if function.name.startswith("LowBitConv"))
    [*_, last_add_node] = (node for node in function_body.node if node.op_type == "Add")
    last_add_node.op_type = "Sub"
    onnx.save(model, onnx_path := tmp_path / "wrong body.onnx")
    assert camoquant.validate(tiny_directory, onnx_path, synthetic_dataset, kernels="native").passed
    assert camoquant.validate(tiny_directory, onnx_path, synthetic_dataset, kernels="bodies").failed_nodes


def remove_norm_fusion(monkeypatch):
    remaining_passes = [fusion_pass for fusion_pass in pipeline.FUSION_PASSES if fusion_pass is not pipeline.fuse_norms]
    monkeypatch.setattr(pipeline, "FUSION_PASSES", remaining_passes)


def reduce_quantize_gemm_limit(monkeypatch):
    monkeypatch.setattr(quantize_gemm, "MAX_QUANTIZE_GEMM_CHANNEL_COUNT", 64)


@pytest.mark.parametrize("change_passes", [remove_norm_fusion, reduce_quantize_gemm_limit])
def test_file_validates_after_a_pass_changes(
    tiny_directory, tiny_onnx_files, synthetic_dataset, tmp_path, monkeypatch, change_passes
):
    change_passes(monkeypatch)
    onnx_paths = tiny_onnx_files["fp16"], camoquant.export(tiny_directory, tmp_path / "changed.onnx").path
    old_names, new_names = ({node.name for node in list_custom_nodes(onnx.load(path))} for path in onnx_paths)
    assert old_names != new_names
    assert all(camoquant.validate(tiny_directory, path, synthetic_dataset).passed for path in onnx_paths)


@pytest.fixture
def find_mismatched_nodes(blocks_directory, blocks_onnx_files):
    """Return a function that edits the FP16 file with every fusion, and names the nodes that differ."""
    calibrated_model = load_calibrated_directory(blocks_directory)
    image = torch.randn(1, 3, *calibrated_model.processing.size, generator=torch.Generator().manual_seed(0))

    def edit_and_compare(edit_graph):
        model = onnx.load(blocks_onnx_files["fp16"])
        edit_graph(model.graph)
        mismatches = find_directory_mismatches(OnnxGraph(model), calibrated_model.graph, {"image": image}, "fp16")
        return {check.node for check in mismatches}

    return edit_and_compare


def scale_one_channel(values):
    return values * (1 + 0.03 * (np.arange(values.shape[-1]) == 5))


@pytest.mark.parametrize(
    ("node_pattern", "operand_name", "transform"),
    [
        ("norm/Norm", "norm", create_row_transform(0, lambda norm_weight: 1.03 * norm_weight)),
        ("pvt.mlp.fc1/Norm", "norm", create_row_transform(0, scale_one_channel)),
        ("pvt.mlp.fc1/Depthwise", "taps", scale_one_channel),
        ("pvt.mlp.fc1/Depthwise", "taps", lambda taps: taps[[0, 3, 6, 1, 4, 7, 2, 5, 8, 9]]),
        ("token_block.q/LowBitGemm", "bias", lambda bias: np.append(bias[:-1], 1.01 * bias[-1])),
        ("token_block.out/LowBitGemm", "zero", lambda zero_point: zero_point - 1),
        ("token_block.out/LowBitGemm", "col_scale", scale_one_channel),
        ("pvt.attn.sr/OutputLowBitGemm", "output_col_scale", scale_one_channel),
    ],
    ids=[
        "gain of a standalone norm",
        "one gain of a fused norm",
        "one depthwise filter",
        "transposed depthwise filters",
        "bias of a concatenated projection",
        "zero points",
        "one scale",
        "one scale of a node's second GEMM",
    ],
)
def test_constant_that_differs_from_the_directory_names_its_node(
    find_mismatched_nodes, node_pattern, operand_name, transform
):
    assert is_only_match(
        node_pattern, find_mismatched_nodes(create_operand_edit(node_pattern, operand_name, transform))
    )


def test_incorrect_attention_scale_is_reported_at_the_next_quantizer(find_mismatched_nodes):
    def edit_graph(graph):
        attributes = find_node(graph, "pvt.attn/TokenAttention").attribute
        next(attribute for attribute in attributes if attribute.name == "scale").f *= 2

    assert is_only_match("pvt.attn.proj/TokenGroupQuantize", find_mismatched_nodes(edit_graph))


def test_layer_with_several_calls_passes(synthetic_dataset, tmp_path):
    def run_forward(model, x):
        feature_map = model.stem(x)
        first_output, second_output = model.shared(feature_map), model.shared(feature_map.tanh())
        return model.head((second_output + feature_map) * (first_output + feature_map))

    module = Lambda(run_forward, stem=nn.Conv2d(3, 16, 3), shared=nn.Conv2d(16, 16, 1), head=nn.Conv2d(16, 1, 1))
    camoquant.quantize(module, synthetic_dataset, tmp_path, size=16, method="tdq", bits="w8a8")
    report = camoquant.validate(tmp_path, camoquant.export(tmp_path, tmp_path / "model.onnx").path, synthetic_dataset)
    assert report.passed, str(report)


def test_probe_segments_cover_the_same_checks_as_one_probe(tiny_onnx_files):
    graph, probes = OnnxGraph(onnx.load(tiny_onnx_files["fp32"])), []
    inputs = {"image": torch.randn(2, 3, *INPUT_SIZE)}

    def create_runner(probe):
        probes.append(probe)
        return create_onnx_runner(probe, runs_once=True)

    expected = check_nodes(graph, inputs, TOLERANCES["fp32"], create_runner)
    actual = check_nodes(graph, inputs, TOLERANCES["fp32"], create_runner, max_segment_byte_count=1)
    custom_node_count = len(list_custom_nodes(graph.model))
    assert [len(list_custom_nodes(probe)) for probe in probes] == [custom_node_count, *[1] * custom_node_count, 0]
    assert [check.node for check in actual] == [check.node for check in expected]
    assert all(check.verdict for check in actual)


def test_runtime_fault_in_a_standard_node_fails_the_next_custom_node(tiny_onnx_files):
    def create_faulty_runner(probe):
        next(node for node in probe.graph.node if node.op_type == "Softmax").op_type = "LogSoftmax"
        return create_onnx_runner(probe, runs_once=True)

    graph = OnnxGraph(onnx.load(tiny_onnx_files["fp32"]))
    inputs = {"image": torch.randn(2, 3, *INPUT_SIZE)}
    node_checks = check_nodes(graph, inputs, TOLERANCES["fp32"], create_faulty_runner)
    assert next(check.node for check in node_checks if not check.verdict).startswith("mlp.0/")


def test_unfused_file_passes(tiny_directory, synthetic_dataset, tmp_path):
    export_report = camoquant.export(tiny_directory, tmp_path / "unfused.onnx", fuse=False)
    assert export_report.custom_nodes == 2 * 7
    assert camoquant.validate(tiny_directory, export_report.path, synthetic_dataset).passed


def test_end_to_end_check_detects_corrupted_weights(validate_edited):
    end_to_end_report = validate_edited(
        create_operand_edit("dilated/LowBitConv", "weights", shuffle_values)
    ).whole_model
    assert not end_to_end_report.distance


def test_nan_output_fails_validation(validate_edited):
    report = validate_edited(create_operand_edit("head/LowBitGemm", "bias", lambda bias: bias * np.nan))
    assert report.failed_nodes and not report.whole_model.distance


def test_layers_with_one_input_share_a_quantizer(synthetic_dataset, tmp_path):
    def run_forward(model, x):
        feature_map = model.stem(x)
        return model.query(feature_map) * model.key(feature_map)

    module = Lambda(run_forward, stem=nn.Conv2d(3, 8, 3), query=nn.Conv2d(8, 1, 1), key=nn.Conv2d(8, 1, 1))
    camoquant.quantize(module, synthetic_dataset, tmp_path, size=16, method="tdq")
    export_report = camoquant.export(tmp_path, tmp_path / "model.onnx", precision="fp32")
    assert export_report.custom_nodes == 5
    assert camoquant.validate(tmp_path, export_report.path, synthetic_dataset).passed


def test_file_with_different_preprocessing_is_rejected(tiny_onnx_files, synthetic_dataset, tmp_path):
    camoquant.quantize(
        create_tiny_model(), synthetic_dataset, tmp_path, size=INPUT_SIZE, method="tdq", mean=(0.5, 0.5, 0.5)
    )
    with pytest.raises(ArtifactError, match="preprocessing differs"):
        camoquant.validate(tmp_path, tiny_onnx_files["fp32"], synthetic_dataset)


def test_report_lists_skipped_metrics_without_masks(tiny_directory, tiny_onnx_files, synthetic_dataset):
    report = camoquant.validate(tiny_directory, tiny_onnx_files["fp32"], synthetic_dataset / "Imgs", images=1)
    assert report.passed
    assert "Metrics were not compared" in str(report)


def test_code_differences_are_tolerated_only_at_rounding_ties():
    quantizer = TokenGroupQuantizer(16, 4, 8, 18)
    x = torch.zeros(200, 16)
    x[:, :3], x[:, 8:10] = torch.tensor([126, 27, 30]), torch.tensor([14, 9.2])
    expected = quantizer.compute_codes(quantizer.compute_group_scales(x)).flatten(1)
    tie_tolerance = compute_token_group_tie_tolerance(x, error=0 * x, **asdict(quantizer))

    def compare_edited_codes(start_channel, *codes):
        actual = expected.clone()
        actual[0, start_channel : start_channel + len(codes)] = torch.tensor(codes)
        return compare_codes(actual, expected, lambda: tie_tolerance.codes, min_identical_fraction=0.999)

    assert compare_edited_codes(1, 18)  # 27 is 1.5 times the step size, a rounding tie.
    assert compare_edited_codes(8, 15, 9)  # A clip radius of 14 is a tie between the multipliers 2 and 3.
    assert not compare_edited_codes(2, 18)
    assert not compare_edited_codes(1, 0)
    assert not compare_edited_codes(8, 60)


def test_metric_bias_fails_and_zero_mean_noise_passes():
    zero_mean_differences = np.random.default_rng(0).normal(0, 0.02, 32)
    assert check_paired_differences("s_alpha", zero_mean_differences)
    assert not check_paired_differences("s_alpha", zero_mean_differences - 0.03)


@parametrize_deployment_artifacts(
    ["mode"], [("plugin",), ("native",)], slow_cases=[("auto", "native"), ("axisq", "native")]
)
def test_engine_is_validated_through_a_probe_engine(
    tensorrt_builder, tensorrt_include_directory, deployment_artifacts, synthetic_dataset, tmp_path, monkeypatch, mode
):
    """TensorRT builds both engines. Execution needs a GPU, so ONNX Runtime runs their source models instead."""
    calibrated_directory, onnx_files = deployment_artifacts
    onnx_path = shutil.copy(onnx_files["fp16"], tmp_path / "tiny.onnx")
    camoquant.build(onnx_path, tmp_path / "tiny.engine", mode=mode)
    models_by_engine = {load_engine(tmp_path / "tiny.engine")[0]: onnx.load(onnx_path)}
    build_engine = checks.build_engine

    def build_and_record_engine(model, *arguments):
        engine, version = build_engine(model, *arguments)
        models_by_engine[engine] = model
        return engine, version

    monkeypatch.setattr(checks, "build_engine", build_and_record_engine)
    monkeypatch.setattr(factory, "require_runnable_engine", lambda *_: None)
    for module in (checks, factory):
        monkeypatch.setattr(
            module, "create_engine_runner", lambda engine, *_, **__: create_onnx_runner(models_by_engine[engine])
        )
    assert camoquant.validate(calibrated_directory, tmp_path / "tiny.engine", synthetic_dataset).passed
    assert len(models_by_engine) == 2

    shutil.copy(onnx_files["fp32"], onnx_path)
    with pytest.raises(ArtifactError, match="now missing or different"):
        camoquant.validate(calibrated_directory, tmp_path / "tiny.engine", synthetic_dataset)


def test_outlier_image_does_not_increase_the_distance_tolerance():
    noise_distances = np.random.default_rng(0).exponential(0.01, (32, 1))
    assert check_mean_distance(noise_distances[::-1], noise_distances)
    assert not check_mean_distance(noise_distances + (np.arange(32) == 3)[:, None], noise_distances)


def test_file_from_a_different_model_is_rejected(tiny_onnx_files, synthetic_dataset, tmp_path):
    camoquant.quantize(nn.Sequential(nn.Conv2d(3, 1, 3)), synthetic_dataset, tmp_path, size=INPUT_SIZE, method="tdq")
    with pytest.raises(ArtifactError, match="not from this directory"):
        camoquant.validate(tmp_path, tiny_onnx_files["fp32"], synthetic_dataset)


def test_fp32_file_of_a_model_that_casts_to_fp16_passes(synthetic_dataset, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), Lambda(lambda _, x: x.tanh().half().float()), nn.Conv2d(16, 1, 1))
    camoquant.quantize(model, synthetic_dataset, tmp_path / "calibrated", size=16, method="rtn", bits="w8a8")
    onnx_path = camoquant.export(tmp_path / "calibrated", tmp_path / "model.onnx", precision="fp32").path
    assert OnnxGraph(onnx.load(onnx_path)).has_float16_values
    report = camoquant.validate(tmp_path / "calibrated", onnx_path, synthetic_dataset)
    assert report.passed, report
