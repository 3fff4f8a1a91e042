"""Tests of `predict` and `evaluate` with a model that outputs the image's brightness, which identifies the image."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from torch import nn

import camoquant
from camoquant._utils.errors import DataError
from camoquant.data.samples import find_images

OPTIONS = {"size": 8, "mean": (0, 0, 0), "std": (1, 1, 1), "activation": "none"}


class BrightnessModel(nn.Module):
    """A model whose output is the mean of the image's channels."""

    def forward(self, image):
        return image.mean(1, keepdim=True)


def write_images(root_directory, gray_level_by_name, dtype=np.uint8):
    """Write an 8×8 image for each name in `gray_level_by_name`: the left half has that level, the right is 0."""
    for name, level in gray_level_by_name.items():
        (root_directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.tile(np.repeat(dtype([level, 0]), 4), (8, 1))).save(root_directory / name)


def read_levels(root):
    """Return the top-left pixel of each file under `root`, by relative path."""
    return {path.relative_to(root).as_posix(): np.asarray(Image.open(path))[0, 0] for path in root.rglob("*.*")}


@pytest.mark.parametrize("image_directory", [".", "Imgs"])
@pytest.mark.parametrize("output_name", ["out", "masks", "images", "fox/out"])
def test_predict_mirrors_the_directory_tree_and_never_reads_its_output(tmp_path, image_directory, output_name):
    levels = {"0.png": 10, "fox/0.png": 20, "owl/day/0.png": 30}
    write_images(tmp_path / image_directory, levels)
    for _ in range(2):
        result = camoquant.predict(BrightnessModel(), tmp_path, tmp_path / output_name, **OPTIONS)
        assert read_levels(tmp_path / output_name) == levels
        assert f"3 masks to {tmp_path / output_name} " in str(result)
    assert len(find_images(tmp_path)) == 3


@pytest.mark.parametrize("image_directory", [".", "Imgs"])
def test_predict_into_the_image_directory_is_idempotent(tmp_path, image_directory):
    directory = tmp_path / image_directory
    write_images(directory, {"a.bmp": 10, "fox/a.bmp": 20})
    for _ in range(2):
        masks = camoquant.predict(BrightnessModel(), tmp_path, directory, **OPTIONS).masks
        assert masks == [directory / "a.png", directory / "fox/a.png"]


def test_concurrent_predict_calls_write_the_mask_of_each_image(tmp_path):
    gray_level_mappings = [{f"{level}.png": level for level in range(start, 120, 2)} for start in (0, 1)]
    for index in (0, 1):
        write_images(tmp_path / str(index), gray_level_mappings[index])
    with ThreadPoolExecutor(2) as pool:
        list(
            pool.map(
                lambda name: camoquant.predict(BrightnessModel(), tmp_path / name, tmp_path / "out", **OPTIONS), "01"
            )
        )
    assert read_levels(tmp_path / "out") == gray_level_mappings[0] | gray_level_mappings[1]


def test_evaluate_rejects_predictions_as_ground_truth(tmp_path):
    write_images(tmp_path, {"Imgs/a.png": 200})
    camoquant.predict(BrightnessModel(), tmp_path, tmp_path / "masks", **OPTIONS)
    for masks in (None, tmp_path / "masks"):
        with pytest.raises(DataError, match=r"a\.png is a prediction that camoquant wrote"):
            camoquant.evaluate(BrightnessModel(), tmp_path, masks=masks, **OPTIONS)
    write_images(tmp_path, {"GT/a.png": 255})
    assert camoquant.evaluate(BrightnessModel(), tmp_path, **OPTIONS).metrics.mae == 0


def test_evaluate_uses_the_test_split(tmp_path):
    write_images(tmp_path / "Train", {"Image/a.png": 200, "GT_Object/a.png": 0})
    write_images(tmp_path / "Test", {"Image/a.png": 200, "GT_Object/a.png": 255, "GT_Edge/a.png": 0})
    metrics = camoquant.evaluate(BrightnessModel(), tmp_path, **OPTIONS).metrics
    assert (metrics.images, metrics.mae) == (1, 0)


@pytest.mark.parametrize("source_kind", ["model", "artifact"])
def test_bit_depth_option_scales_the_model_input(tmp_path, pytestconfig, source_kind):
    source, options = BrightnessModel(), OPTIONS
    if source_kind == "artifact":
        source, options = pytestconfig.rootpath / "tests/released/format-1/model.onnx", {"kernels": "bodies"}
    write_images(tmp_path / "8", {"a.png": 200})
    write_images(tmp_path / "14", {"Imgs/a.png": 200 << 6, "GT/a.png": 255}, np.uint16)
    with pytest.raises(DataError, match="--bit-depth"):
        camoquant.predict(source, tmp_path / "14", tmp_path / "actual", **options)
    [actual] = camoquant.predict(source, tmp_path / "14", tmp_path / "actual", bit_depth=14, **options).masks
    [expected] = camoquant.predict(source, tmp_path / "8", tmp_path / "expected", **options).masks
    assert actual.read_bytes() == expected.read_bytes()
    assert camoquant.evaluate(source, tmp_path / "14", bit_depth=14, **options).metrics.images == 1
