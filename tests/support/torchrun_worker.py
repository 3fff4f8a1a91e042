"""The program that each process runs in tests/integration/api/test_torchrun.py.

Usage: `python -m support.torchrun_worker DATASET_DIRECTORY OUTPUT_DIRECTORY [distributed]`
"""

import json
import sys
from pathlib import Path
from unittest import mock

import torch

import camoquant
from camoquant.data.samples import find_images
from camoquant.quantization.methods.auto.layer_fit import LayerFitter
from camoquant.quantization.methods.tdq import calibrate
from camoquant.quantization.schedules import RECONSTRUCTION_SCHEDULES, ReconstructionSchedule
from support import pyramid, tiny

dataset_directory = sys.argv[1]
output_directory = Path(sys.argv[2])
is_distributed = len(sys.argv) > 3
second_moments = {}
reports = {}
read_paths = set()


def record_moments(function, get_statistics):
    """Wrap `function` so that each call records the second moments of `get_statistics(*arguments)`."""

    def record_call_moments(*arguments, **keywords):
        result = function(*arguments, **keywords)
        second_moments.setdefault(function.__name__, []).append(get_statistics(*arguments).compute_second_moments()[0])
        return result

    return record_call_moments


def record_image_read(path, bit_depth, read_image=camoquant.data.batches.read_image):
    """Record that this process read an image, and return the image.

    Args:
        path: The image file, which is added to `read_paths`.
        bit_depth: Passed to `read_image`.
        read_image: The unpatched reader, bound at definition time.
    """
    read_paths.add(path)
    return read_image(path, bit_depth)


def calibrate_and_record_reads(*arguments, calibrate_tdq=calibrate.calibrate_tdq):
    """Call the unpatched `calibrate_tdq` with `arguments`, recording the images that the calibration reads."""
    with mock.patch("camoquant.data.batches.read_image", record_image_read):
        return calibrate_tdq(*arguments)


def quantize_model(name, model, **options):
    """Quantize a model and record its report.

    Args:
        name: The key in `reports`, and the subdirectory of `output_directory`.
        model: The float `nn.Module`.
        **options: Keyword arguments for `camoquant.quantize`.
    """
    reports[name] = camoquant.quantize(
        model, dataset_directory, output_directory / name, distributed=is_distributed, **options
    ).model_dump()


with (
    mock.patch.object(
        calibrate, "_round_weights", record_moments(calibrate._round_weights, lambda *arguments: arguments[2])
    ),
    mock.patch.object(
        LayerFitter,
        "solve_weights",
        record_moments(LayerFitter.solve_weights, lambda fitter, _: fitter._input_statistics),
    ),
    pyramid.use_short_schedule(),
):
    with mock.patch.object(calibrate, "calibrate_tdq", calibrate_and_record_reads):
        quantize_model("tdq", tiny.create_tiny_model(), size=tiny.INPUT_SIZE, method="tdq")
    quantize_model("auto", tiny.create_tiny_model(), size=tiny.INPUT_SIZE, bits="w4a4")
    # With every image in each batch and QDrop disabled, one process and two processes compute the same updates.
    with (
        mock.patch.dict(
            RECONSTRUCTION_SCHEDULES,
            low=ReconstructionSchedule(image_count=6, iteration_count=3, batch_size=6, hessian_image_count=1),
        ),
        mock.patch("camoquant.quantization.reconstruction.qdrop.DROP_PROBABILITY", 0),
        mock.patch("camoquant.quantization.reconstruction.reconstruct.select_matmul_dtype", lambda _: torch.float32),
    ):
        quantize_model("axisq", pyramid.create_pyramid_model(), bits="w4a4", tile=(4, 5), **pyramid.AXISQ_OPTIONS)
if not is_distributed or torch.distributed.get_rank() == 0:
    torch.save(second_moments, output_directory / "moments.pt")
    (output_directory / "reports.json").write_text(
        json.dumps(reports | {"read_fraction": len(read_paths) / len(find_images(Path(dataset_directory)))})
    )
