"""Tests of the allocator model and the FP16 baseline behind `tools/bench_zoo.py --memory`."""

import importlib
from pathlib import Path

import pytest
import torch

from camoquant.data.signature import ModelSignature, TensorSpec
from camoquant.ir.graph import Graph

MEBIBYTE = 2**20


@pytest.fixture
def import_tool(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "tools")
    return importlib.import_module


def test_allocator_merges_free_blocks_only_within_a_segment_and_a_stream(import_tool):
    allocator = import_tool("caching_allocator").CachingAllocator()
    blocks = [allocator.allocate_block(size * MEBIBYTE, "main") for size in (6, 6, 6, 11)]
    for index in (0, 2, 1, 3):
        allocator.free_block(blocks[index])
    for size, stream in [(21, "main"), (20, "main"), (1, "main"), (2, "side")]:
        allocator.allocate_block(size * MEBIBYTE, stream)
    assert [size / MEBIBYTE for size in allocator.segment_sizes] == [20, 12, 22, 2, 20]


def test_fp16_memory_counts_the_input_and_the_live_results(import_tool):
    graph = Graph(ModelSignature((TensorSpec("tokens", (1024, 1024)),), (TensorSpec("result", (1024, 1024)),)))
    [node], add_call = graph.add_inputs(), graph.fx_graph.call_function
    for _ in range(5):
        node = add_call(torch.ops.aten.permute.default, (add_call(torch.ops.aten.sin.default, (node,)), [0, 2, 1]))
    graph.fx_graph.output((node,))
    assert import_tool("activation_memory").compute_fp16_memory(graph, 1) == (3 * 2 * MEBIBYTE, (2 + 20) * MEBIBYTE)
