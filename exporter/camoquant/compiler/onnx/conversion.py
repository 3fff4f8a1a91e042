"""Conversion of a compiled graph to an ONNX model."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnxscript.function_libs.torch_lib.ops.core import aten_view
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from camoquant._utils.errors import wrap_model_errors
from camoquant._utils.options import Precision
from camoquant.compiler.onnx.functions import add_function_bodies
from camoquant.compiler.onnx.redundant_decomposition import skip_redundant_decomposition
from camoquant.compiler.onnx.simplify import simplify_model, strip_metadata
from camoquant.compiler.onnx.translate import translate_program
from camoquant.ir.graph import Graph, call_node
from camoquant.ir.half_precision import cast_arguments, mark_float32_values
from camoquant.ir.ops.fused_op import FusedOp
from camoquant.ir.tracing import trace_module
from camoquant.serialization.onnx_file import DOMAIN, DOMAIN_VERSION, format_node_name
from camoquant.version import __version__

PLUGIN_ATTRIBUTES = {"plugin_namespace": DOMAIN, "plugin_version": str(DOMAIN_VERSION)}


class _ExportableModule(torch.nn.Module):
    """A module that runs a graph and emits each fused op as a symbolic ONNX node."""

    def __init__(self, graph: Graph, precision: Precision) -> None:
        super().__init__()
        self.compiled_graph = graph
        self.precision = precision
        if precision == "fp16":
            mark_float32_values(graph)
        # Tracing the reference functions of the fused ops only to infer shapes would dominate the export time.
        self.meta_outputs: dict[fx.Node, list[list[Tensor]]] = defaultdict(list)
        for batch_size in (2, 3):
            graph.run_on_meta_tensors(batch_size, self._record_meta_outputs)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        graph, batch_size = self.compiled_graph, inputs[0].shape[0]
        for tensor in inputs[1:]:
            torch._check(tensor.shape[0] == batch_size)
        values = graph.run_nodes(graph.nodes, graph.bind_inputs(inputs), partial(self._trace_node, batch_size))
        outputs: list[Tensor] = []
        for output in graph.get_outputs(values):
            # An ONNX value has one name, so an output that is an input or an earlier output needs a node of its own.
            is_alias = any(output is tensor for tensor in (*inputs, *outputs))
            cast_tensor = _copy_tensor if is_alias else _cast_tensor
            outputs.append(cast_tensor(output, torch.float32))
        return tuple(outputs)

    def _cast_operands(self, node: fx.Node, args: Sequence[Any]) -> Sequence[Any]:
        return cast_arguments(node, args, _cast_tensor) if self.precision == "fp16" else args

    def _record_meta_outputs(self, node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = call_node(node, self._cast_operands(node, args), kwargs)
        self.meta_outputs[node].append(pytree.tree_leaves(result))
        return result

    def _trace_node(self, batch_size: int, node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args = self._cast_operands(node, args)
        if not isinstance(node.target, FusedOp):
            return call_node(node, args, kwargs)
        # Each extent is affine in the batch size, so batch sizes 2 and 3 determine it.
        shapes = [
            [
                extent_at_2
                if extent_at_2 == extent_at_3
                else (extent_at_3 - extent_at_2) * batch_size + 3 * extent_at_2 - 2 * extent_at_3
                for extent_at_2, extent_at_3 in zip(output_at_2.shape, output_at_3.shape, strict=True)
            ]
            for output_at_2, output_at_3 in zip(*self.meta_outputs[node], strict=True)
        ]
        outputs = torch.onnx.ops.symbolic_multi_out(
            f"{DOMAIN}::{node.target.name}",
            args,
            kwargs | PLUGIN_ATTRIBUTES,
            dtypes=[tensor.dtype for tensor in self.meta_outputs[node][0]],
            shapes=shapes,
            version=DOMAIN_VERSION,
            metadata_props={"layer": node.meta["layer"]},
        )
        return outputs if node.target.has_quantized_output else outputs[0]


def _cast_tensor(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else _copy_tensor(tensor, dtype)


def _copy_tensor(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a copy of `tensor` as `dtype`. `Tensor.to` would be traced as an operator that needs a decomposition."""
    return torch.ops.aten._to_copy.default(tensor, dtype=dtype)


def convert_to_onnx(graph: Graph, precision: Precision) -> onnx.ModelProto:
    """Return the compiled `graph` as an ONNX model in `precision`, with a function body for each custom op type."""
    with wrap_model_errors("The model cannot be exported to ONNX"):
        program = trace_module(_ExportableModule(graph, precision).eval(), graph.signature)
        program.graph.eliminate_dead_code()
        with skip_redundant_decomposition(program):
            model = translate_program(
                program,
                input_names=graph.signature.input_names,
                output_names=graph.signature.output_names,
                # The inputs share one symbol, so the first name applies to all.
                dynamic_shapes=({0: "batch"}, *[{0: torch.export.Dim.DYNAMIC}] * (len(graph.input_nodes) - 1)),
                # The decomposition turns `reshape` into `view`, whose Reshape node also sets allowzero.
                custom_translation_table={torch.ops.aten.reshape.default: aten_view},
            )
    simplify_model(model)
    _assign_layer_names(model)
    strip_metadata(model)
    add_function_bodies(model)
    model.producer_name, model.producer_version = "camoquant", __version__
    return ir.to_proto(model)


def _assign_layer_names(model: ir.Model) -> None:
    """Name each custom node of `model`, and its constant operands, after the node's layer."""
    for node in model.graph:
        if node.domain == DOMAIN:
            layer_name = node.metadata_props["layer"]
            node.name = format_node_name(layer_name, node.op_type)
            for value, operand in zip(node.inputs, FusedOp.from_op_type(node.op_type).operands, strict=True):
                if value and operand.is_constant:
                    value.name = f"{node.name}.{operand.name}"
