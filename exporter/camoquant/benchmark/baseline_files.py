"""The model files of the CPU baselines, which child processes prepare in the background."""

import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import onnx

from camoquant._utils.errors import ModelError
from camoquant._utils.processes import create_supervised_process_group
from camoquant._utils.progress import log
from camoquant.benchmark.baseline_process import (
    CALIBRATION_BATCH_FILENAME,
    DYNAMIC_INT8_VARIANT,
    FLOAT_VARIANT,
    OPENVINO_INT8_VARIANT,
    STATIC_INT8_VARIANT,
    get_error_path,
    get_model_path,
    stage_model_file,
)
from camoquant.benchmark.inputs import convert_to_feed, create_input_batch
from camoquant.data.predictions import encode_arrays
from camoquant.data.signature import ModelSignature
from camoquant.serialization.onnx_file import write_model_proto

CHILD_PROCESS_COMMAND = (sys.executable, "-P", "-m", "camoquant.benchmark.baseline_process")


@dataclass(frozen=True)
class BaselineFiles:
    """The model files in `directory`, with the child process of each variant that did not exist yet."""

    directory: Path
    processes: Mapping[str, subprocess.Popen]

    def wait_for_file(self, variant: str, baseline_name: str) -> Path:
        """Return the model file of `variant` once it is complete, or raise `ModelError` about `baseline_name`."""
        exit_status = self.processes[variant].wait() if variant in self.processes else None
        if (model_path := get_model_path(self.directory, variant)).exists():
            return model_path
        error_path = get_error_path(self.directory, variant)
        reason = error_path.read_text() if error_path.exists() else f"Its quantizer exited with status {exit_status}."
        raise ModelError(f"{baseline_name}. {reason}")


def has_openvino() -> bool:
    """Return whether OpenVINO and its quantizer are installed."""
    return bool(find_spec("openvino") and find_spec("nncf"))


@contextmanager
def prepare_baseline_files(
    directory: Path, signature: ModelSignature, export_float_model: Callable[[], onnx.ModelProto]
) -> Iterator[BaselineFiles]:
    """Write the float model, and start the INT8 quantizers. Those that are still running on exit are killed.

    Args:
        directory: The location of the files. Those that exist are reused.
        signature: The model's inputs. The quantizers calibrate on one random sample, so they are valid only for timing.
        export_float_model: Returns the FP32 ONNX model.
    """
    if not (float_path := get_model_path(directory, FLOAT_VARIANT)).exists():
        log.info("Exporting the float model to ONNX")
        with stage_model_file(float_path) as staged_path:
            write_model_proto(staged_path, export_float_model())
    calibration_batch = convert_to_feed(create_input_batch(signature, 1))
    (directory / CALIBRATION_BATCH_FILENAME).write_bytes(encode_arrays(calibration_batch))
    # ONNX Runtime's quantizers share a process, because both write a temporary file of the same name beside the input.
    variants_by_process = [
        [DYNAMIC_INT8_VARIANT, STATIC_INT8_VARIANT],
        [OPENVINO_INT8_VARIANT] if has_openvino() else [],
    ]
    processes: dict[str, subprocess.Popen] = {}
    with create_supervised_process_group() as process_group_id, ExitStack() as exit_stack:
        for variants in variants_by_process:
            missing_variants = [variant for variant in variants if not get_model_path(directory, variant).exists()]
            if not missing_variants:
                continue
            for variant in missing_variants:
                get_error_path(directory, variant).unlink(missing_ok=True)
            process = subprocess.Popen(
                [*CHILD_PROCESS_COMMAND, directory, *missing_variants],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=process_group_id,
            )
            exit_stack.enter_context(process)
            exit_stack.callback(process.kill)
            processes |= dict.fromkeys(missing_variants, process)
        yield BaselineFiles(directory, processes)
