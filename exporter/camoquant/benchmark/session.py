"""A benchmark session: the candidates that this machine supports, timed at each batch size."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice
from typing import Any, NamedTuple

import onnx
import torch
from polygraphy.backend.base import BaseRunner
from torch import nn

from camoquant._utils import gpu
from camoquant._utils.errors import CamoquantError, wrap_model_errors
from camoquant._utils.options import KernelChoice, Precision
from camoquant._utils.progress import log
from camoquant._utils.storage.temporary import create_scratch_directory
from camoquant._utils.threads import CORE_COUNT
from camoquant.backends.factory import create_onnx_runtime
from camoquant.backends.onnxruntime.runner import choose_kernels, create_onnx_runner
from camoquant.backends.tensorrt.builder import build_engine
from camoquant.backends.tensorrt.builder_process import BatchProfile
from camoquant.backends.tensorrt.runner import EngineRunner, create_engine_runner
from camoquant.backends.tensorrt.target import BUILDER_DISPLAY_NAMES, choose_target
from camoquant.backends.torch.kernel_graph import KernelGraph, load_gpu_kernels
from camoquant.benchmark import candidates, layer_profile
from camoquant.benchmark.baseline_files import BaselineFiles, prepare_baseline_files
from camoquant.benchmark.cpu_baselines import CpuBaselines
from camoquant.benchmark.float_reference import create_float_reference_graph
from camoquant.benchmark.inputs import convert_to_feed, create_input_batch
from camoquant.benchmark.protocol import BenchmarkCandidate, time_candidates
from camoquant.benchmark.report import BenchmarkReport, BenchmarkRun
from camoquant.compiler.onnx.conversion import convert_to_onnx
from camoquant.compiler.pipeline import compile_graph
from camoquant.data.signature import ModelSignature
from camoquant.frontend.capture.capture import capture_graph
from camoquant.ir.graph import Graph
from camoquant.serialization.calibrated_directory import CalibratedModel
from camoquant.serialization.engine_file import EngineInfo
from camoquant.serialization.onnx_file import OnnxFile


class EngineFile(NamedTuple):
    """A loaded engine that can run on this machine, with its metadata."""

    engine: bytes
    info: EngineInfo


@dataclass(frozen=True)
class BenchmarkSession:
    """The model, loaded files and options of one benchmark.

    The subject under test is the last of `files`. Without files, it is the kernels called from PyTorch on a GPU, and a
    new ONNX export on the CPU. If `model` is None, the float baselines run a graph with the same shapes.
    """

    calibrated_model: CalibratedModel
    files: Sequence[OnnxFile | EngineFile]
    model: nn.Module | None
    device: str
    use_torch_compile: bool
    on_compiled: Callable[[], object] = lambda: None
    """Called before GPU timing, so that sessions in several processes can compile concurrently and time serially."""
    use_cpu_baselines: bool = True
    kernels: KernelChoice | None = None
    captured_graph: Graph | None = None
    """The graph of `model`, if the caller has already captured it."""
    baseline_files: BaselineFiles | None = None
    """The files of the CPU baselines, if the caller has already started to prepare them."""

    def run_benchmark(self, batch_sizes: Sequence[int]) -> BenchmarkReport:
        """Time all candidates at each of `batch_sizes`."""
        float_model = create_float_reference_graph(self.calibrated_model.graph) if self.model is None else self.model
        is_on_gpu = self.device == "cuda"
        skip_reasons: list[str] = []
        with candidates.use_benchmark_backend_flags(), wrap_model_errors("The benchmark failed"):
            runs = list(
                (self._run_gpu_benchmarks if is_on_gpu else self._run_cpu_benchmarks)(
                    float_model, batch_sizes, skip_reasons
                )
            )
        processor_description = f"{torch.cpu.get_capabilities().get('cpu_name')}, {CORE_COUNT} logical cores"
        return BenchmarkReport(
            device=torch.cuda.get_device_name() if is_on_gpu else f"the CPU ({processor_description})",
            baseline="a network of the same shapes" if self.model is None else "the model itself",
            profiled="camoquant's kernels, each in isolation" if is_on_gpu else "the nodes in ONNX Runtime",
            not_timed=skip_reasons,
            races=runs,
        )

    def _run_gpu_benchmarks(
        self, float_model: nn.Module | Graph, batch_sizes: Sequence[int], skip_reasons: list[str]
    ) -> Iterator[BenchmarkRun]:
        graph = self.calibrated_model.graph
        try:
            fp16_runners = build_fp16_engines(self.captured_graph or float_model, batch_sizes)
        except CamoquantError as error:
            fp16_runners = {}
            skip_reasons.append(f"TensorRT FP16. {error}")
        if not self.use_torch_compile:
            skip_reasons.append("torch.compile, which is usually the best FP16.")
        for batch_size in batch_sizes:
            inputs = create_input_batch(graph.signature, batch_size, "cuda")
            get_kernel_graph = cache(lambda: KernelGraph(graph, load_gpu_kernels()))
            with ExitStack() as exit_stack:
                fp32_candidate, *fp16_candidates = candidates.create_float_candidates(
                    float_model, inputs, use_torch_compile=self.use_torch_compile
                )
                if fp16_runner := fp16_runners.pop(batch_size, None):
                    fp16_candidates.append(
                        candidates.create_runner_candidate(fp16_runner.name, fp16_runner, inputs, exit_stack)
                    )
                runners = [self._create_gpu_runner(artifact) for artifact in self.files]
                self.on_compiled()
                quantized_candidates = [
                    candidates.create_simulation_candidate(graph, inputs),
                    candidates.create_function_candidate("kernels from PyTorch", get_kernel_graph, inputs),
                ]
                quantized_candidates += [
                    candidates.create_runner_candidate(runner.name, runner, inputs, exit_stack) for runner in runners
                ]
                yield _run_candidates(
                    batch_size,
                    partial(layer_profile.profile_gpu_kernels, get_kernel_graph(), inputs),
                    fp32_candidate,
                    quantized_candidates,
                    fp16=fp16_candidates,
                )

    def _run_cpu_benchmarks(
        self, float_model: nn.Module | Graph, batch_sizes: Sequence[int], skip_reasons: list[str]
    ) -> Iterator[BenchmarkRun]:
        graph = self.calibrated_model.graph
        library = choose_kernels(self.kernels, "cpu")
        with ExitStack() as baseline_stack:
            if self.use_cpu_baselines:
                baseline_files = self.baseline_files or baseline_stack.enter_context(
                    prepare_temporary_baseline_files(self.captured_graph or float_model, graph.signature)
                )
                cpu_baselines = CpuBaselines(baseline_files, skip_reasons)
            else:
                cpu_baselines = None
                skip_reasons.append("ONNX Runtime's and OpenVINO's baselines.")
            if not (use_fp16 := candidates.has_cpu_fp16_support()):
                skip_reasons.append("FP16, which PyTorch only emulates on this processor.")
            model = self._get_onnx_model()  # The baselines' quantizers run concurrently with this export.
            runner = create_onnx_runner(model, library)
            for batch_size in batch_sizes:
                inputs = create_input_batch(graph.signature, batch_size)
                feed = convert_to_feed(inputs)
                with ExitStack() as exit_stack:
                    fp32_candidate, *fp16_candidates = candidates.create_float_candidates(
                        float_model, inputs, use_torch_compile=False, use_fp16=use_fp16
                    )
                    quantized_candidates = [
                        candidates.create_simulation_candidate(graph, inputs),
                        candidates.create_runner_candidate(runner.name, runner, inputs, exit_stack),
                    ]
                    onnxruntime_candidates = cpu_baselines.create_onnxruntime_candidates(feed) if cpu_baselines else []
                    openvino_candidates = cpu_baselines.create_openvino_candidates(feed) if cpu_baselines else []
                    yield _run_candidates(
                        batch_size,
                        partial(layer_profile.profile_onnxruntime_nodes, model, library, inputs),
                        fp32_candidate,
                        quantized_candidates,
                        [quantized_candidates[-1:], onnxruntime_candidates or [fp32_candidate], openvino_candidates],
                        fp16=fp16_candidates,
                        onnx_runtime=onnxruntime_candidates,
                        openvino=openvino_candidates,
                    )

    def _get_onnx_model(self) -> onnx.ModelProto:
        """Return the model of the last ONNX file, or else a new FP16 export."""
        if onnx_models := [artifact.model for artifact in self.files if isinstance(artifact, OnnxFile)]:
            return onnx_models[-1]
        log.info("Exporting to ONNX")
        return convert_to_onnx(compile_graph(self.calibrated_model.graph, "fp16"), "fp16")

    def _create_gpu_runner(self, artifact: OnnxFile | EngineFile) -> BaseRunner:
        if isinstance(artifact, EngineFile):
            return create_engine_runner(artifact.engine, artifact.info)
        return create_onnx_runtime(artifact, "cuda", self.kernels).runner


def _run_candidates(
    batch_size: int,
    profile_layers: Callable[[], list[layer_profile.LayerTime]],
    fp32_candidate: BenchmarkCandidate,
    quantized_candidates: list[BenchmarkCandidate],
    comparison_groups: list[list[BenchmarkCandidate]] | None = None,
    **baseline_groups: list[BenchmarkCandidate],
) -> BenchmarkRun:
    """Time the baselines and `quantized_candidates`, whose last is the subject.

    `comparison_groups` is passed to `time_candidates`. Each other keyword is a field of the result.
    """
    all_candidates = [fp32_candidate, *chain(*baseline_groups.values()), *quantized_candidates]
    timings = time_candidates(all_candidates, batch_size, comparison_groups=comparison_groups)
    layer_times = profile_layers()
    timings_with_launches = (
        timing.model_copy(update={"launches": candidates.count_launches(candidate)})
        for timing, candidate in zip(timings, all_candidates, strict=True)
    )
    fp32_timing = next(timings_with_launches)
    timings_by_group = {
        group_name: list(islice(timings_with_launches, len(group))) for group_name, group in baseline_groups.items()
    }
    *other_timings, subject_timing = timings_with_launches
    return BenchmarkRun(
        batch=batch_size,
        subject=subject_timing,
        fp32=fp32_timing,
        others=other_timings,
        layers=layer_times,
        **timings_by_group,
    )


def export_float_onnx(float_model: Any, precision: Precision) -> onnx.ModelProto:
    """Convert `float_model`, a float model or its `Graph`, to an ONNX model in `precision`."""
    return convert_to_onnx(
        float_model.copy() if isinstance(float_model, Graph) else capture_graph(float_model), precision
    )


@contextmanager
def prepare_temporary_baseline_files(float_model: Any, signature: ModelSignature) -> Iterator[BaselineFiles]:
    """Export `float_model`, a float model or its `Graph`, to a scratch directory, and start the INT8 quantizers."""
    with (
        create_scratch_directory() as directory,
        prepare_baseline_files(directory, signature, partial(export_float_onnx, float_model, "fp32")) as files,
    ):
        yield files


def build_fp16_engines(float_model: Any, batch_sizes: Sequence[int]) -> dict[int, EngineRunner]:
    """Return a TensorRT FP16 baseline of `float_model` for each of `batch_sizes`, with static shapes for speed."""
    target = choose_target("native", [gpu.get_compute_capability() or 0])
    model = export_float_onnx(float_model, "fp16")
    runners = {}
    for batch_size in batch_sizes:
        log.info("Building an FP16 engine for batch size %d", batch_size)
        for graph_input in model.graph.input:
            graph_input.type.tensor_type.shape.dim[0].dim_value = batch_size
        engine = build_engine(model, target, BatchProfile(opt=batch_size, max=batch_size))[0]
        runners[batch_size] = EngineRunner(engine, target.builder, f"FP16, {BUILDER_DISPLAY_NAMES[target.builder]}")
    return runners
