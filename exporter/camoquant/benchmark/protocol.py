"""The timing protocol of the AxisQ paper: 30 warmup iterations, then five rounds of 100 iterations."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from camoquant._utils.progress import track_progress
from camoquant._utils.records import Record

WARMUP_ITERATION_COUNT, ROUND_COUNT, MAX_ITERATION_COUNT = 30, 5, 100
MAX_ROUND_SECONDS = 2.0
"""A candidate that would exceed this time per round runs fewer iterations, and at least one."""
CONTENDER_LATENCY_RATIO = 1.5
"""A candidate is a contender if its latency is at most this multiple of the minimum in one of its comparison groups."""
COLD_RUN_ROUND_COUNT = 2
"""A non-contender whose first inference takes longer than this many rounds is not run again."""


@dataclass(frozen=True, eq=False)
class BenchmarkCandidate:
    """One implementation to time. `launch_inference` may return before `wait_for_completion` does."""

    name: str
    launch_inference: Callable[[], object]
    wait_for_completion: Callable[[], object] = lambda: None
    memory_bytes: int | None = None
    uses_cuda_graph: bool = False

    def measure_mean_seconds(self, iteration_count: int) -> float:
        """Return the mean wall-clock time of `iteration_count` consecutive inferences."""
        self.wait_for_completion()
        start_time = time.perf_counter()
        for _ in range(iteration_count):
            self.launch_inference()
        self.wait_for_completion()
        return (time.perf_counter() - start_time) / iteration_count


class Timing(Record):
    """The latency of one candidate at one batch size."""

    name: str
    """The candidate's name, such as `FP16`."""
    median_ms: float
    """The median of the rounds' mean latencies per batch, in milliseconds."""
    least_ms: float
    """The minimum of the rounds' mean latencies per batch, in milliseconds."""
    most_ms: float
    """The maximum of the rounds' mean latencies per batch, in milliseconds."""
    forwards: int
    """The number of iterations in each round."""
    rounds: int = ROUND_COUNT
    """The number of rounds. It is below five only on the CPU, for a slow candidate that is far from the fastest."""
    images_per_second: float
    """The throughput at the median latency."""
    memory_bytes: int | None
    """The peak GPU memory including the weights, or None if it was not measured."""
    launches: int | None = None
    """The number of GPU launches in the candidate's CUDA graph, or None if it was not measured."""


def time_candidates(
    candidates: Sequence[BenchmarkCandidate],
    batch_size: int,
    round_seconds: float | None = None,
    comparison_groups: Sequence[Sequence[BenchmarkCandidate]] | None = None,
) -> list[Timing]:
    """Time the candidates interleaved in every round, so that clock frequency drift affects all of them equally.

    Args:
        candidates: The implementations to time.
        batch_size: The number of images per inference, for the throughput.
        round_seconds: The time limit of each contender per round. Defaults to `MAX_ROUND_SECONDS`. Any other candidate
            has this limit for all of its rounds together.
        comparison_groups: The subsets of `candidates` whose minimum latency the caller uses. All of `candidates` are
            one more group. With None, every candidate is a contender.

    Returns:
        One timing for each candidate, in the same order.
    """
    max_round_seconds = round_seconds or MAX_ROUND_SECONDS
    groups = [[candidate] for candidate in candidates] if comparison_groups is None else comparison_groups
    latencies = {candidate: candidate.measure_mean_seconds(1) for candidate in candidates}
    contenders = _select_contenders(latencies, groups)
    for candidate, latency in latencies.items():
        if candidate in contenders or latency <= COLD_RUN_ROUND_COUNT * max_round_seconds:
            latencies[candidate] = min(latency, candidate.measure_mean_seconds(1))
    contenders = _select_contenders(latencies, groups)

    iteration_counts, round_counts = {}, {}
    for candidate, latency in latencies.items():
        is_contender = candidate in contenders
        time_limit = max_round_seconds if is_contender else max_round_seconds / ROUND_COUNT
        iteration_counts[candidate] = max(1, min(MAX_ITERATION_COUNT, int(time_limit / latency)))
        round_counts[candidate] = ROUND_COUNT if is_contender else int(max_round_seconds / latency)
        if warmup_count := iteration_counts[candidate] * WARMUP_ITERATION_COUNT // MAX_ITERATION_COUNT:
            candidate.measure_mean_seconds(warmup_count)

    round_latencies: dict[BenchmarkCandidate, list[float]] = {candidate: [] for candidate in candidates}
    for round_index in track_progress(range(ROUND_COUNT), "Timing"):
        for candidate in candidates:
            if round_index < round_counts[candidate]:
                round_latencies[candidate].append(candidate.measure_mean_seconds(iteration_counts[candidate]))
    return [
        _create_timing(candidate, seconds or [latencies[candidate]], iteration_counts[candidate], batch_size)
        for candidate, seconds in round_latencies.items()
    ]


def _select_contenders(
    latencies: Mapping[BenchmarkCandidate, float], groups: Sequence[Sequence[BenchmarkCandidate]]
) -> set[BenchmarkCandidate]:
    return {
        candidate
        for group in (list(latencies), *groups)
        for candidate in group
        if latencies[candidate] <= CONTENDER_LATENCY_RATIO * min(latencies[member] for member in group)
    }


def _create_timing(
    candidate: BenchmarkCandidate, round_latencies: Sequence[float], iteration_count: int, batch_size: int
) -> Timing:
    return Timing(
        name=candidate.name,
        median_ms=1000 * statistics.median(round_latencies),
        least_ms=1000 * min(round_latencies),
        most_ms=1000 * max(round_latencies),
        forwards=iteration_count,
        rounds=len(round_latencies),
        images_per_second=batch_size / statistics.median(round_latencies),
        memory_bytes=candidate.memory_bytes,
    )
