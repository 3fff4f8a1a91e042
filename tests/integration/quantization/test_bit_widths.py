"""Tests of per-layer bit widths, recipe files and the quantization coverage report."""

import json

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import camoquant
from camoquant._utils.errors import SettingError
from camoquant.cli import main
from camoquant.ir.ops import LOW_BIT_MATMUL_OPS
from camoquant.quantization.bit_widths import matches_layer_pattern
from camoquant.serialization.calibrated_directory import load_calibrated_directory
from support import pyramid
from support.tiny import INPUT_SIZE, Lambda, create_tiny_model


def get_bit_widths(report):
    """Return (weight bits, activation bits) by layer name from `report`."""
    return {layer.name: (layer.weight_bits, layer.activation_bits) for layer in report.layers}


def read_weight_bits(directory):
    """Return each layer's weight bit width from the packed weights in the calibrated `directory`."""
    graph = load_calibrated_directory(directory).graph
    return {
        node.meta["layer"]: graph.get_constant(node.args[2]).shape[-1] for node in graph.find_calls(*LOW_BIT_MATMUL_OPS)
    }


def test_layer_patterns_match_layers_and_their_parent_modules():
    assert all(matches_layer_pattern(name, "mlp") for name in ("mlp", "mlp.0", "mlp#2"))
    assert matches_layer_pattern("blocks.3.mlp.fc1", "*.mlp")
    assert not matches_layer_pattern("mlp2", "mlp") and not matches_layer_pattern("blocks.10.q", "blocks.1")


@pytest.mark.parametrize("method", ["tdq", pytest.param("axisq", marks=pytest.mark.slow)])
def test_per_layer_bit_widths_are_stored_and_pass_parity(synthetic_dataset, tmp_path, method):
    layer_overrides = {"block": "w3a3", "block.k": "W8A8", "block.mlp.0": "w2a5", "stem": "w8a2", "fuse": "float"}
    options = pyramid.AXISQ_OPTIONS if method == "axisq" else {"size": pyramid.INPUT_SIZE, "method": method}
    with pyramid.use_short_schedule():
        report = camoquant.quantize(
            pyramid.create_pyramid_model(), synthetic_dataset, tmp_path, layers=layer_overrides, **options
        )
    expected = dict.fromkeys(["down", "embed", "head"], (4, 4)) | {"stem": (8, 8)}
    expected |= dict.fromkeys(["block.q", "block.v", "block.out", "block.mlp.2"], (3, 3))
    expected |= {"block.k": (8, 8), "block.mlp.0": (2, 5)}
    assert get_bit_widths(report) == expected
    assert read_weight_bits(tmp_path) == {name: bits for name, (bits, _) in expected.items()}
    assert report.coverage.left_in_float == {"fuse": "requested by fuse"}
    assert camoquant.validate(
        tmp_path, camoquant.export(tmp_path, tmp_path / "model.onnx").path, synthetic_dataset
    ).passed


def test_command_line_options_override_the_recipe_file(synthetic_dataset, tmp_path):
    torch.save(create_tiny_model().state_dict(), tmp_path / "net.pth")
    lines = ['method = "tdq"', 'weights = "net.pth"', 'size = "38x50"', 'bits = "w2a2"', 'conv-scale = "calibrated"']
    lines += ["[layers]", '"mlp.2" = "w2a6"', 'mlp = "w8a8"', 'head = "float"', 'stem.0 = "w3a8"']
    (tmp_path / "recipe.toml").write_text("\r\n".join(lines), "utf-8-sig")
    arguments = ["quantize", "support.tiny:TinyNet", "--calib", synthetic_dataset, "-o", tmp_path / "out", "--json"]
    arguments += ["--recipe", tmp_path / "recipe.toml", "--bits", "w3a3", "--layer", "mlp.2=w4a4"]
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)["recipe"]["conv_scale"] == "calibrated"
    three_bit_layers = dict.fromkeys(["stem.0", "patches", "qkv", "dilated"], 3)
    assert read_weight_bits(tmp_path / "out") == three_bit_layers | {"mlp.0": 8, "mlp.2": 4}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('method = "axisq"\neffort = ["low"]', "effort: "),
        ("bitz = 4", "bitz is not an option"),
        ("bits = w4a4", "Cannot read the recipe.*line 1"),
        ('[layers]\nhaed = "float"', "haed matches no"),
        ('[layers]\ndepthwise = "w8a8"', "depthwise matches no quantized layer"),
        ('[layers]\nhead = "int8"', "layers: expected the form w4a4"),
        ('[layers]\n"*" = "float"', "nothing to quantize"),
        ('method = "axisq"\n[layers]\nhead = "w8a7"', "2 to 6 bits, or 8"),
    ],
)
def test_invalid_recipe_files_are_rejected(synthetic_dataset, tmp_path, text, message):
    (tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(SettingError, match=message):
        camoquant.quantize(
            create_tiny_model(), synthetic_dataset, tmp_path, size=INPUT_SIZE, recipe=tmp_path / "recipe.toml"
        )


def test_coverage_reports_the_low_bit_fraction_of_macs(synthetic_dataset, tmp_path):
    def forward(module, x):
        tokens = module.depthwise(module.dense(x)).flatten(2).transpose(1, 2)[:, None]
        return module.head(nn.functional.scaled_dot_product_attention(tokens, tokens, tokens))

    layers = {"dense": nn.Conv2d(3, 8, 3), "depthwise": nn.Conv2d(8, 8, 3, groups=8), "head": nn.Linear(8, 1)}
    coverage = camoquant.quantize(Lambda(forward, **layers), synthetic_dataset, tmp_path, size=8, effort="low").coverage
    low_bit_mac_count, float_mac_count = 36 * 27 * 8 + 16 * 8, 16 * 9 * 8 + 2 * 16 * 16 * 8
    assert (coverage.multiply_accumulates, coverage.low_bit_share) == (
        low_bit_mac_count + float_mac_count,
        low_bit_mac_count / (low_bit_mac_count + float_mac_count),
    )
