"""Linear-time replacements for two steps of ONNX Runtime's static quantizer, which give the same quantized model.

The originals scan every node for every tensor, so they dominate the time for a graph with thousands of nodes.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization.onnx_model import ONNXModel

from camoquant.data.arrays import Arrays

REDUCTION_OP_TYPES = ("ReduceMin", "ReduceMax")


def measure_ranges(model_path: Path, op_types: Collection[str], batches: Iterable[Arrays]) -> quantization.TensorsData:
    """Return the minimum and maximum of each activation that a node of `op_types` reads or writes.

    Args:
        model_path: The FP32 ONNX file.
        op_types: The op types that are quantized.
        batches: The calibration batches, each with the inputs by name.
    """
    model = onnx.load(model_path)
    graph, original_nodes = model.graph, list(model.graph.node)
    pending_names = {
        name for node in original_nodes if node.op_type in op_types for name in (*node.input, *node.output) if name
    } - {tensor.name for tensor in graph.initializer}
    tensor_names, output_names = [], []
    del graph.node[:]
    for node in original_nodes:
        graph.node.append(node)
        # Each reduction directly follows its tensor's first node, so that the tensor is freed early.
        for name in (*node.input, *node.output):
            if name in pending_names:
                pending_names.remove(name)
                tensor_names.append(name)
                for op_type in REDUCTION_OP_TYPES:
                    output_names.append(f"{name}/{op_type}")
                    graph.node.append(onnx.helper.make_node(op_type, [name], output_names[-1:]))
                    graph.output.add(name=output_names[-1])
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Other processes need the cores.
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    extremes = np.array([[output.item() for output in session.run(output_names, feed)] for feed in batches], np.float32)
    minima, maxima = np.nanmin(extremes[:, ::2, None], 0), np.nanmax(extremes[:, 1::2, None], 0)
    return quantization.TensorsData(
        quantization.CalibrationMethod.MinMax, dict(zip(tensor_names, zip(minima, maxima, strict=True), strict=True))
    )


@contextmanager
def use_consumer_index() -> Iterator[None]:
    """Make the quantizer look up a tensor's consumers in an index, when it redirects them to the dequantized tensor."""

    @cache
    def index_consumers(model: Any) -> dict[str, list[onnx.NodeProto]]:
        consumers = defaultdict(list)
        for node in model.nodes():
            for name in node.input:
                consumers[name].append(node)
        return consumers

    def replace_input(model: Any, old_name: str, new_name: str) -> None:
        for node in index_consumers(model)[old_name]:
            model.replace_node_input(node, old_name, new_name)

    with mock.patch.object(ONNXModel, "replace_input_of_all_nodes", replace_input):
        yield
