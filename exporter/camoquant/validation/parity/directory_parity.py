"""The check that an ONNX file holds the constants and attributes of a calibrated directory. No runtime executes it.

Quantizers and low-bit matmuls are compared by value. Float operators can be fused in many ways, so they are compared by
fingerprint, and the FP32 tables of custom nodes also by value.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from camoquant._utils.errors import ArtifactError
from camoquant._utils.options import Precision
from camoquant.backends.torch.runner import NamedTensors
from camoquant.ir.graph import Graph
from camoquant.ir.ops import LOW_BIT_MATMUL_OPS, get_quantizer_node
from camoquant.ir.ops.fused_op import ACTIVATION_OPERAND_NAMES, FusedOp
from camoquant.ir.schemas.operators.output_quantizers import OutputOpSchema, remove_output_prefix
from camoquant.ir.schemas.operators.row_maps import GATHER_ROWS
from camoquant.ir.schemas.registry import MATMUL_SCHEMAS
from camoquant.validation.parity.comparators import CheckResult
from camoquant.validation.parity.constants import (
    OpParameters,
    collect_float_values,
    compare_float_tables,
    compare_op_parameters,
    fold_factor,
    iterate_foldable_factors,
    read_op_parameters,
    slice_output_channels,
)
from camoquant.validation.parity.fingerprints import GraphFingerprints, compute_fingerprint
from camoquant.validation.parity.node_parity import NodeCheck
from camoquant.validation.parity.onnx_graph import OnnxGraph, OnnxNode
from camoquant.validation.parity.row_orders import RowOrder, list_hoisted_row_orders
from camoquant.validation.parity.standard_ops import upcast_float16


def find_directory_mismatches(
    onnx_graph: OnnxGraph, graph: Graph, inputs: NamedTensors, precision: Precision
) -> list[NodeCheck]:
    """Return a failed check for each difference between a file and a calibrated graph, in execution order.

    Args:
        onnx_graph: The file's graph.
        graph: The calibrated graph.
        inputs: The batch that the fingerprints are computed on.
        precision: The file's precision.

    Raises:
        ArtifactError: The file has a low-bit layer that `graph` does not have.
    """
    fingerprints = GraphFingerprints(graph, [inputs[name] for name in graph.signature.input_names], precision)
    comparison = _DirectoryComparison(graph, fingerprints)
    for name, output in onnx_graph.run(inputs, comparison.execute_node).items():
        if name not in comparison.corrupted_names:
            comparison.record_failures(name, [fingerprints.compare_fingerprint(compute_fingerprint(output), name)])
    return comparison.failures


def _get_module_name(layer_name: str) -> str:
    """Return `layer_name` without the "#2" suffixes, which the calibration and the compiler add independently."""
    return layer_name.partition("#")[0] or "model"


class _Quantizer(NamedTuple):
    """The value that replaces a quantizer's codes, and carries what its matmuls need to check the quantizer."""

    node_name: str
    parameters: OpParameters
    row_orders: Sequence[RowOrder]
    is_input_corrupted: bool
    meta_outputs: Sequence[Tensor]
    """The codes and the row scales as meta tensors."""


class _Match(NamedTuple):
    """A matmul of the calibrated graph, compared with a range of the output channels of a matmul in the file."""

    node: fx.Node
    factor: Tensor
    matmul_failures: list[CheckResult]
    quantizer_failures: list[CheckResult]
    fingerprint_result: CheckResult
    row_order: RowOrder

    @property
    def distance(self) -> tuple[float, ...]:
        """The sort key of the candidates. The fingerprint distinguishes several calls of one layer."""
        failures = self.matmul_failures + self.quantizer_failures
        return len(failures), sum(result.value for result in failures), self.fingerprint_result.value


class _DirectoryComparison:
    """An executor that compares each custom node with the calibrated graph, and replaces matmuls with surrogates."""

    def __init__(self, graph: Graph, fingerprints: GraphFingerprints) -> None:
        self._fingerprints = fingerprints
        self.failures: list[NodeCheck] = []
        self.corrupted_names: set[str] = set()
        """The values that depend on an incorrect table. They are not compared, so that only its node is reported."""
        self._graph = graph
        self._matmuls = {node: read_op_parameters(graph, node) for node in graph.find_calls(*LOW_BIT_MATMUL_OPS)}
        self._float_values = collect_float_values(graph)

    def record_failures(self, node_name: str, results: Sequence[CheckResult]) -> None:
        checks = [NodeCheck(node=node_name, verdict=result) for result in results if not result]
        self.failures += [check for check in checks if check not in self.failures]

    def execute_node(self, node: OnnxNode, inputs: Sequence[Any]) -> Sequence[Any]:
        if isinstance(node.target, FusedOp):
            outputs, is_corrupted = self._execute_fused_op(node, node.target, inputs)
        else:
            outputs, is_corrupted = node.compute_outputs(inputs), not self.corrupted_names.isdisjoint(node.input_names)
        if is_corrupted:
            self.corrupted_names.update(node.proto.output)
        return outputs

    def _execute_fused_op(self, node: OnnxNode, fused_op: FusedOp, inputs: Sequence[Any]) -> tuple[Sequence[Any], bool]:
        """Return the outputs of `node`, and whether they depend on an incorrect table."""
        operands = dict(zip(fused_op.operand_names, inputs, strict=True))
        value_names = dict(zip(fused_op.operand_names, node.input_names, strict=True))
        is_corrupted = False
        hoisted_row_orders: list[RowOrder] = []
        for op in fused_op.ops:
            is_corrupted |= any(value_names.pop(name, None) in self.corrupted_names for name in op.operand_names)
            constants = {name: operands[name] for name in op.operand_names if name not in ACTIVATION_OPERAND_NAMES}
            attributes = {name: node.attributes[name] for name in op.attribute_names}
            base_op = op
            if isinstance(op, OutputOpSchema):  # The calibrated graph has the base op.
                base_op, constants, attributes = (
                    op.base,
                    remove_output_prefix(constants),
                    remove_output_prefix(attributes),
                )
            parameters, single_op = OpParameters(base_op.name, constants, attributes), FusedOp((base_op,))
            if op.is_quantizer:
                meta_outputs = single_op(*(operands[name].to("meta") for name in op.operand_names), **attributes)
                row_orders = [RowOrder.from_input(operands["x"]), *hoisted_row_orders]
                operands["codes"] = _Quantizer(node.name, parameters, row_orders, is_corrupted, meta_outputs)
            elif base_op in MATMUL_SCHEMAS:
                meta_constants = (constant.to("meta") for constant in constants.values())
                shape = single_op(*operands["codes"].meta_outputs, *meta_constants, **attributes).shape
                is_first, is_corrupted = op is base_op, False
                operands["x"] = self._compare_matmul(node, parameters, operands["codes"], shape, is_first)
            else:
                failures = compare_float_tables(constants, self._float_values)
                self.record_failures(node.name, failures)
                is_corrupted |= bool(failures)
                hoisted_row_orders = (
                    list_hoisted_row_orders(operands["x"], constants["row_map"], attributes)
                    if op is GATHER_ROWS
                    else []
                )
                operands["x"] = single_op(*(upcast_float16(operands[name]) for name in op.operand_names), **attributes)
        return [operands["codes"]] * 2 if fused_op.has_quantized_output else [operands["x"]], is_corrupted

    def _compare_matmul(
        self, node: OnnxNode, matmul: OpParameters, quantizer: _Quantizer, shape: torch.Size, is_first: bool
    ) -> Tensor:
        """Match the output channels of a matmul with one or several concatenated layers, and return its surrogate."""
        surrogates: list[Tensor] = []
        while (start := sum(rows.shape[1] for rows in surrogates)) < shape[-1]:
            # A node is named after its first layer.
            module_name = _get_module_name(node.layer_name) if is_first and not start else None
            matches = self._iterate_matches(module_name, matmul, quantizer, shape, start)
            if not (match := min(matches, key=lambda match: match.distance, default=None)):
                raise ArtifactError(
                    f"The file is not from this directory: no layer matches its node {node.name}, which has "
                    f"{matmul.attributes['channels']} input channels and the output shape {list(shape[1:])}."
                )
            self.record_failures(quantizer.node_name, match.quantizer_failures)
            if not quantizer.is_input_corrupted:
                self.record_failures(quantizer.node_name, [match.fingerprint_result])
            self.record_failures(node.name, match.matmul_failures)
            rows = self._fingerprints.surrogates[match.node].generate_rows().mul_(match.factor)
            surrogates.append(match.row_order.select_rows(rows))
        return torch.cat(surrogates, 1).view(shape)

    def _iterate_matches(
        self, module_name: str | None, matmul: OpParameters, quantizer: _Quantizer, shape: torch.Size, start: int
    ) -> Iterator[_Match]:
        """Yield the candidates for the output channels from `start`, of `module_name` unless that is None."""
        for (candidate, expected), row_order in product(self._matmuls.items(), quantizer.row_orders):
            layer_name = candidate.meta.get("layer", "")
            expected_shape = self._fingerprints.surrogates[candidate].shape
            channel_count = expected_shape[-1]
            if (
                module_name not in (None, _get_module_name(layer_name))
                or expected.op_type != matmul.op_type
                or expected.attributes["channels"] != matmul.attributes["channels"]
                or expected_shape[:-1].numel() != row_order.count_directory_rows(shape)
                or start + channel_count > shape[-1]
            ):
                continue
            actual = slice_output_channels(matmul, start, channel_count)
            quantizer_node = get_quantizer_node(candidate)
            expected_quantizer = read_op_parameters(self._graph, quantizer_node)
            for factor in (torch.ones(1), *iterate_foldable_factors(self._graph, candidate, channel_count)):
                yield _Match(
                    candidate,
                    factor,
                    compare_op_parameters(actual, fold_factor(expected, factor), layer_name),
                    compare_op_parameters(quantizer.parameters, expected_quantizer, layer_name),
                    self._fingerprints.compare_fingerprint(row_order.fingerprint, quantizer_node),
                    row_order,
                )
