"""Tests of multi-stream execution on CPU tensors, with mock streams that track which nodes are ordered before them."""

import operator
import random
import weakref
from contextlib import contextmanager

import pytest
import torch
from torch.utils import _pytree as pytree

from camoquant.backends.torch import large_activations, streams
from camoquant.backends.torch.storage_lifetimes import StorageRetainer
from camoquant.data.signature import ModelSignature, TensorSpec
from camoquant.ir.graph import Graph, call_node

aten = torch.ops.aten
SIGNATURE = ModelSignature((TensorSpec("image", (4, 4)),), (TensorSpec("prediction", (4, 4)),))


class MockStream:
    """A stream whose events are the sets of nodes that complete before them."""

    def __init__(self):
        self.completed_nodes = set()
        self.freed_block_readers = set()

    def record_event(self):
        return frozenset(self.completed_nodes)

    def wait_event(self, event):
        self.completed_nodes |= event

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())


class MockDevice:
    """Executes nodes, and records each node that could reuse a block of its stream while another stream reads it."""

    def __init__(self, monkeypatch):
        self.stream_stack = [MockStream()]
        self.readers_by_storage = weakref.WeakKeyDictionary()
        self.stream_by_node, self.racing_nodes, self.peak_storage_count = {}, [], 0
        monkeypatch.setattr(torch.cuda, "Stream", MockStream)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: self.stream_stack[-1])
        monkeypatch.setattr(torch.cuda, "stream", self.use_stream)

    @contextmanager
    def use_stream(self, stream):
        self.stream_stack.append(stream)
        yield
        self.stream_stack.pop()

    def execute_node(self, node, args, kwargs):
        result = call_node(node, args, kwargs)
        if node.target is operator.getitem:
            return result
        stream = self.stream_by_node[node] = self.stream_stack[-1]
        if not stream.freed_block_readers <= stream.completed_nodes:
            self.racing_nodes.append(node)
        stream.completed_nodes.add(node)
        for tensor in pytree.tree_leaves(result):
            if (storage := tensor.untyped_storage()) not in self.readers_by_storage and not node.target.is_view:
                readers = self.readers_by_storage[storage] = set()
                weakref.finalize(storage, stream.freed_block_readers.update, readers)
        for tensor in filter(torch.is_tensor, pytree.tree_leaves(args)):
            self.readers_by_storage.get(tensor.untyped_storage(), set()).add(node)
        self.peak_storage_count = max(self.peak_storage_count, len(self.readers_by_storage))
        return result

    def run_graph(self, graph, batch_size=2):
        image = torch.rand(batch_size, 4, 4)
        [output] = streams.run_graph_on_streams(graph, [image], self.execute_node)
        assert output.equal(graph.run(image))
        assert self.stream_stack[0].completed_nodes == set(self.stream_by_node)


def create_random_graph(seed):
    """Return a graph of sums, views and two-output nodes, each of which reads recent nodes."""
    generator, graph = random.Random(seed), Graph(SIGNATURE)
    nodes, add_call = graph.add_inputs(), graph.fx_graph.call_function
    for _ in range(40):
        left, right = generator.choices(nodes[-8:], k=2)
        match generator.choice(["add", "add", "view", "tuple"]):
            case "add":
                nodes.append(add_call(aten.add.Tensor, (left, right)))
            case "view":
                nodes.append(add_call(aten.permute.default, (left, [0, 2, 1])))
            case "tuple":
                nodes.append(add_call(operator.getitem, (add_call(aten.sort.default, (left,)), 0)))
    graph.fx_graph.output(add_call(aten.cat.default, ([node for node in nodes if not node.users], 1)))
    return graph


def create_attention_graph(block_count):
    """Return a graph of `block_count` blocks, each with a short branch beside a long one."""
    graph = Graph(SIGNATURE)
    [node], add_call = graph.add_inputs(), graph.fx_graph.call_function
    for _ in range(block_count):
        query = add_call(aten.sin.default, (node,))
        key = add_call(aten.cos.default, (add_call(aten.neg.default, (node,)),))
        node = add_call(aten.add.Tensor, (query, key))
    graph.fx_graph.output(node)
    return graph


@pytest.mark.parametrize("seed", range(20))
def test_no_block_is_freed_while_another_stream_may_read_it(monkeypatch, seed):
    device = MockDevice(monkeypatch)
    device.run_graph(create_random_graph(seed))
    assert len(set(device.stream_by_node.values())) > 1 and not device.racing_nodes


def test_mock_device_detects_races_without_the_retainer(monkeypatch):
    monkeypatch.setattr(StorageRetainer, "record_node", lambda *_: None)
    device = MockDevice(monkeypatch)
    device.run_graph(create_random_graph(0))
    assert device.racing_nodes


def test_live_storage_count_does_not_grow_with_depth(monkeypatch):
    peak_storage_counts = []
    for block_count in (10, 40):
        device = MockDevice(monkeypatch)
        device.run_graph(create_attention_graph(block_count))
        peak_storage_counts.append(device.peak_storage_count)
    assert peak_storage_counts[0] == peak_storage_counts[1]


@pytest.mark.parametrize(("batch_size", "stream_count"), [(2, 4), (8, 1)])
def test_nodes_with_large_activations_run_on_stream_zero(monkeypatch, batch_size, stream_count):
    monkeypatch.setattr(large_activations, "MAX_SMALL_BLOCK_BYTES", 2 * 4 * 4 * torch.float32.itemsize)
    device = MockDevice(monkeypatch)
    device.run_graph(create_attention_graph(3), batch_size)
    assert len(set(device.stream_by_node.values())) == stream_count and not device.racing_nodes


@pytest.mark.parametrize(("max_small_block_bytes", "expected_tensor_count"), [(127, 3), (128, 0)])
def test_peak_counts_live_large_activations_but_not_views_or_inputs(
    monkeypatch, max_small_block_bytes, expected_tensor_count
):
    monkeypatch.setattr(large_activations, "MAX_SMALL_BLOCK_BYTES", max_small_block_bytes)
    graph = create_attention_graph(1)
    [image], [query] = graph.input_nodes, graph.find_calls(aten.sin.default)
    with graph.fx_graph.inserting_before(query):
        query.args = (graph.fx_graph.call_function(aten.permute.default, (image, [0, 2, 1])),)
    tensor_bytes = 2 * 4 * 4 * torch.float32.itemsize
    assert large_activations.find_large_activations(graph, 2).peak_bytes == expected_tensor_count * tensor_bytes
