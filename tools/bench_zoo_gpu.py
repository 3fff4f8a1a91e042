"""bench_zoo.py on a GPU: `validate` and `bench` on every installed runtime.

Networks are prepared in parallel. Each benchmark then has exclusive use of the GPU.
"""

import logging
import time
import traceback
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from benchmark_cases import BenchmarkCase

import camoquant
from camoquant._utils import gpu
from camoquant._utils.errors import UnavailableError
from camoquant._utils.records import Record
from camoquant.api.bench import load_benchmark_file
from camoquant.backends.onnxruntime.runner import has_cuda_provider
from camoquant.backends.tensorrt.target import choose_builder
from camoquant.benchmark import protocol
from camoquant.benchmark.candidates import create_float_candidates, use_benchmark_backend_flags
from camoquant.benchmark.inputs import create_input_batch
from camoquant.benchmark.session import BenchmarkSession
from camoquant.data.synthetic import write_synthetic_samples
from camoquant.serialization.calibrated_directory import load_calibrated_directory
from camoquant.validation.parity import end_to_end

BATCH_SIZES = (1, 16)
WORKER_THREAD_COUNT = 3


def can_build_engines() -> bool:
    """Return whether an installed TensorRT builder supports this machine's GPU."""
    try:
        choose_builder([gpu.get_compute_capability() or 0])
    except UnavailableError:
        return False
    return True


def list_model_files(case: BenchmarkCase, batch_size: int) -> list[Path]:
    """Return the files of `case` that this machine can run on its GPU. An engine is tuned for `batch_size`."""
    engine_paths = [case.root_directory / f"{case}-batch{batch_size}.engine"] if can_build_engines() else []
    return [*([case.onnx_path] if has_cuda_provider() else []), *engine_paths]


def report_result(case: BenchmarkCase, label: str, result: Record) -> None:
    """Save and print the `result` of `case` under `label`."""
    case.save_result(label, result)
    print(f"\n{case}, {label}\n{result}", flush=True)


def create_artifacts(case: BenchmarkCase) -> None:
    """Calibrate `case` unless it is already calibrated, export it, and build one engine per batch size if possible."""
    case.calibrate_model("cuda")
    report_result(case, "export", camoquant.export(case.directory, case.onnx_path))
    for batch_size in BATCH_SIZES if can_build_engines() else ():
        engine_info = camoquant.build(
            case.onnx_path, list_model_files(case, batch_size)[-1], mode="plugin", opt_batch=batch_size
        )
        report_result(case, f"build-batch{batch_size}", engine_info)


def fill_compile_cache(case: BenchmarkCase, batch_size: int) -> None:
    """Compile the float model of `case` for `batch_size`, so that the benchmark hits torch.compile's cache."""
    model = case.load_float_model()
    with use_benchmark_backend_flags():
        create_float_candidates(model, create_input_batch(model.signature, batch_size, "cuda"), use_torch_compile=True)


def validate_case(case: BenchmarkCase, model_path: Path | None, noisy_run_count: int) -> None:
    """Run the parity check, save its report, and raise AssertionError if it fails.

    Args:
        case: The calibrated network.
        model_path: The ONNX or engine file to validate, or None for the kernels called from PyTorch.
        noisy_run_count: The minimum number of noise-perturbed simulation runs.
    """
    end_to_end.MIN_NOISY_RUN_COUNT = noisy_run_count
    report = camoquant.validate(case.directory, model_path, case.root_directory / "synthetic_samples")
    report_result(case, f"parity-{model_path.suffix[1:] if model_path else 'pytorch'}", report)
    if not report.passed:
        raise AssertionError(f"Parity failed for {model_path or case.directory}.")


def benchmark_case(
    case: BenchmarkCase, batch_size: int, round_seconds: float, ready_event: Any, start_event: Any
) -> None:
    """Prepare a benchmark, wait for exclusive use of the GPU, run the benchmark and save its report.

    Args:
        case: The calibrated network.
        batch_size: The batch size to time.
        round_seconds: The time limit of one timing round.
        ready_event: The event that this function sets when compilation is complete.
        start_event: The event that this function waits for before timing.
    """
    protocol.MAX_ROUND_SECONDS = round_seconds
    calibrated_model = load_calibrated_directory(case.directory)
    model = case.load_float_model()
    session = BenchmarkSession(
        calibrated_model,
        list(map(load_benchmark_file, list_model_files(case, batch_size))),
        model,
        "cuda",
        True,
        lambda: (ready_event.set(), start_event.wait()),
    )
    report_result(case, f"bench-batch{batch_size}", session.run_benchmark([batch_size]))


def initialize_worker() -> None:
    """Limit a worker process's thread count and log level."""
    torch.set_num_threads(WORKER_THREAD_COUNT)
    logging.getLogger("camoquant").setLevel(logging.WARNING)


def wait_for_jobs(jobs: Iterable[Future]) -> bool:
    """Wait for `jobs`, print the traceback of each failure, and return whether all succeeded."""
    job_errors = [error for job in jobs if (error := job.exception())]
    for error in job_errors:
        traceback.print_exception(error)
    return not job_errors


def run_gpu_cases(
    cases: Sequence[BenchmarkCase],
    noisy_run_count: int,
    round_seconds: float,
    start_signal_path: Path | None,
    use_parity_check: bool,
) -> bool:
    """Build and validate `cases` in parallel, benchmark them sequentially, and return whether all jobs succeeded.

    Args:
        cases: The networks and methods to run.
        noisy_run_count: The minimum number of noise-perturbed simulation runs per parity check.
        round_seconds: The time limit of one timing round.
        start_signal_path: A file that must exist before timing starts, or None.
        use_parity_check: Whether to validate each case.
    """
    write_synthetic_samples(cases[0].root_directory / "synthetic_samples", 2, seed=0)
    spawn_context = get_context("spawn")
    case_by_network = {case.network_name: case for case in cases}
    start_time = time.monotonic()

    def log_stage(stage: str) -> None:
        print(f"{stage} after {time.monotonic() - start_time:.0f} s", flush=True)

    # Each job runs in a new process, so it has a separate CUDA context.
    pool = ProcessPoolExecutor(6 * len(cases), spawn_context, initialize_worker, max_tasks_per_child=1)
    with spawn_context.Manager() as manager, pool:
        is_successful = wait_for_jobs([pool.submit(case.write_weights) for case in case_by_network.values()])
        compile_jobs = [
            pool.submit(fill_compile_cache, case, batch_size)
            for case, batch_size in product(case_by_network.values(), BATCH_SIZES)
        ]
        artifact_jobs = {case: pool.submit(create_artifacts, case) for case in cases}
        is_successful &= wait_for_jobs(artifact_jobs.values())
        log_stage("Built")
        cases = [case for case, job in artifact_jobs.items() if not job.exception()]
        validation_jobs = [
            pool.submit(validate_case, case, model_path, noisy_run_count)
            for case in (cases if use_parity_check else ())
            for model_path in (None, *list_model_files(case, 1))
        ]
        is_successful &= wait_for_jobs(compile_jobs)
        log_stage("Compiled")
        benchmark_jobs = []
        for case, batch_size in product(cases, BATCH_SIZES):
            ready_event, start_event = manager.Event(), manager.Event()
            job = pool.submit(benchmark_case, case, batch_size, round_seconds, ready_event, start_event)
            benchmark_jobs.append((job, ready_event, start_event))
        is_successful &= wait_for_jobs(validation_jobs)
        log_stage("Validated")
        while not all(ready_event.is_set() or job.done() for job, ready_event, _ in benchmark_jobs):
            time.sleep(0.2)
        log_stage("Ready to benchmark")
        while start_signal_path and not start_signal_path.exists():
            time.sleep(0.2)
        for job, _, start_event in benchmark_jobs:
            start_event.set()
            is_successful &= wait_for_jobs([job])
        log_stage("Timed")
    return is_successful
