"""Tests of saving and loading a calibrated directory."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

import camoquant
from camoquant._utils.errors import ArtifactError
from camoquant.serialization.calibrated_directory import MANIFEST_FILENAME, load_calibrated_directory
from support.tiny import INPUT_SIZE, create_tiny_model

LOAD_WITHOUT_PICKLE_PROGRAM = """
import sys, torch
from pathlib import Path
from camoquant.serialization.calibrated_directory import load_calibrated_directory

def forbid_unpickling(event, arguments):
    assert event != "pickle.find_class"

sys.addaudithook(forbid_unpickling)
print(load_calibrated_directory(Path(sys.argv[1])).graph.run(torch.ones(1, 3, 38, 50)).double().sum().item())
assert "support.tiny" not in sys.modules
"""


@pytest.fixture
def calibrated_directory(tiny_directory, tmp_path):
    return shutil.copytree(tiny_directory, tmp_path / "moved")


def test_loading_needs_neither_model_source_nor_pickle(calibrated_directory):
    stdout = subprocess.check_output(
        [sys.executable, "-c", LOAD_WITHOUT_PICKLE_PROGRAM, calibrated_directory], cwd=calibrated_directory, text=True
    )
    assert (
        float(stdout)
        == load_calibrated_directory(calibrated_directory)
        .graph.run(torch.ones(1, 3, *INPUT_SIZE))
        .double()
        .sum()
        .item()
    )


def test_recalibration_is_deterministic_and_preserves_user_files(
    calibrated_directory, tiny_directory, synthetic_dataset
):
    (calibrated_directory / "notes.txt").write_text("user file")
    camoquant.quantize(
        create_tiny_model(), synthetic_dataset, calibrated_directory, size=INPUT_SIZE, method="tdq", bits="w8a8"
    )
    camoquant.quantize(
        create_tiny_model(),
        synthetic_dataset,
        calibrated_directory,
        size=INPUT_SIZE,
        method="tdq",
        dcrp="guarded",
        percentile=96,
    )
    original_contents = {path.name: path.read_bytes() for path in tiny_directory.iterdir()}
    assert {path.name: path.read_bytes() for path in calibrated_directory.iterdir()} == original_contents | {
        "notes.txt": b"user file"
    }


@pytest.mark.parametrize(
    ("edit_manifest", "message"),
    [
        (lambda manifest: manifest["graph"]["nodes"][0].update(operator="os.system"), "os.system"),
        (lambda manifest: manifest["graph"]["nodes"][0].update(operator="aten.from_file.default"), "from_file"),
        (lambda manifest: manifest.update(format_version=99, later_field=1), "format version 99. Upgrade"),
        (lambda manifest: manifest.pop("processing"), "damaged: processing"),
        (lambda manifest: manifest.update(weights_sha256="../../etc"), "damaged: weights_sha256"),
    ],
)
def test_invalid_manifest_is_rejected(calibrated_directory, edit_manifest, message):
    manifest = json.loads((calibrated_directory / MANIFEST_FILENAME).read_text())
    edit_manifest(manifest)
    (calibrated_directory / MANIFEST_FILENAME).write_text(json.dumps(manifest))
    with pytest.raises(ArtifactError, match=message):
        load_calibrated_directory(calibrated_directory)


def test_truncated_weights_are_reported_as_truncated(calibrated_directory):
    [weights_path] = calibrated_directory.glob("*.safetensors")
    weights_path.write_bytes(weights_path.read_bytes()[:-9])
    with pytest.raises(ArtifactError, match="truncated"):
        load_calibrated_directory(calibrated_directory)
