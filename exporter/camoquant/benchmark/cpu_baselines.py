"""CPU baselines: the float model in ONNX Runtime and OpenVINO, with and without their INT8 quantizers."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnx
import onnxruntime

from camoquant._utils.errors import CamoquantError, wrap_model_errors
from camoquant._utils.progress import log
from camoquant.backends.onnxruntime.runner import create_onnx_session
from camoquant.benchmark.baseline_files import BaselineFiles, has_openvino
from camoquant.benchmark.baseline_process import (
    DYNAMIC_INT8_VARIANT,
    FLOAT_VARIANT,
    OPENVINO_INT8_VARIANT,
    STATIC_INT8_VARIANT,
)
from camoquant.benchmark.int8_baselines import import_openvino
from camoquant.benchmark.protocol import BenchmarkCandidate
from camoquant.data.arrays import Arrays

LaunchFunction = Callable[[], object]
BaselineSpec = tuple[str, str, Callable[[Path], LaunchFunction]]
"""A candidate's name, its variant of the model, and the function that loads that variant's file."""


class CpuBaselines:
    """Creates the ONNX Runtime and OpenVINO candidates, each specialized for a static batch size."""

    def __init__(self, files: BaselineFiles, skip_reasons: list[str]) -> None:
        """Use the models of `files`. `skip_reasons` receives a message for each baseline that cannot be run."""
        self._files = files
        self._skip_reasons = skip_reasons

    def create_onnxruntime_candidates(self, feed: Arrays) -> list[BenchmarkCandidate]:
        """Return the FP32, dynamic INT8 and static INT8 candidates for the input batch `feed`."""

        def create_launch_function(model_path: Path) -> LaunchFunction:
            options = onnxruntime.SessionOptions()
            options.add_free_dimension_override_by_name("batch", len(next(iter(feed.values()))))
            return partial(create_onnx_session(onnx.load(model_path), None, options).run, None, feed)

        variants = {"FP32": FLOAT_VARIANT, "dynamic INT8": DYNAMIC_INT8_VARIANT, "static INT8": STATIC_INT8_VARIANT}
        return self._create_runnable_candidates(
            [(f"ONNX Runtime {name}", variant, create_launch_function) for name, variant in variants.items()]
        )

    def create_openvino_candidates(self, feed: Arrays) -> list[BenchmarkCandidate]:
        """Return the FP32, BF16 (if the processor supports it) and INT8 candidates for the input batch `feed`.

        The INT8 candidate runs its float operators in BF16 if the processor supports it.
        """
        if not has_openvino():
            self._record_skip_reason("OpenVINO. Run `pip install openvino nncf`.")
            return []
        core = import_openvino().Core()

        def create_launch_function(precision: str, model_path: Path) -> LaunchFunction:
            model = core.read_model(model_path)
            model.reshape({name: list(array.shape) for name, array in feed.items()})
            hints = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": precision}
            return partial(core.compile_model(model, "CPU", hints).create_infer_request().infer, feed)

        has_bfloat16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        settings = [
            ("FP32", FLOAT_VARIANT, "f32"),
            *([("BF16", FLOAT_VARIANT, "bf16")] if has_bfloat16 else []),
            ("INT8", OPENVINO_INT8_VARIANT, "bf16" if has_bfloat16 else "f32"),
        ]
        return self._create_runnable_candidates(
            [
                (f"OpenVINO {name}", variant, partial(create_launch_function, precision))
                for name, variant, precision in settings
            ]
        )

    def _create_runnable_candidates(self, specs: list[BaselineSpec]) -> list[BenchmarkCandidate]:
        """Create and run each candidate once. Return those that succeed, and record a skip reason for the others."""
        candidates = []
        for name, variant, create_launch_function in specs:
            log.info("Preparing %s", name)
            try:
                with wrap_model_errors(f"{name}. It failed"):
                    (launch_inference := create_launch_function(self._files.wait_for_file(variant, name)))()
                candidates.append(BenchmarkCandidate(name, launch_inference))
            except CamoquantError as error:
                self._record_skip_reason(str(error))
        return candidates

    def _record_skip_reason(self, reason: str) -> None:
        if reason not in self._skip_reasons:
            self._skip_reasons.append(reason)
