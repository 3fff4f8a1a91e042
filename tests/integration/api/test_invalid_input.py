"""Tests that each invalid input produces one error message before calibration starts."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from torch import nn

import camoquant
from camoquant._utils.errors import ModelError
from camoquant.cli import main
from camoquant.quantization.config import MethodConfig
from support.tiny import Lambda, create_tiny_model


@pytest.fixture(autouse=True)
def calibration_guard(monkeypatch):
    monkeypatch.setattr(MethodConfig, "load_handler", lambda *_: pytest.fail("Calibration started."))


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-999])


def corrupt_running_variance(path):
    state_dict = torch.load(path)
    state_dict["stem.1.running_var"][0] = torch.inf
    torch.save(state_dict, path)


@pytest.mark.parametrize(
    ("relative_path", "corrupt_path", "message"),
    [
        ("val/Imgs/scene_005.png", truncate_file, "scene_005.png: image file is truncated"),
        ("train/Imgs/scene_005.png", lambda path: path.write_text("<html>"), "scene_005.png: cannot identify"),
        ("val/Imgs/scene_005.png", lambda path: path.rename(path.with_suffix(".HEIC")).write_text(""), "005.HEIC"),
        ("val/Imgs/scene_005.png", Image.new("1", (10_000, 9_000)).save, "more than 80,000,000 pixels"),
        ("val/Imgs/scene_005.png", Image.new("1", (20_000, 9_000)).save, "more than 80,000,000 pixels"),
        ("val/GT/scene_005.png", lambda path: path.unlink(), "scene_005.png has no mask"),
        ("val/GT/scene_005.png", Image.new("L", (5, 7)).save, "height and width (7, 5)"),
        ("train/Imgs", shutil.rmtree, "No images in"),
        ("net.pth", truncate_file, "Cannot read the weights"),
        ("net.pth", corrupt_running_variance, "running_var hold NaN"),
        ("net.pth", lambda path: torch.save(create_tiny_model(), path), "holds Python objects"),
    ],
)
def test_deploy_rejects_invalid_input_without_traceback(
    tensorrt_builder, synthetic_dataset, tmp_path, monkeypatch, recwarn, relative_path, corrupt_path, message
):
    monkeypatch.chdir(tmp_path)
    for split_name in ("train", "val"):
        shutil.copytree(synthetic_dataset, split_name)
    torch.save(create_tiny_model().state_dict(), "net.pth")
    corrupt_path(tmp_path / relative_path)
    command = "deploy support.tiny:TinyNet --weights net.pth --size 38x50 --calib train --data val --mode native"
    result = CliRunner().invoke(main, command.split())
    assert result.exit_code == 2
    assert message in result.stderr and result.stderr.count("Error: ") <= 2 and "Traceback" not in result.stderr
    assert not [warning for warning in recwarn if warning.category is Image.DecompressionBombWarning]


@pytest.mark.parametrize("free_byte_count", [0, 1000])
def test_quantize_rejects_insufficient_disk_space(synthetic_dataset, tmp_path, monkeypatch, free_byte_count):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_byte_count))
    with pytest.raises(camoquant.CamoquantError, match="too full"):
        camoquant.quantize(create_tiny_model(), synthetic_dataset, tmp_path, size=(38, 50))


def test_predict_writes_nothing_if_a_later_image_is_corrupt(tiny_directory, synthetic_dataset, tmp_path):
    truncate_file(shutil.copytree(synthetic_dataset, tmp_path / "data") / "Imgs" / "scene_005.png")
    with pytest.raises(camoquant.CamoquantError, match="scene_005"):
        camoquant.predict(tiny_directory, tmp_path / "data", tmp_path / "masks")
    assert not (tmp_path / "masks").exists()


def test_unexportable_operator_error_names_its_module(synthetic_dataset, tmp_path):
    """ONNX Runtime has no erf in float64."""
    module = nn.Sequential(nn.Conv2d(3, 1, 1), nn.ReLU(), Lambda(lambda _, x: x.double().erf().float()))
    with pytest.raises(ModelError, match=r"aten\.erf\.default, in 2, cannot be exported"):
        camoquant.quantize(module, synthetic_dataset, tmp_path, size=8, activation="none")
