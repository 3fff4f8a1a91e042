"""INT8 quantization in a child process: `python -m camoquant.benchmark.baseline_process DIRECTORY VARIANT...`.

The quantizers mostly run Python code, so only separate processes run concurrently with the export. This module does
not import torch.
"""

import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from camoquant._utils.errors import CamoquantError, wrap_model_errors
from camoquant.benchmark.int8_baselines import quantize_dynamic_int8, quantize_openvino_int8, quantize_static_int8

FLOAT_VARIANT = "float"
DYNAMIC_INT8_VARIANT, STATIC_INT8_VARIANT, OPENVINO_INT8_VARIANT = "dynamic-int8", "static-int8", "openvino-int8"
QUANTIZE_FUNCTIONS = {
    DYNAMIC_INT8_VARIANT: quantize_dynamic_int8,
    STATIC_INT8_VARIANT: quantize_static_int8,
    OPENVINO_INT8_VARIANT: quantize_openvino_int8,
}
CALIBRATION_BATCH_FILENAME = "calibration.npz"


def get_model_path(directory: Path, variant: str) -> Path:
    """Return the model file of `variant`. It has its own subdirectory of `directory`, with any weights files."""
    return directory / variant / ("model.xml" if variant == OPENVINO_INT8_VARIANT else "model.onnx")


def get_error_path(directory: Path, variant: str) -> Path:
    """Return the file in `directory` that receives the error message if the quantizer of `variant` fails."""
    return directory / f"{variant}.error"


@contextmanager
def stage_model_file(model_path: Path) -> Iterator[Path]:
    """Yield the path at which to write `model_path`. Its directory is renamed on success, so it is never incomplete."""
    staging_directory = model_path.parent.with_suffix(".partial")
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir(parents=True)
    yield staging_directory / model_path.name
    staging_directory.rename(model_path.parent)


def quantize_variants(directory: Path, variants: Sequence[str]) -> None:
    """Quantize the float model in `directory` to each of `variants`, and write its model file or its error file."""
    with np.load(directory / CALIBRATION_BATCH_FILENAME) as archive:
        batches = [dict(archive)]
    for variant in variants:
        try:
            with wrap_model_errors("It failed"), stage_model_file(get_model_path(directory, variant)) as staged_path:
                QUANTIZE_FUNCTIONS[variant](get_model_path(directory, FLOAT_VARIANT), staged_path, batches)
        except CamoquantError as error:
            get_error_path(directory, variant).write_text(str(error))


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # NNCF would spend seconds importing it, and not use it.
    quantize_variants(Path(sys.argv[1]), sys.argv[2:])
