"""Conversion of a PyTorch module to a `Graph` through torch.export.

A model is captured with a dynamic batch size if that gives a usable graph. Otherwise it is captured at batch size 1,
lowered with static shapes, and lifted to a dynamic batch size.
"""

import torch
from torch import Tensor

from camoquant._utils.errors import wrap_model_errors
from camoquant._utils.progress import log
from camoquant.frontend.capture.decompositions import get_dynamic_decompositions, get_static_decompositions
from camoquant.frontend.capture.dynamic_check import find_static_capture_reason
from camoquant.frontend.capture.lowering import lower_operators
from camoquant.frontend.capture.passes.collapse_views import collapse_views
from camoquant.frontend.capture.passes.fold_batch_norm import fold_batch_norm
from camoquant.frontend.capture.passes.fold_constants import fold_constants
from camoquant.frontend.capture.passes.lift_batch import lift_to_dynamic_batch
from camoquant.frontend.capture.passes.matmul_to_linear import convert_matmuls_to_linear
from camoquant.frontend.capture.passes.patch_conv_to_linear import convert_patch_convs_to_linear
from camoquant.frontend.capture.passes.strip_layout import strip_layout
from camoquant.frontend.float_model import FloatModel
from camoquant.ir.example_inputs import create_random_inputs
from camoquant.ir.graph import Graph
from camoquant.ir.passes.graph_pass import PassError, PassManager
from camoquant.ir.tracing import suppress_tracing_diagnostics, trace_module

LAYER_PASSES = (fold_batch_norm, convert_matmuls_to_linear, convert_patch_convs_to_linear)
DYNAMIC_CAPTURE_PASSES = (strip_layout, *LAYER_PASSES)
STATIC_CAPTURE_PASSES = (strip_layout, collapse_views, *LAYER_PASSES, lift_to_dynamic_batch)


def capture_graph(model: FloatModel) -> Graph:
    """Capture `model` as a graph of allow-listed operators with a dynamic batch size.

    For each image of a batch, the graph computes the output that `model` gives for that image at batch size 1.
    """
    inputs = create_random_inputs(model.signature, 2)
    for tensor in filter(Tensor.is_floating_point, inputs):
        tensor[1] = tensor[1] / 2 + 1 / 2  # Statistics over the batch then differ from those of either sample.
    try:
        graph = _capture_dynamic_graph(model)
        reason = find_static_capture_reason(model, graph, inputs)
    except PassError as error:
        reason = f"capture with a dynamic batch size raised PassError ({error})"
    except Exception as error:  # Model code can raise anything. Errors unrelated to batching recur in static capture.
        reason = f"capture with a dynamic batch size raised {type(error).__name__}"
    if reason is None:
        return graph
    log.info("Capturing the model at batch 1 and applying that graph to each image, because %s", reason)
    return _capture_static_graph(model, tuple(tensor[:1] for tensor in inputs))


def _capture_dynamic_graph(model: FloatModel) -> Graph:
    with suppress_tracing_diagnostics():
        program = trace_module(model, model.signature).run_decompositions(get_dynamic_decompositions())
    return PassManager(DYNAMIC_CAPTURE_PASSES).run(fold_constants(program, model.signature))


def _capture_static_graph(model: FloatModel, inputs: tuple[Tensor, ...]) -> Graph:
    with wrap_model_errors("torch.export cannot capture the model"), suppress_tracing_diagnostics():
        program = torch.export.export(model, inputs).run_decompositions(get_static_decompositions())
    graph = fold_constants(program, model.signature)
    graph.eliminate_dead_code()
    return PassManager(STATIC_CAPTURE_PASSES).run(lower_operators(graph, inputs))
