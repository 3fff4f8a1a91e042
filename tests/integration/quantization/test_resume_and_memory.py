"""Tests of long calibration runs: resumption from the stage cache, cache invalidation and peak memory."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import camoquant
from camoquant.data.samples import find_samples
from camoquant.frontend.capture.capture import capture_graph
from camoquant.frontend.models import load_model
from camoquant.quantization.methods.axisq.config import AxisqConfig
from camoquant.quantization.reconstruction import reconstruct
from camoquant.quantization.reconstruction.stage_cache import StageCache
from camoquant.serialization.calibrated_directory import CACHE_DIRECTORY_NAME
from support.pyramid import AXISQ_OPTIONS, INPUT_SIZE, create_pyramid_model, use_short_schedule

QUANTIZE_OPTIONS = AXISQ_OPTIONS | {"bits": "w3a2", "tile": (4, 5)}

CALIBRATION_SCRIPT = """
import json, os, resource, signal, sys, camoquant
from camoquant.quantization.reconstruction import reconstruct
from support.pyramid import create_pyramid_model, use_short_schedule

def train_student_then_kill_process(student, objective, *arguments, train_student=reconstruct.train_student):
    train_student(student, objective, *arguments)
    if objective.block.name.startswith(sys.argv[4]):
        os.kill(os.getpid(), signal.SIGKILL)

reconstruct.train_student = train_student_then_kill_process
with use_short_schedule():
    camoquant.quantize(
        create_pyramid_model(), sys.argv[1], sys.argv[2], images=int(sys.argv[3]), **json.loads(sys.argv[5])
    )
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def calibrate_in_subprocess(
    calibration_directory, output_directory, image_count=64, kill_block_prefix="no block", options=QUANTIZE_OPTIONS
):
    """Run `CALIBRATION_SCRIPT` and return the completed process, whose stdout is its peak RSS in KiB.

    The process kills itself after training the first block whose name starts with `kill_block_prefix`.
    """
    python_path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.getenv("PYTHONPATH")]))
    command = [
        sys.executable,
        "-c",
        CALIBRATION_SCRIPT,
        calibration_directory,
        output_directory,
        str(image_count),
        kill_block_prefix,
        json.dumps(options),
    ]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": python_path}, stdout=subprocess.PIPE, text=True)


def read_output_files(directory):
    """Return the bytes of each top-level file in `directory`, by name."""
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


@pytest.fixture
def trained_block_names(monkeypatch):
    """Return a list that records the name of each block that this process trains."""
    trained_block_names, train_student = [], reconstruct.train_student
    monkeypatch.setattr(
        reconstruct,
        "train_student",
        lambda *arguments: trained_block_names.append(arguments[1].block.name) or train_student(*arguments),
    )
    return trained_block_names


@pytest.mark.slow
def test_killed_run_resumes_and_writes_identical_files(
    synthetic_dataset, axisq_directory, tmp_path, trained_block_names
):
    assert (
        calibrate_in_subprocess(synthetic_dataset, tmp_path, kill_block_prefix="block.q").returncode == -signal.SIGKILL
    )
    assert {path.suffix for path in tmp_path.rglob("*") if path.is_file()} == {".stage", ".lock"}
    with use_short_schedule():
        camoquant.quantize(create_pyramid_model(), synthetic_dataset, tmp_path, **QUANTIZE_OPTIONS)
    assert trained_block_names == ["block.q to mlp.2", "fuse to head"]
    assert read_output_files(tmp_path) == read_output_files(axisq_directory)


def test_corrupted_cache_stage_is_recomputed(synthetic_dataset, axisq_directory, tmp_path, trained_block_names, caplog):
    directory = shutil.copytree(axisq_directory, tmp_path / "moved")
    [block_path], [ranges_path] = (
        directory.glob(f"{CACHE_DIRECTORY_NAME}/*/block-1.stage"),
        directory.glob(f"{CACHE_DIRECTORY_NAME}/*/ranges.stage"),
    )
    block_path.write_bytes(block_path.read_bytes()[:-4] + b"oops")
    ranges_path.write_bytes(ranges_path.read_bytes()[:40])
    with use_short_schedule():
        camoquant.quantize(create_pyramid_model(), synthetic_dataset, directory, **QUANTIZE_OPTIONS)
    assert trained_block_names == ["down"]
    assert read_output_files(directory) == read_output_files(axisq_directory)


def test_cache_key_depends_on_every_calibration_input(synthetic_dataset, tmp_path):
    data_directory = shutil.copytree(synthetic_dataset, tmp_path / "data")
    model = load_model(create_pyramid_model(), size=INPUT_SIZE)
    graph = capture_graph(model)

    def get_cache_directory(processing=model.processing, **options):
        samples = find_samples(data_directory, require_masks=False)
        return StageCache(tmp_path, graph, samples, processing, AxisqConfig(**options)).directory

    cache_directories = [
        get_cache_directory(),
        get_cache_directory(seed=1),
        get_cache_directory(bits="w2a4"),
        get_cache_directory(effort="low"),
        get_cache_directory(hessian="plain"),
    ]
    assert get_cache_directory() == cache_directories[0]
    cache_directories.append(get_cache_directory(model.processing.model_copy(update={"channels": "bgr"})))
    for subdirectory in ("Imgs", "GT"):
        Image.open(data_directory / subdirectory / "scene_003.png").rotate(180).save(
            data_directory / subdirectory / "scene_003.png"
        )
        cache_directories.append(get_cache_directory())
    shutil.rmtree(data_directory / "GT")
    cache_directories.append(get_cache_directory())
    next(iter(graph.constants.values())).view(-1)[0] += 1e-3
    cache_directories.append(get_cache_directory())
    next(node for node in graph.nodes if 30 in node.args).update_arg(1, 31)
    cache_directories.append(get_cache_directory())
    assert len(set(cache_directories)) == len(cache_directories)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [QUANTIZE_OPTIONS, {"size": INPUT_SIZE, "method": "tdq"}, {"size": INPUT_SIZE}],
    ids=["axisq", "tdq", "auto"],
)
def test_peak_memory_is_independent_of_the_image_count(synthetic_dataset, tmp_path, options):
    """The 576 additional images alone would add 140 MB if they were kept in memory."""
    (tmp_path / "images").mkdir()
    for index in range(640):
        (tmp_path / "images" / f"{index}.png").symlink_to(synthetic_dataset / "Imgs" / f"scene_00{index % 6}.png")
    baseline_rss_kib, large_run_rss_kib = (
        int(
            calibrate_in_subprocess(
                tmp_path / "images", tmp_path / "out", image_count, options=options | {"allow_collapse": True}
            ).stdout
        )
        for image_count in (64, 640)
    )
    assert large_run_rss_kib - baseline_rss_kib < 50_000
