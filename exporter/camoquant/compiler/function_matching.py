"""Symbolic evaluation of the ATen operators that a `ParametricFunction` can consist of."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from camoquant.compiler.rewriter import GraphRewriter
from camoquant.compiler.symbolic_function import IDENTITY, SymbolicFunction, UnsupportedFunctionError
from camoquant.ir.half_precision import is_outside_float16_range
from camoquant.ir.operands import get_input, get_node_arguments
from camoquant.ir.schemas.operators.activation import Gate

aten = torch.ops.aten
GELU_CUBIC_COEFFICIENT = 0.044715


def _apply_tanh(x: SymbolicFunction) -> SymbolicFunction:
    return (x * 2).apply_gate(Gate.SIGMOID) * 2 + -1


def _apply_hardsigmoid(x: SymbolicFunction) -> SymbolicFunction:
    return (x * (1 / 6) + 0.5).apply_clamp(0, 1)


def _apply_gelu(x: SymbolicFunction, approximate: str) -> SymbolicFunction:
    if approximate == "none":
        return x * x.apply_gate(Gate.NORMAL_CDF)
    return x * (_apply_tanh((x + x * x * x * GELU_CUBIC_COEFFICIENT) * math.sqrt(2 / math.pi)) + 1) * 0.5


def _apply_power(x: SymbolicFunction, exponent: float) -> SymbolicFunction:
    if exponent not in (2, 3):
        raise UnsupportedFunctionError
    return x * x if exponent == 2 else x * x * x


def _add_operands(left: Any, right: Any, alpha: float) -> SymbolicFunction:
    return left + right * alpha if isinstance(left, SymbolicFunction) else right * alpha + left


def _multiply_operands(left: Any, right: Any) -> SymbolicFunction:
    return left * right if isinstance(left, SymbolicFunction) else right * left


def _divide_operands(dividend: Any, divisor: Any) -> SymbolicFunction:
    if isinstance(divisor, SymbolicFunction) or not divisor:
        raise UnsupportedFunctionError
    return dividend * (1 / divisor)


FUNCTION_RULES: dict[object, Callable[..., SymbolicFunction]] = {
    **dict.fromkeys((aten.add.Tensor, aten.add.Scalar), _add_operands),
    **dict.fromkeys((aten.sub.Tensor, aten.sub.Scalar), lambda left, right, alpha: _add_operands(left, right, -alpha)),
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar), _multiply_operands),
    **dict.fromkeys((aten.div.Tensor, aten.div.Scalar), _divide_operands),
    **dict.fromkeys((aten.clamp.default, aten.hardtanh.default), SymbolicFunction.apply_clamp),
    aten.abs.default: lambda x: x.apply_clamp(0, None) * 2 + x * -1,
    aten.erf.default: lambda x: (x * math.sqrt(2)).apply_gate(Gate.NORMAL_CDF) * 2 + -1,
    aten.gelu.default: _apply_gelu,
    aten.hardsigmoid.default: _apply_hardsigmoid,
    aten.hardswish.default: lambda x: x * _apply_hardsigmoid(x),
    aten.leaky_relu.default: lambda x, slope: x.apply_clamp(0, None) * (1 - slope) + x * slope,
    aten.neg.default: lambda x: x * -1,
    aten.pow.Tensor_Scalar: _apply_power,
    aten.relu.default: lambda x: x.apply_clamp(0, None),
    aten.sigmoid.default: lambda x: x.apply_gate(Gate.SIGMOID),
    aten.silu.default: lambda x: x * x.apply_gate(Gate.SIGMOID),
    aten.tanh.default: _apply_tanh,
}
"""Each rule takes all arguments of its ATen operator in order, with a `SymbolicFunction` for each tensor."""

RELU_FUNCTION = FUNCTION_RULES[aten.relu.default](IDENTITY).convert_to_parametric()
GELU_FUNCTION = _apply_gelu(IDENTITY, "none").convert_to_parametric()


def list_tensor_operands(rewriter: GraphRewriter, node: fx.Node) -> list[fx.Node]:
    """Return the input nodes of `node` in the graph of `rewriter`, except constants of one element and shapes."""
    if node.target == aten.reshape.default:
        return [get_input(node)]
    return [operand for operand in node.all_input_nodes if _get_number(rewriter, operand) is None]


def evaluate_node(
    rewriter: GraphRewriter, node: fx.Node, functions: Mapping[fx.Node, SymbolicFunction]
) -> SymbolicFunction:
    """Return the result of a node as a function of one source tensor, whose elements keep their order.

    Args:
        rewriter: Provides the shapes and constants.
        node: The node to evaluate.
        functions: The nodes that are known as functions of the source.

    Raises:
        UnsupportedFunctionError: The node depends on another tensor, or has no rule.
    """
    operands = list_tensor_operands(rewriter, node)
    if not operands or not all(operand in functions for operand in operands):
        raise UnsupportedFunctionError
    if node.target == aten.reshape.default:
        return functions[operands[0]]
    if node.target not in FUNCTION_RULES or any(rewriter.get_shape(x) != rewriter.get_shape(node) for x in operands):
        raise UnsupportedFunctionError
    arguments = [
        functions.get(value) or _get_number(rewriter, value) if isinstance(value, fx.Node) else value
        for value in get_node_arguments(node).values()
    ]
    # Such a number, like the epsilon in `sigmoid(x) + 1e-8`, asks for an FP32 result.
    if any(isinstance(value, float) and is_outside_float16_range(abs(value)) for value in arguments):
        raise UnsupportedFunctionError
    return FUNCTION_RULES[node.target](*arguments)


def _get_number(rewriter: GraphRewriter, node: fx.Node) -> float | None:
    constant = rewriter.graph.get_constant(node)
    return float(constant) if constant is not None and constant.numel() == 1 else None
