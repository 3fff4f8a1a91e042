"""Assignment of independent branches to separate CUDA streams, so that small kernels overlap in a CUDA graph."""

import operator
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, fx

from camoquant.backends.torch.large_activations import find_large_activations, reserve_segment
from camoquant.backends.torch.storage_lifetimes import StorageRetainer
from camoquant.ir.allowlist import SIZE_ARITHMETIC_OPS
from camoquant.ir.graph import Graph, Inputs, NodeExecutor

SIDE_STREAM_COUNT = 4


def assign_streams(graph: Graph) -> dict[fx.Node, int]:
    """Return the stream index of each node of `graph` that launches work. Stream 0 runs the critical path.

    A node passes its stream on to the consumer with the longest remaining path. Of the inputs, only the one with the
    longest path does, so that the branches of the other inputs run concurrently.
    """
    consumers: dict[fx.Node, list[fx.Node]] = {node: [] for node in (*graph.input_nodes, *graph.nodes)}
    for node in filter(_is_tensor_op, graph.nodes):
        for producer in _list_producers(node):
            consumers[producer].append(node)
    remaining_path_lengths: dict[fx.Node, int] = {}
    for node in reversed(consumers):
        remaining_path_lengths[node] = 1 + max(
            (remaining_path_lengths[consumer] for consumer in consumers[node]), default=0
        )
    critical_input = max(graph.input_nodes, key=remaining_path_lengths.__getitem__)
    critical_consumers = {
        node: max(node_consumers, key=remaining_path_lengths.__getitem__)
        for node, node_consumers in consumers.items()
        if node_consumers and (node.op != "placeholder" or node is critical_input)
    }
    stream_indices = dict.fromkeys(graph.input_nodes, 0)
    side_stream_indices = cycle(range(1, SIDE_STREAM_COUNT + 1))
    for node in filter(_is_tensor_op, graph.nodes):
        inherited_indices = [
            stream_indices[producer] for producer in _list_producers(node) if critical_consumers.get(producer) is node
        ]
        stream_indices[node] = min(inherited_indices) if inherited_indices else next(side_stream_indices)
    return stream_indices


def run_graph_on_streams(graph: Graph, inputs: Inputs, executor: NodeExecutor) -> tuple[Tensor, ...]:
    """Run a graph on several streams, forking from and joining the current stream, which is stream 0.

    Nodes with large activations run on stream 0, because each stream that ran them would reserve its own peak.

    Args:
        graph: The FP16 graph to run.
        inputs: A batch for each input of `graph`, on the GPU.
        executor: Executes one node on the current stream.
    """
    large_activations = find_large_activations(graph, len(inputs[0]))
    if large_activations.peak_bytes:
        reserve_segment(large_activations.segment_bytes, inputs[0].device)
    stream_indices = assign_streams(graph) | dict.fromkeys(filter(_is_tensor_op, large_activations.nodes), 0)
    streams = [torch.cuda.current_stream()]
    while len(streams) <= SIDE_STREAM_COUNT:
        if (stream := torch.cuda.Stream()) not in streams:  # PyTorch's stream pool can return duplicates.
            streams.append(stream)
    completion_events = dict.fromkeys(graph.input_nodes, streams[0].record_event())
    used_stream_indices, retainer = {0}, StorageRetainer(len(streams))

    def execute_on_stream(node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if node not in stream_indices:
            return executor(node, args, kwargs)
        stream = streams[stream_indices[node]]
        cross_stream_producers = [
            producer
            for producer in _list_producers(node) or graph.input_nodes
            if stream_indices[producer] != stream_indices[node]
        ]
        for producer in cross_stream_producers:
            stream.wait_event(completion_events[producer])
        retainer.record_waits(stream_indices[node], cross_stream_producers)
        with torch.cuda.stream(stream):
            result = executor(node, args, kwargs)
        retainer.record_node(node, stream_indices[node], (args, kwargs), result)
        completion_events[node] = stream.record_event()
        used_stream_indices.add(stream_indices[node])
        return result

    outputs = graph.compute_outputs(inputs, execute_on_stream)
    for stream_index in used_stream_indices - {0}:
        streams[0].wait_stream(streams[stream_index])
    return outputs


def _is_tensor_op(node: fx.Node) -> bool:
    """Return False for size queries, size arithmetic and `getitem`, and True for any other `node`."""
    return node.target != torch.ops.aten.sym_size.int and node.target not in SIZE_ARITHMETIC_OPS


def _list_producers(node: fx.Node) -> list[fx.Node]:
    """Return the nodes that compute `node`'s tensor operands, resolving `getitem` and excluding constants."""
    input_nodes = (
        input_node.all_input_nodes[0] if input_node.target == operator.getitem else input_node
        for input_node in node.all_input_nodes
    )
    return [
        producer for producer in dict.fromkeys(input_nodes) if producer.op != "get_attr" and _is_tensor_op(producer)
    ]
