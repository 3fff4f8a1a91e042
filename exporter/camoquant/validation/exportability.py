"""A trial ONNX export before calibration. For speed, it exports one node for each distinct call signature."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from camoquant._utils.errors import ModelError
from camoquant.backends.onnxruntime.runner import create_onnx_session
from camoquant.compiler.onnx.simplify import simplify_model
from camoquant.compiler.onnx.translate import translate_program
from camoquant.ir.allowlist import ATEN_OPERATORS
from camoquant.ir.example_inputs import create_random_inputs
from camoquant.ir.graph import Graph, call_node, describe_node

RELATIVE_TOLERANCE = 0.02
"""A fraction of the result's norm, far above rounding error and far below the error of a dropped argument."""

ABSOLUTE_TOLERANCE = 1e-4
"""For results that cancel to nearly zero, such as the mean after a normalization."""

_exportable_signatures: set[str] = set()


class NodeExample(NamedTuple):
    """A node, and the positional and keyword argument values of one of its calls."""

    node: fx.Node
    arguments: tuple[Sequence[Any], dict[str, Any]]


class _IndependentNodes(torch.nn.Module):
    """Runs each example independently, on consecutive tensors of a flat input list."""

    def __init__(self, examples: Sequence[NodeExample]) -> None:
        super().__init__()
        self.examples = examples

    def forward(self, tensors: list[Tensor]) -> list[Any]:
        inputs = iter(tensors)
        return [
            call_node(node, *pytree.tree_map_only(Tensor, lambda _: next(inputs), arguments))
            for node, arguments in self.examples
        ]


def check_exportability(graph: Graph) -> None:
    """Raise ModelError if a node of `graph` fails to export, or computes a different result in ONNX Runtime."""
    examples: dict[str, NodeExample] = {}

    def record_example(node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = call_node(node, args, kwargs)
        signature = repr(
            (node.target, pytree.tree_map_only(Tensor, lambda tensor: (tensor.dtype, tensor.shape), (args, kwargs)))
        )
        if node.target in ATEN_OPERATORS and not isinstance(result, int) and signature not in _exportable_signatures:
            examples.setdefault(signature, NodeExample(node, (args, kwargs)))
        return result

    graph.run(*create_random_inputs(graph.signature, 1), executor=record_example)
    if examples:
        _require_exportable_nodes(list(examples.values()))
    _exportable_signatures.update(examples)


def _require_exportable_nodes(examples: Sequence[NodeExample]) -> None:
    """Export and compare `examples`. If the export fails, bisect them to find the failing node."""
    try:
        actual_tensors = _run_exported_nodes(examples)
    except Exception as error:
        if len(examples) > 1:
            _require_exportable_nodes(examples[: len(examples) // 2])
            _require_exportable_nodes(examples[len(examples) // 2 :])
            raise
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0]
        raise ModelError(f"{describe_node(examples[0].node)} cannot be exported to ONNX: {reason}") from error
    for node, arguments in examples:
        expected = pytree.tree_leaves(call_node(node, *arguments))
        mismatches = [_exceeds_tolerance(expected_tensor, next(actual_tensors)) for expected_tensor in expected]
        if node.target == torch.ops.aten.topk.default:  # PyTorch does not specify the indices of equal values.
            mismatches.pop()
        # NaN propagation differs between the libraries. Calibration reports the layer at which a model overflows.
        if any(mismatches) and not any(tensor.isnan().any() for tensor in _list_tensors(arguments)):
            argument_summary = pytree.tree_map_only(fx.Node, lambda _: "tensor", (*node.args, *node.kwargs.values()))
            raise ModelError(
                f"{describe_node(node)} gives another result in ONNX than in PyTorch, on {argument_summary}."
            )


def _run_exported_nodes(examples: Sequence[NodeExample]) -> Iterator[Tensor]:
    tensors = _list_tensors([example.arguments for example in examples])
    # Tracing would treat two views of one tensor as the same input.
    placeholders = [torch.empty(tensor.shape, dtype=tensor.dtype) for tensor in tensors]
    model = translate_program(torch.export.export(_IndependentNodes(examples).eval(), (placeholders,)))
    simplify_model(model)
    feed = {value.name: tensor.contiguous().numpy() for value, tensor in zip(model.graph.inputs, tensors, strict=True)}
    return map(torch.from_numpy, create_onnx_session(ir.to_proto(model)).run(None, feed))


def _exceeds_tolerance(expected: Tensor, actual: Tensor) -> bool:
    if expected.shape != actual.shape:
        return True
    expected, actual = expected.float(), actual.float()
    difference = (actual - expected).where(expected.isfinite(), 0)
    return not difference.norm() <= RELATIVE_TOLERANCE * expected.nan_to_num(0, 0, 0).norm() + ABSOLUTE_TOLERANCE


def _list_tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]
