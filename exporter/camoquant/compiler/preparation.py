"""Preparation of a calibrated model for export: range measurement, FP32 node selection and compilation."""

import torch

from camoquant._utils.options import Precision
from camoquant._utils.progress import log
from camoquant.compiler.pipeline import compile_graph
from camoquant.data.synthetic import generate_synthetic_samples
from camoquant.ir.analysis.ranges import has_ranges, record_range
from camoquant.ir.graph import Graph
from camoquant.ir.half_precision import KEEPS_FLOAT32_KEY
from camoquant.serialization.calibrated_directory import CalibratedModel


def prepare_for_export(
    calibrated_model: CalibratedModel, precision: Precision, *, use_fusion: bool
) -> tuple[Graph, list[int]]:
    """Compile a calibrated model for export.

    Args:
        calibrated_model: The model. For FP16, missing ranges are measured on a synthetic image and recorded in its
            graph.
        precision: The precision of the float operations.
        use_fusion: Whether to run the fusion passes.

    Returns:
        The compiled graph, and the indices of the calibrated nodes that stay in FP32.
    """
    graph, processing = calibrated_model.graph, calibrated_model.processing
    if precision == "fp16" and not has_ranges(graph):
        log.info("This calibrated directory has no ranges, so they are measured on a synthetic image")
        [(image, _)] = generate_synthetic_samples(1, seed=0)
        graph.run(torch.from_numpy(processing.preprocess_images([image])), executor=record_range)
    compiled_graph = compile_graph(graph, precision, use_fusion=use_fusion)
    float32_indices = list_remaining_float32_nodes(graph, compiled_graph)
    if float32_indices:
        first_layer_name = graph.nodes[float32_indices[0]].meta["layer"] or "the model's own forward"
        log.info(
            "Keeping %d nodes in FP32 because their range is unsafe in FP16; the first is in %s",
            len(float32_indices),
            first_layer_name,
        )
    return compiled_graph, float32_indices


def list_remaining_float32_nodes(graph: Graph, compiled_graph: Graph) -> list[int]:
    """Return the indices in `graph.nodes` of the nodes that `compiled_graph` keeps in FP32.

    This excludes the score operators that an attention node replaced. Compilation preserves the names of other nodes.
    """
    float32_names = {node.name for node in compiled_graph.nodes if node.meta.get(KEEPS_FLOAT32_KEY)}
    return [index for index, node in enumerate(graph.nodes) if node.name in float32_names]
