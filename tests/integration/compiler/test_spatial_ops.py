"""Tests of the depthwise, pooling, resizing and GroupNorm ops in ONNX: their bodies, and a network that uses all."""

from collections import Counter
from unittest import mock

import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

import camoquant
from camoquant.compiler.cost_model import find_compute_nodes
from camoquant.ir.ops import LOW_BIT_MATMUL_OPS
from camoquant.serialization.calibrated_directory import load_calibrated_directory
from camoquant.serialization.onnx_file import DOMAIN, load_onnx
from support.cases import assert_matches_reference
from support.single_node_model import build_single_node_model, run_onnx_session
from support.spatial_cases import SPATIAL_CASES, generate_spatial_case
from support.tiny import Lambda


def run_body(fused_op, operands, attributes):
    model, feed = build_single_node_model(fused_op, operands, attributes)
    return run_onnx_session(onnxruntime.InferenceSession(model), feed)


@pytest.mark.parametrize("case_name", [name for name, case in SPATIAL_CASES.items() if "Quantize" not in case[0]])
def test_body_matches_the_reference(case_name):
    case = generate_spatial_case(case_name)
    assert_matches_reference(*case, run_body(*case))


def test_body_of_the_maximum_propagates_nan():
    fused_op, [x], attributes = generate_spatial_case("strided maximum")
    x[0, 3, 4, 5], x[1, :4] = torch.nan, -torch.inf
    actual, expected = run_body(fused_op, [x], attributes), fused_op(x, **attributes)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def run_spatial_network(module, image):
    x = functional.max_pool2d(module.stem(image).relu(), 3, 2, ceil_mode=True)
    x = module.linear(module.layer_norm(module.depthwise(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
    x = module.strided(functional.avg_pool2d(module.group_norm(x).relu(), 3, 1, 1, count_include_pad=False))
    context = functional.interpolate(module.context(x.mean((2, 3), keepdim=True)), x.shape[2:], mode="bilinear")
    logits = module.head(module.up(module.mix(x) + context).relu())
    return functional.interpolate(logits, image.shape[2:], mode="bilinear", align_corners=True)


def create_spatial_network():
    torch.manual_seed(0)
    return Lambda(
        run_spatial_network,
        stem=nn.Conv2d(3, 32, 3, 1, 1),
        depthwise=nn.Conv2d(32, 32, 7, padding=3, groups=32),
        layer_norm=nn.LayerNorm(32),
        linear=nn.Linear(32, 32),
        group_norm=nn.GroupNorm(4, 32),
        strided=nn.Conv2d(32, 32, 3, 2, 2, dilation=2, groups=32),
        context=nn.Conv2d(32, 32, 1),
        mix=nn.Conv2d(32, 32, 1),
        up=nn.ConvTranspose2d(32, 16, 4, 2, 1),
        head=nn.Conv2d(16, 1, 1),
    )


def calibrate_network(data_directory, directory):
    options = {"size": 24, "method": "rtn", "bits": "w8a8", "images": 2, "activation": "sigmoid"}
    with mock.patch("camoquant.api.quantize.check_exportability"):
        camoquant.quantize(create_spatial_network(), data_directory, directory, **options)


def list_quantized_layers(directory):
    return [node.meta["layer"] for node in load_calibrated_directory(directory).graph.find_calls(*LOW_BIT_MATMUL_OPS)]


@pytest.fixture(scope="module")
def spatial_files(synthetic_dataset, tmp_path_factory):
    """Return the calibrated directory and the ONNX file of the network."""
    directory = tmp_path_factory.mktemp("spatial")
    calibrate_network(synthetic_dataset, directory / "calibrated")
    return directory / "calibrated", camoquant.export(directory / "calibrated", directory / "model.onnx").path


@pytest.mark.slow
def test_network_is_channels_last_and_passes_validation(spatial_files, synthetic_dataset, cpu_kernels):
    directory, onnx_path = spatial_files
    nodes = [node for node, _ in find_compute_nodes(load_onnx(onnx_path).model)]
    op_names = {name for node in nodes if node.domain == DOMAIN for name in node.op_type.split("_")}
    assert op_names >= {"WindowMax", "WindowMean", "AdaptiveMean", "DepthwiseConv", "GroupNorm", "Interpolate"}
    standard_counts = Counter(node.op_type for node in nodes if node.domain != DOMAIN)
    assert standard_counts["Transpose"] <= 2  # The image and the pixel shuffle.
    assert standard_counts.keys().isdisjoint({"Conv", "ConvTranspose", "MaxPool", "AveragePool", "Resize"})
    assert camoquant.validate(directory, onnx_path, synthetic_dataset).passed


@pytest.mark.slow
def test_native_engine_builds_from_the_bodies(spatial_files, tensorrt_builder, tmp_path):
    assert camoquant.build(spatial_files[1], tmp_path / "model.engine", mode="native").engine_bytes > 0


@pytest.mark.slow
@pytest.mark.parametrize("is_transposed_conv_quantized", [False, True])
def test_reuse_keeps_the_stored_form_of_a_transposed_conv(synthetic_dataset, tmp_path, is_transposed_conv_quantized):
    with pytest.MonkeyPatch.context() as monkeypatch:
        if not is_transposed_conv_quantized:  # As earlier releases calibrated it.
            monkeypatch.setattr("camoquant.frontend.capture.passes.transposed_convs._plan_axes", lambda *_: None)
        calibrate_network(synthetic_dataset, tmp_path / "stored")
    camoquant.quantize(create_spatial_network(), output=tmp_path / "reused", reuse=tmp_path / "stored", size=32)
    layer_names = list_quantized_layers(tmp_path / "reused")
    assert layer_names == list_quantized_layers(tmp_path / "stored")
    assert ("up" in layer_names) == is_transposed_conv_quantized
