"""Tests of the decompositions of deformable convolution, adaptive pooling, unfold, instance norm and padding."""

import onnx
import onnx.reference
import pytest
import torch
from torch import nn
from torch.nn import functional

import camoquant
from camoquant.frontend.capture.capture import capture_graph
from camoquant.frontend.capture.deformable import apply_deformable_conv2d
from camoquant.frontend.models import load_model
from support.pyramid import use_short_schedule
from support.tiny import Lambda


@pytest.mark.parametrize(
    ("kernel_size", "stride", "padding", "dilation", "group_count", "offset_group_count", "is_modulated"),
    [((3, 3), (1, 1), (1, 1), (1, 1), 1, 1, False), ((3, 2), (2, 1), (0, 2), (1, 3), 2, 3, True)],
)
def test_deformable_convolution_matches_the_onnx_reference(
    kernel_size, stride, padding, dilation, group_count, offset_group_count, is_modulated
):
    feature_map, layer = torch.randn(2, 6, 9, 11), nn.Conv2d(6, 4, kernel_size, stride, padding, dilation, group_count)
    tap_count, output_size = offset_group_count * kernel_size[0] * kernel_size[1], layer(feature_map).shape[2:]
    offsets, mask = (
        3 * torch.randn(2, 2 * tap_count, *output_size),
        torch.rand(2, tap_count, *output_size) if is_modulated else None,
    )
    inputs = {"x": feature_map, "w": layer.weight, "offsets": offsets, "b": layer.bias} | (
        {"mask": mask} if is_modulated else {}
    )
    attributes = {"strides": stride, "pads": padding * 2, "dilations": dilation, "kernel_shape": kernel_size}
    node = onnx.helper.make_node(
        "DeformConv", inputs, ["y"], group=group_count, offset_group=offset_group_count, **attributes
    )
    [expected] = onnx.reference.ReferenceEvaluator(node).run(
        None, {name: tensor.detach().numpy() for name, tensor in inputs.items()}
    )
    actual = apply_deformable_conv2d(feature_map, offsets, layer.weight, layer.bias, stride, padding, dilation, mask)
    torch.testing.assert_close(actual, torch.from_numpy(expected), atol=1e-5, rtol=0)


def test_torchvision_deformable_convolution_is_captured():
    ops = pytest.importorskip("torchvision.ops")
    layers = {"offsets": nn.Conv2d(3, 18, (3, 2), 2), "deform": ops.DeformConv2d(3, 1, (3, 2), 2)}
    module = Lambda(
        lambda module, x: module.deform(x, 5 * module.offsets(x)[:, :12], module.offsets(x)[:, 12:].sigmoid()), **layers
    )
    model, image = load_model(module, size=(12, 19)), torch.randn(3, 3, 12, 19)
    torch.testing.assert_close(capture_graph(model).run(image), model(image), atol=1e-4, rtol=0)


def create_decomposable_module():
    """Return a module whose operators capture must decompose."""

    def forward(module, x):
        x = module.norm(module.stem(x))
        x = apply_deformable_conv2d(x, module.offsets(x), module.deform.weight, module.deform.bias, padding=(1, 1))
        x = x * functional.adaptive_max_pool2d(x, 1).sigmoid()
        pooled_features = functional.adaptive_max_pool2d(x, (3, 5)) + functional.adaptive_avg_pool2d(x, (3, 5))
        x = x + functional.interpolate(pooled_features, x.shape[2:], mode="bilinear")
        return module.head(functional.unfold(x, 3, padding=1).unflatten(2, x.shape[2:]))

    return Lambda(
        forward,
        stem=nn.Conv2d(3, 12, 3, padding=(1, 2), padding_mode="circular"),
        norm=nn.InstanceNorm2d(12, affine=True),
        offsets=nn.Conv2d(12, 18, 3, padding=1),
        deform=nn.Conv2d(12, 12, 3),
        head=nn.Conv2d(108, 1, 1),
    )


def test_decompositions_preserve_the_output():
    model, image = load_model(create_decomposable_module(), size=(12, 19)), torch.randn(3, 3, 12, 19)
    torch.testing.assert_close(capture_graph(model).run(image), model(image), atol=1e-4, rtol=0)


def test_decomposed_model_deploys_with_a_quantized_deformable_layer(
    tensorrt_builder, tensorrt_include_directory, synthetic_dataset, tmp_path
):
    with use_short_schedule():
        result = camoquant.deploy(
            create_decomposable_module(), synthetic_dataset, synthetic_dataset, tmp_path, size=(12, 19), mode="plugin"
        )
    assert result.passed, result
    assert "deform" in [layer.name for layer in result.calibration.layers]
    assert result.calibration.coverage.low_bit_share == 1


@pytest.mark.parametrize("mode", ["circular", "reflect", "replicate", "constant"])
@pytest.mark.parametrize("pads", [(1, 3, 2, 0), (0, 0, 0, 4), (-2, 3, 1, -1)])
def test_every_padding_mode_is_captured_exactly(mode, pads):
    model, image = (
        load_model(Lambda(lambda _, x: functional.pad(x[:, :1], pads, mode)), size=(6, 9)),
        torch.randn(3, 3, 6, 9),
    )
    assert torch.equal(capture_graph(model).run(image), model(image))
