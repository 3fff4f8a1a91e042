"""bench_zoo.py on the CPU: a table of each network's counts and of its latency beside ONNX Runtime and OpenVINO."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from multiprocessing import get_context

from activation_memory import compute_fp16_memory, compute_kernel_memory, create_meta_kernel_graph
from benchmark_cases import BenchmarkCase
from tables import print_header, print_row

import camoquant
from camoquant._utils.progress import log
from camoquant.backends.native.plugin_library import build_emulator_library
from camoquant.benchmark.baseline_files import BaselineFiles, prepare_baseline_files
from camoquant.benchmark.float_reference import create_float_reference_graph
from camoquant.benchmark.session import BenchmarkSession, export_float_onnx
from camoquant.compiler.cost_model import find_compute_nodes
from camoquant.data.signature import ModelSignature
from camoquant.serialization.calibrated_directory import load_calibrated_directory
from camoquant.serialization.onnx_file import DOMAIN, load_onnx

BASELINE_NAMES = (
    "ONNX Runtime FP32",
    "ONNX Runtime dynamic INT8",
    "ONNX Runtime static INT8",
    "OpenVINO FP32",
    "OpenVINO BF16",
    "OpenVINO INT8",
)
COUNT_TITLES = ("Launches", "Standard nodes", "MB moved")
MEMORY_BATCH_SIZES = (1, 16)
MEMORY_TITLES = tuple(
    f"{quantity} MB at batch {batch_size} (FP16)"
    for batch_size in MEMORY_BATCH_SIZES
    for quantity in ("Peak", "Reserved")
)

CaseFunction = Callable[[BenchmarkCase], list[str]]
"""Runs one stage of a case, and returns its table cells."""


def prepare_cached_baseline_files(
    case: BenchmarkCase, signature: ModelSignature
) -> AbstractContextManager[BaselineFiles]:
    """Prepare the missing baseline files for the network of `case`, in a cache that all methods share."""
    directory = case.root_directory / f"{case.network_name}-baselines"
    return prepare_baseline_files(directory, signature, lambda: export_float_onnx(case.load_float_model(), "fp32"))


def export_case(case: BenchmarkCase) -> list[str]:
    """Calibrate `case` if necessary, export it, and return the cells of `COUNT_TITLES`."""
    case.calibrate_model("cpu")
    report = camoquant.export(case.directory, case.onnx_path, force=True)
    case.save_result("export", report)
    standard_node_count = sum(node.domain != DOMAIN for node, _ in find_compute_nodes(load_onnx(case.onnx_path).model))
    return [f"{report.launches:,}", f"{standard_node_count:,}", f"{report.activation_bytes / 1e6:,.0f}"]


def export_case_with_memory(case: BenchmarkCase) -> list[str]:
    """Return the cells of `export_case`, followed by those of `MEMORY_TITLES`."""
    cells, graph = export_case(case), load_calibrated_directory(case.directory).graph
    kernel_graph = create_meta_kernel_graph(graph, build_emulator_library(None))
    float_graph = create_float_reference_graph(graph)
    for batch_size in MEMORY_BATCH_SIZES:
        usages = compute_kernel_memory(kernel_graph, batch_size), compute_fp16_memory(float_graph, batch_size)
        cells += [
            f"{kernel_bytes / 1e6:,.1f} ({fp16_bytes / 1e6:,.1f})"
            for kernel_bytes, fp16_bytes in zip(*usages, strict=True)
        ]
    return cells


def prepare_case(case: BenchmarkCase) -> list[str]:
    """Calibrate `case` and write its missing baseline files. Return the cell with their directory."""
    case.calibrate_model("cpu")
    signature = load_calibrated_directory(case.directory).processing.signature
    with prepare_cached_baseline_files(case, signature) as files:
        for variant in files.processes:
            files.wait_for_file(variant, variant)
    return [str(files.directory)]


def benchmark_case(case: BenchmarkCase) -> list[str]:
    """Benchmark the exported `case` at batch size 1, save the report, and return the latency and speedup cells."""
    calibrated_model = load_calibrated_directory(case.directory)
    with prepare_cached_baseline_files(case, calibrated_model.processing.signature) as baseline_files:
        session = BenchmarkSession(
            calibrated_model,
            [load_onnx(case.onnx_path)],
            case.load_float_model(),
            "cpu",
            use_torch_compile=False,
            kernels="native",
            baseline_files=baseline_files,
        )
        report = session.run_benchmark([1])
    case.save_result("bench-cpu", report)
    for reason in report.not_timed:
        log.warning("%s: not timed: %s", case, reason)
    [run] = report.races
    baseline_ms = {timing.name: timing.median_ms for timing in (*run.onnx_runtime, *run.openvino)}
    return [
        *(f"{baseline_ms[name]:,.1f}" if name in baseline_ms else "" for name in BASELINE_NAMES),
        f"{run.subject.median_ms:,.1f}",
        f"{min(baseline_ms.values()) / run.subject.median_ms:.2f}×",
    ]


def catch_errors(function: CaseFunction, case: BenchmarkCase) -> list[str] | None:
    """Return `function(case)`. If it fails, print the traceback and return None, so that the other cases still run."""
    try:
        return function(case)
    except Exception:
        traceback.print_exc()
        return None


def map_cases(function: CaseFunction, cases: Sequence[BenchmarkCase], job_count: int) -> Iterator[list[str] | None]:
    """Yield `catch_errors(function, case)` for each of `cases` in order, computed in up to `job_count` processes."""
    if min(job_count, len(cases)) == 1:
        yield from map(partial(catch_errors, function), cases)
        return
    with ProcessPoolExecutor(job_count, get_context("spawn")) as pool:
        yield from pool.map(partial(catch_errors, function), cases)


def print_table(titles: Sequence[str], cases: Sequence[BenchmarkCase], rows: Iterator[list[str] | None]) -> bool:
    """Print the row of each of `cases` as `rows` yields it, under `titles`. Return whether no row is None."""
    print_header("Network", *titles)
    is_successful = True
    for case, cells in zip(cases, rows, strict=True):
        print_row(f"`{case.network_name}`, `{case.method}`", *(cells or ["FAILED"]))
        is_successful &= cells is not None
    return is_successful


def run_cpu_cases(
    cases: Sequence[BenchmarkCase],
    job_count: int,
    *,
    is_prepare_only: bool,
    is_counts_only: bool,
    includes_memory: bool,
) -> bool:
    """Export `cases` in parallel, benchmark them sequentially, and return whether all succeeded.

    Args:
        cases: The networks and methods to run.
        job_count: The number of processes that calibrate and export.
        is_prepare_only: Whether to only calibrate and fill the baseline caches.
        is_counts_only: Whether to only calibrate and export.
        includes_memory: Whether to add the computed GPU memory to the counts of `is_counts_only`.
    """
    for case in cases:
        case.write_weights()
    if is_prepare_only:
        # The methods of one network share a cache, and each case already runs two quantizer processes.
        return print_table(["Baselines"], cases, map_cases(prepare_case, cases, 1))
    if includes_memory:
        rows = map_cases(export_case_with_memory, cases, job_count)
        return print_table([*COUNT_TITLES, *MEMORY_TITLES], cases, rows)
    count_rows = map_cases(export_case, cases, job_count)
    if is_counts_only:
        return print_table(COUNT_TITLES, cases, count_rows)

    def iterate_rows() -> Iterator[list[str] | None]:
        # All exports finish before any timing starts.
        for case, count_cells in zip(cases, list(count_rows), strict=True):
            timing_cells = catch_errors(benchmark_case, case) if count_cells else None
            yield [*timing_cells, *count_cells] if timing_cells and count_cells else None

    titles = [*(f"{name}, ms" for name in (*BASELINE_NAMES, "camoquant")), "Speedup over the best", *COUNT_TITLES]
    return print_table(titles, cases, iterate_rows())
