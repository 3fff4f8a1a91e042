"""Fusion of activation functions into the epilogue of a matmul or a depthwise convolution."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import fx

from camoquant.compiler.epilogue_matching import HAS_FLOAT32_RESULT_KEY, find_infinite_nodes, replace_with_fused_op
from camoquant.compiler.function_matching import GELU_FUNCTION, RELU_FUNCTION, evaluate_node
from camoquant.compiler.fusion_pass import define_fusion_pass
from camoquant.compiler.rewriter import GraphRewriter, get_ops
from camoquant.compiler.symbolic_function import IDENTITY, SymbolicFunction, UnsupportedFunctionError
from camoquant.ir.half_precision import KEEPS_FLOAT32_KEY
from camoquant.ir.schemas.fusion_patterns import PATTERNS_BY_SEQUENCE
from camoquant.ir.schemas.op_schema import OpSchema
from camoquant.ir.schemas.operators.activation import ACTIVATION, EPILOGUE_GATES
from camoquant.ir.schemas.operators.float_ops import GELU, RELU

aten = torch.ops.aten
SPECIALIZED_FUNCTIONS = {RELU: RELU_FUNCTION, GELU: GELU_FUNCTION}
COEFFICIENT_RTOL = 1e-6
"""Covers the rounding of a constant such as the square root of 2 to FP32."""


@define_fusion_pass()
def fuse_activations(rewriter: GraphRewriter) -> None:
    """Fuse each activation function in the graph of `rewriter` into a preceding op that is a matmul, Add or Depthwise.

        Before: f(op(...)), where f is one operator or several, such as x * sigmoid(1.702 * x)
        After:  <op>_Relu(...), <op>_Gelu(...) or <op>_Activation(...)

    The longest function that has a kernel is fused.
    """
    infinite_nodes = find_infinite_nodes(rewriter)
    for source_node in rewriter.visit_nodes():
        if (*get_ops(source_node), ACTIVATION) not in PATTERNS_BY_SEQUENCE:
            continue
        for node, function in reversed(list(_iterate_functions(rewriter, source_node))):
            op, attributes = _select_op(function)
            # Activation maps an infinity to NaN, where a sigmoid or a clamp would absorb it.
            if op and (op != ACTIVATION or infinite_nodes.isdisjoint(source_node.all_input_nodes)):
                rewriter.insertion_point = node
                replace_with_fused_op(rewriter, node, source_node, [op], {}, attributes)
                break


def _iterate_functions(rewriter: GraphRewriter, source_node: fx.Node) -> Iterator[tuple[fx.Node, SymbolicFunction]]:
    """Yield each node that is a function of `source_node`, and the only one through which later nodes depend on it."""
    functions, pending_nodes = {source_node: IDENTITY}, set(source_node.users)
    with suppress(UnsupportedFunctionError):
        while pending_nodes:
            pending_nodes.remove(node := min(pending_nodes))
            if node.meta.get(KEEPS_FLOAT32_KEY) or node.meta.get(HAS_FLOAT32_RESULT_KEY):
                return
            functions[node] = evaluate_node(rewriter, node, functions)
            if not pending_nodes and node.target != aten.reshape.default and rewriter.get_shape(node).count(-1) <= 1:
                yield node, functions[node]
            pending_nodes.update(node.users)


def _select_op(symbolic_function: SymbolicFunction) -> tuple[OpSchema | None, dict[str, Any]]:
    """Return the op that computes `symbolic_function` in an epilogue, if there is one, and its attributes."""
    try:
        function = symbolic_function.convert_to_parametric()
    except UnsupportedFunctionError:
        return None, {}
    for op, specialized_function in SPECIALIZED_FUNCTIONS.items():
        if all(
            math.isclose(*pair, rel_tol=COEFFICIENT_RTOL) for pair in zip(function, specialized_function, strict=True)
        ):
            return op, {}
    attributes = {"gate": function.gate, "coefficients": function.coefficients}
    return ACTIVATION if function.gate in EPILOGUE_GATES else None, attributes
