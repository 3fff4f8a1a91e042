"""The result records of `bench`, and their text formatting."""

from collections import Counter

from pydantic import Field, computed_field

from camoquant._utils.records import Record
from camoquant.benchmark.layer_profile import LayerTime
from camoquant.benchmark.protocol import Timing

MAX_LISTED_OP_TYPE_COUNT = 6


class BenchmarkRun(Record):
    """The timings of all candidates at one batch size."""

    batch: int
    """The batch size."""
    subject: Timing
    """The timing of the quantized model under test."""
    fp32: Timing
    """The timing of the PyTorch FP32 baseline."""
    fp16: list[Timing]
    """The timings of the FP16 baselines: PyTorch and, on a GPU, torch.compile and TensorRT."""
    others: list[Timing]
    """The timings of the quantized model on other backends, such as the simulation."""
    layers: list[LayerTime]
    """The per-node profile of the quantized model."""
    onnx_runtime: list[Timing] = Field(default_factory=list)
    """The timings of ONNX Runtime's float and INT8 baselines. Empty on a GPU."""
    openvino: list[Timing] = Field(default_factory=list)
    """The timings of OpenVINO's float and INT8 baselines. Empty on a GPU."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def over_fp32(self) -> float:
        """The speedup of `subject` over the FP32 baseline."""
        return self.fp32.median_ms / self.subject.median_ms

    @computed_field  # type: ignore[prop-decorator]
    @property
    def over_best_fp16(self) -> float | None:
        """The speedup of `subject` over the fastest FP16 baseline, or None if none was timed."""
        return self._compute_speedup(self.fp16)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def over_best_onnx_runtime(self) -> float | None:
        """The speedup of `subject` over the fastest ONNX Runtime baseline, or None if none was timed."""
        return self._compute_speedup(self.onnx_runtime)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def over_best_openvino(self) -> float | None:
        """The speedup of `subject` over the fastest OpenVINO baseline, or None if none was timed."""
        return self._compute_speedup(self.openvino)

    def _compute_speedup(self, timings: list[Timing]) -> float | None:
        return min(timing.median_ms for timing in timings) / self.subject.median_ms if timings else None

    def __str__(self) -> str:
        timings = [self.fp32, *self.fp16, *self.others, *self.onnx_runtime, *self.openvino, self.subject]
        name_width = max(len(timing.name) for timing in timings)
        column_headers = (
            f"{'median ms':>11}{'min to max':>21}{'rounds':>8}{'iterations':>12}"
            f"{'images/s':>10}{'GPU MB':>8}{'launches':>10}"
        )
        lines = [f"{f'Batch {self.batch}':{name_width + 2}}{column_headers}"]
        for timing in timings:
            memory_mb = "" if timing.memory_bytes is None else round(timing.memory_bytes / 1e6)
            latency_range = f"{timing.least_ms:.2f} to {timing.most_ms:.2f}"
            lines.append(
                f"  {timing.name:{name_width}}{timing.median_ms:11.2f}{latency_range:>21}"
                f"{timing.rounds:8}{timing.forwards:12}"
                f"{timing.images_per_second:10.1f}{memory_mb:>8}{timing.launches or '':>10}".rstrip()
            )
        for speedups in (
            {"FP32": self.over_fp32, "the best FP16": self.over_best_fp16},
            {"ONNX Runtime's best": self.over_best_onnx_runtime, "OpenVINO's best": self.over_best_openvino},
        ):
            if speedup_phrases := [_format_speedup(speedup, name) for name, speedup in speedups.items() if speedup]:
                lines.append(f"  The quantized model is {' and '.join(speedup_phrases)}.")
        nanoseconds_by_op_type = Counter[str]()
        node_counts = Counter(layer.node for layer in self.layers)
        for layer in self.layers:
            nanoseconds_by_op_type[layer.node] += round(layer.microseconds * 1000)
        lines += [
            f"    {nanoseconds / nanoseconds_by_op_type.total():4.0%} in {node_counts[op_type]} × {op_type}"
            for op_type, nanoseconds in nanoseconds_by_op_type.most_common(MAX_LISTED_OP_TYPE_COUNT)
        ]
        return "\n".join(lines)


class BenchmarkReport(Record):
    """The result of `bench`."""

    device: str
    """The name of the GPU or CPU."""
    baseline: str
    """What the float baselines run: the float model, or a graph with the same shapes."""
    profiled: str
    """What the per-node profiles measure."""
    not_timed: list[str]
    """The skipped baselines, with the reasons."""
    races: list[BenchmarkRun]
    """One run for each batch size."""

    def __str__(self) -> str:
        heading = f"On {self.device}. The float baselines run {self.baseline}. The profile is of {self.profiled}."
        return "\n".join([heading, *map(str, self.races), *(f"Not timed: {reason}" for reason in self.not_timed)])


def _format_speedup(speedup: float, baseline_name: str) -> str:
    if speedup >= 1:
        return f"{speedup:.2f}× as fast as {baseline_name}"
    return f"SLOWER than {baseline_name} ({speedup:.2f}× its speed)"
