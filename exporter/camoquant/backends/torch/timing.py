"""Timing of short GPU workloads without Python's launch overhead."""

from collections.abc import Callable
from itertools import pairwise

import torch

CALL_COUNT_PER_REPLAY, REPLAY_COUNT = 6, 3


def measure_gpu_microseconds(enqueue_kernels: Callable[[], object]) -> float:
    """Return the minimum time per call of `enqueue_kernels`, over replays of a CUDA graph that repeats the call.

    The operands may stay in the GPU's cache between calls.
    """
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAY_COUNT + 1)]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        enqueue_kernels()
        graph.capture_begin()  # Not torch.cuda.graph, which empties every cache first.
        for _ in range(CALL_COUNT_PER_REPLAY):
            enqueue_kernels()
        graph.capture_end()
        for event in events:
            graph.replay()
            event.record()
    stream.synchronize()
    return min(start.elapsed_time(end) for start, end in pairwise(events)) * 1000 / CALL_COUNT_PER_REPLAY
