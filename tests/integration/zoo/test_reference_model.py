"""Tests of the swin-tiny-cod reference model, its Swin backbone and the demo."""

import os
import selectors

import pytest
import torch
from huggingface_hub import constants

import camoquant
from camoquant.frontend.zoo import swin_tiny_cod
from camoquant.frontend.zoo.swin import Swin


def test_backbone_matches_the_transformers_implementation():
    from transformers import SwinModel

    model = swin_tiny_cod.load_pretrained_model().eval()
    reference_model = SwinModel.from_pretrained(swin_tiny_cod.BACKBONE_REPOSITORY).eval()
    image = torch.randn(2, 3, 224, 224)
    with torch.no_grad():
        last_stage_features = model.extract_features(image)[-1]
        torch.testing.assert_close(
            reference_model.layernorm(last_stage_features).flatten(1, 2),
            reference_model(image).last_hidden_state,
            rtol=1e-3,
            atol=1e-3,
        )


def test_hub_timeout_beyond_the_range_of_epoll_is_clamped(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    swin_tiny_cod.load_pretrained_model()
    with selectors.DefaultSelector() as selector, os.fdopen(os.eventfd(1)) as ready_file:
        selector.register(ready_file, selectors.EVENT_READ)
        assert selector.select(constants.HF_HUB_ETAG_TIMEOUT)


def test_swin_b_has_the_state_dict_of_the_original_release():
    with torch.device("meta"):
        state_dict = Swin(image_size=384, channel_count=128, depths=(2, 2, 18, 2), window_size=12).state_dict()
    assert state_dict["layers.0.blocks.1.attn_mask"].shape == (64, 144, 144)
    assert state_dict["layers.2.blocks.17.attn.relative_position_bias_table"].shape == (529, 16)
    assert state_dict["layers.2.downsample.reduction.weight"].shape == (1024, 2048)
    assert "layers.3.blocks.1.attn_mask" not in state_dict


def test_packaged_decoder_is_smaller_than_2_mb():
    assert swin_tiny_cod.DECODER_WEIGHTS_PATH.stat().st_size < 2e6


@pytest.mark.usefixtures("tensorrt_builder", "tensorrt_include_directory")
def test_demo_passes_on_synthetic_samples(tmp_path, monkeypatch):
    monkeypatch.setattr("camoquant.api.demo.SYNTHETIC_SAMPLE_COUNT", 8)
    result = camoquant.demo(output=tmp_path)
    assert result.passed, str(result)
    assert "generated from CC0 textures" in str(result)
    assert len(result.calibration.layers) == 65 < result.engine.plugin_layers == result.onnx.custom_nodes
    assert "generated from CC0 textures" in result.page.read_text()
    assert result.onnx.launches <= 240
    assert result.onnx.file_bytes <= 19e6


@pytest.mark.slow
@pytest.mark.usefixtures("tensorrt_builder", "tensorrt_include_directory")
def test_demo_meets_the_accuracy_targets_on_camo(research_data_directory, tmp_path):
    result = camoquant.demo(research_data_directory / "camo", tmp_path, mode="plugin")
    assert result.passed, str(result)
    assert not result.calibration.coverage.left_in_float
    assert result.float_accuracy.metrics.s_alpha >= 0.75
    assert result.float_accuracy.metrics.s_alpha - result.deployed_accuracy.metrics.s_alpha <= 0.015
    assert result.calibration.effective_bits.per_weight <= 4.3


@pytest.mark.slow
def test_axisq_keeps_most_of_the_weighted_f_at_two_bits(research_data_directory, tmp_path):
    """The shortest schedule keeps about 66% of the weighted F-measure. The default keeps 80%, but is too slow here."""
    train_directory, test_directory = (
        research_data_directory / "camo" / "train",
        research_data_directory / "camo" / "test",
    )
    report = camoquant.quantize("swin-tiny-cod", train_directory, tmp_path, method="axisq", bits="w2a2", effort="low")
    assert {layer.activation_bits for layer in report.layers[1:]} == {2}
    assert sum(layer.tile == (7, 7) for layer in report.layers) == 34
    onnx_path = camoquant.export(tmp_path, tmp_path / "model.onnx").path
    quantized_weighted_f, float_weighted_f = (
        camoquant.evaluate(source, test_directory).metrics.weighted_f for source in (onnx_path, "swin-tiny-cod")
    )
    assert quantized_weighted_f >= 0.58 * float_weighted_f
