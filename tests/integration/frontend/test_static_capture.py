"""Tests of the fallback to static capture at batch size 1, and of models that are rejected before calibration."""

import logging

import pytest
import torch
from torch import nn
from torch.nn import functional

import camoquant
from camoquant._utils.errors import ModelError
from camoquant.compiler.pipeline import compile_graph, find_fused_nodes
from camoquant.frontend.capture.capture import capture_graph
from camoquant.frontend.models import load_model
from camoquant.frontend.zoo.swin import Block
from camoquant.ir.analysis.find_layers import find_layers
from camoquant.ir.analysis.tensorrt_limits import require_tensorrt_support
from camoquant.validation.exportability import check_exportability
from support.operator_cases import ROW_MASK, apply_unpooling, compute_attention
from support.pyramid import use_short_schedule
from support.tiny import Lambda

aten = torch.ops.aten
STATIC_MESSAGE = "Capturing the model at batch 1"


def create_module(transform):
    """Return two convolutions with `transform` between them, in a submodule named inner."""
    layers = {"stem": nn.Conv2d(3, 8, 3, padding=1), "head": nn.Conv2d(8, 1, 1)}
    inner_module = Lambda(lambda _, x: transform(x))
    return Lambda(lambda module, x: module.head(module.inner(module.stem(x).relu())), inner=inner_module, **layers)


def capture_verified_graph(module, input_size=9, tolerance=1e-4):
    """Capture `module` at `input_size` and return the graph.

    The graph's output for a batch must be within `tolerance` of the model's outputs for single images.
    """
    model = load_model(module, size=input_size, activation="sigmoid")
    graph, images = capture_graph(model), torch.randn(3, 3, *model.processing.size)
    expected = torch.cat([model(image[None]) for image in images])
    torch.testing.assert_close(graph.run(images), expected, atol=tolerance, rtol=0)
    return graph


def require_single_image(x):
    assert len(x) == 1
    return x


def convolve_with_per_image_weights(x):
    weight = x[..., :3, :3].reshape(-1, 1, 3, 3)
    return functional.conv2d(x.reshape(1, -1, 9, 9), weight, padding=1, groups=weight.shape[0]).view_as(x)


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda x: x.reshape(-1, 9).view(int(x.numel() / 648), 8, 9, 9), id="integer_batch"),
        pytest.param(require_single_image, id="assertion"),
        pytest.param(lambda x: (x - x.mean()) / x.std(), id="batch_statistics"),
        pytest.param(lambda x: x.cumsum(0), id="earlier_images"),
        pytest.param(lambda x: x / x.shape[0], id="batch_size"),
        pytest.param(lambda x: functional.avg_pool2d(x, 2, 2, 1, ceil_mode=True), id="ceil_pool"),
        pytest.param(lambda x: functional.interpolate(x.repeat(1, 1, 3, 1)[:, :, 1:], (64, 9)), id="odd_nearest"),
        pytest.param(lambda x: functional.max_pool2d(x, 2, dilation=2), id="dilated_pool"),
        pytest.param(lambda x: functional.adaptive_max_pool2d(x, 2, return_indices=True)[1] / 81, id="pool_indices"),
        pytest.param(lambda x: x * torch.ones(x.shape[0], 1, 9, 9).cumsum(2) / 9, id="batch_sized_constant"),
        pytest.param(convolve_with_per_image_weights, id="batch_as_groups"),
        pytest.param(lambda x: compute_attention(x, ROW_MASK), id="masked_rows"),
    ],
)
def test_static_capture_matches_per_image_execution(caplog, transform):
    with caplog.at_level(logging.INFO, "camoquant"):
        graph = capture_verified_graph(create_module(transform))
    assert caplog.text.count(STATIC_MESSAGE) == 1
    assert [layer.name for layer in find_layers(graph)[0]] == ["stem", "head"]


def test_supported_forms_keep_the_dynamic_capture(caplog):
    def apply_operators(x):
        x = compute_attention(x, torch.eye(9).bool()) - x.relu().topk(8, 1).values
        return functional.interpolate(functional.avg_pool2d(x, 2, ceil_mode=True), scale_factor=2)

    with caplog.at_level(logging.INFO, "camoquant"):
        check_exportability(capture_verified_graph(create_module(apply_operators)))
    assert STATIC_MESSAGE not in caplog.text


def test_autocast_region_runs_in_float32():
    def forward(module, x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return module.conv(x).relu().float()

    graph = capture_verified_graph(Lambda(forward, conv=nn.Conv2d(3, 1, 3)), tolerance=0.02)
    assert {tensor.dtype for tensor in graph.constants.values()} == {torch.float32}
    assert [layer.name for layer in find_layers(graph)[0]] == ["conv"]


def test_program_with_a_fixed_batch_is_captured(tmp_path):
    program = torch.export.export(create_module(torch.tanh).eval(), (torch.zeros(1, 3, 9, 9),))
    torch.export.save(program, tmp_path / "model.pt2")
    assert [layer.name for layer in find_layers(capture_verified_graph(tmp_path / "model.pt2"))[0]] == ["stem", "head"]


def test_static_and_dynamic_captures_have_the_same_fused_ops():
    def list_fused_op_names(*modules):
        graph = capture_graph(load_model(nn.Sequential(*modules), size=(8, 8), activation="sigmoid"))
        return [fused_op.name for _, fused_op in find_fused_nodes(compile_graph(graph, "fp16"))]

    def forward(module, x):
        return module.block(module.embed(x).permute(0, 2, 3, 1)).mean(-1)

    module = Lambda(forward, embed=nn.Conv2d(3, 32, 1), block=Block(32, 1, 8, 4, is_shifted=True))
    expected = list_fused_op_names(module)
    assert any("Attention" in name for name in expected)
    assert list_fused_op_names(Lambda(lambda _, x: require_single_image(x)), module) == expected


def test_lowered_operators_deploy_with_the_default_method(tensorrt_builder, synthetic_dataset, tmp_path):
    def apply_operators(x):
        x = apply_unpooling((x - x.mean()) / x.std(), functional.max_pool2d, functional.max_unpool2d, 2)
        x = torch.fft.irfft2(torch.fft.rfft2(x, norm="ortho").conj(), norm="ortho")
        x = functional.interpolate(x, (10, 10), mode="bilinear", antialias=True)
        return x - x.flatten(2).topk(8).values.mean(2)[..., None, None]

    with use_short_schedule():
        result = camoquant.deploy(
            create_module(apply_operators),
            synthetic_dataset,
            synthetic_dataset,
            tmp_path,
            size=16,
            bits="w8a8",
            mode="native",
            sm=[89],
        )
    assert result.passed, str(result)
    assert [layer.name for layer in result.calibration.layers] == ["stem", "head"]


def test_oversized_pooling_windows_are_rewritten():
    def forward(_, x):
        pooled_features = functional.avg_pool2d(x, (250, 400)) + functional.max_pool2d(x, (250, 400))
        return (pooled_features + functional.adaptive_avg_pool2d(x, (2, 1)))[:, :1]

    graph = capture_verified_graph(Lambda(forward), (500, 400))
    assert not graph.find_calls(aten.avg_pool2d.default, aten.max_pool2d.default, aten.adaptive_avg_pool2d.default)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda x: x.repeat(1, 8, 1, 1).flatten(1).topk(3841).values[:, :8, None, None], "topk.*k=3,841"),
        (lambda x: x.repeat(1, 8, 1, 1).flatten(1).sort().values[:, :8, None, None], "sort.*5,184 elements"),
        (lambda x: x.reshape(-1, 2, 2, 2, 3, 3, 3, 3, 1).sin().reshape(x.shape), "reshape.*9 axes"),
        (lambda x: x.to(torch.uint8).float(), "_to_copy.*uint8"),
    ],
)
def test_tensorrt_limits_name_the_operator_and_module(transform, message):
    graph = capture_graph(load_model(create_module(transform), size=9))
    with pytest.raises(ModelError, match=message) as error:
        require_tensorrt_support(graph)
    assert ", in inner, cannot be built by TensorRT" in str(error.value)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda x: x + 0 * torch.rand_like(x), "rand_like.*in inner.*random"),
        (lambda x: x + x[x > 0].sum(), "index.*in inner.*torch.where"),
        (lambda x: x + (x > 0).nonzero().sum(), "nonzero.*in inner.*shape"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "control flow operator cond"),
    ],
)
def test_rejected_operators_give_the_reason(transform, message):
    with pytest.raises(ModelError, match=message):
        capture_graph(load_model(create_module(transform), size=9))
