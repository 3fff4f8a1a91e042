"""Run `bench` on several networks, with random weights and synthetic images.

Latency does not depend on the values, so calibration is minimal and the results do not measure accuracy. On a GPU, this
validates and times every installed runtime at batch sizes 1 and 16. On the CPU, it prints a Markdown table of the
latencies at batch size 1 and of the launches and bytes that `export` counts.
"""

import sys
import tempfile
from itertools import product
from pathlib import Path

import click
from bench_zoo_cpu import run_cpu_cases
from bench_zoo_gpu import run_gpu_cases
from benchmark_cases import DEFAULT_BITS, NETWORKS, BenchmarkCase
from measure_zoo import PUBLISHED_MODEL_NAMES

from camoquant._utils.threads import THREAD_COUNT
from camoquant.benchmark import protocol

GPU_ROUND_SECONDS = 0.3


@click.command(help=__doc__)
@click.option(
    "--network", "network_names", type=click.Choice(list(NETWORKS)), multiple=True, default=PUBLISHED_MODEL_NAMES
)
@click.option("--method", "methods", type=click.Choice(["auto", "tdq", "axisq"]), multiple=True, default=["auto"])
@click.option("--bits", default=DEFAULT_BITS, show_default=True, help="The bit widths, as for `quantize`.")
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda", show_default=True)
@click.option(
    "--keep",
    "output_directory",
    type=Path,
    help="A directory for the files and results/*.json. Weights, calibrations and CPU baselines there are reused.",
)
@click.option(
    "--round-seconds",
    type=click.FloatRange(0, min_open=True),
    help=f"The time limit of a round of 100 runs. [default: {GPU_ROUND_SECONDS} on a GPU, and bench's on the CPU]",
)
@click.option(
    "--parity/--no-parity",
    "use_parity_check",
    default=True,
    help="On a GPU, whether to validate. Each run takes up to 14 GB.",
)
@click.option(
    "--noisy-runs",
    "noisy_run_count",
    default=4,
    show_default=True,
    help="On a GPU, the number of noise-perturbed simulation runs in validate.",
)
@click.option("--start-signal", "start_signal_path", type=Path, help="On a GPU, delay timing until this file exists.")
@click.option(
    "--prepare-only", "is_prepare_only", is_flag=True, help="On the CPU, only calibrate and cache the baselines' files."
)
@click.option("--counts-only", "is_counts_only", is_flag=True, help="On the CPU, only export and print the counts.")
@click.option(
    "--memory",
    "includes_memory",
    is_flag=True,
    help="With --counts-only, also compute the GPU memory of the activations, beside FP16's. This needs nvcc.",
)
@click.option(
    "--jobs",
    "job_count",
    type=click.IntRange(1),
    default=THREAD_COUNT,
    show_default=True,
    help="On the CPU, the number of processes that calibrate and export.",
)
def main(
    network_names: tuple[str, ...],
    methods: tuple[str, ...],
    bits: str,
    device: str,
    output_directory: Path | None,
    round_seconds: float | None,
    use_parity_check: bool,
    noisy_run_count: int,
    start_signal_path: Path | None,
    is_prepare_only: bool,
    is_counts_only: bool,
    includes_memory: bool,
    job_count: int,
) -> None:
    if (is_prepare_only or is_counts_only) and device != "cpu":
        raise click.UsageError("--prepare-only and --counts-only require --device cpu.")
    if is_prepare_only and (is_counts_only or not output_directory):
        raise click.UsageError("--prepare-only requires --keep, and excludes --counts-only.")
    if includes_memory and not is_counts_only:
        raise click.UsageError("--memory requires --counts-only.")
    with tempfile.TemporaryDirectory() as temporary_directory:
        root_directory = output_directory or Path(temporary_directory)
        (root_directory / "results").mkdir(parents=True, exist_ok=True)
        cases = [
            BenchmarkCase(root_directory, network_name, method, bits)
            for network_name, method in dict.fromkeys(product(network_names, methods))
        ]
        if device == "cpu":
            protocol.MAX_ROUND_SECONDS = round_seconds or protocol.MAX_ROUND_SECONDS
            is_successful = run_cpu_cases(
                cases,
                job_count,
                is_prepare_only=is_prepare_only,
                is_counts_only=is_counts_only,
                includes_memory=includes_memory,
            )
        else:
            is_successful = run_gpu_cases(
                cases, noisy_run_count, round_seconds or GPU_ROUND_SECONDS, start_signal_path, use_parity_check
            )
    sys.exit(not is_successful)


if __name__ == "__main__":
    main()
