"""The expression tree of a pointwise region: sums and products, with a function on each leaf and on each result."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import fx

from camoquant.compiler.function_matching import evaluate_node, list_tensor_operands
from camoquant.compiler.rewriter import GraphRewriter
from camoquant.compiler.symbolic_function import IDENTITY, SymbolicFunction, UnsupportedFunctionError
from camoquant.ir.operands import get_node_arguments
from camoquant.ir.schemas.operators.pointwise import FUNCTION_COUNT

aten = torch.ops.aten
ALPHA_SIGNS: dict[object, int] = {aten.add.Tensor: 1, aten.sub.Tensor: -1}


@dataclass(frozen=True, eq=False)
class Term:
    """`function` of a tensor: the result of `source_node` or, if there are `operands`, their sum or product."""

    source_node: fx.Node
    shaped_node: fx.Node
    """A node with the term's shape, which differs from that of `source_node` after a reshape."""
    function: SymbolicFunction = IDENTITY
    operands: tuple["Term", ...] = ()
    is_product: bool = False


def build_expression(rewriter: GraphRewriter, region: Sequence[fx.Node]) -> Term:
    """Return the last node of `region`, which is in topological order, as a tree over the nodes outside it.

    Raises:
        UnsupportedFunctionError: A node is neither a sum, a product nor part of a parametric function.
    """
    terms: dict[fx.Node, Term] = {}
    for node in region:
        operands = {
            operand: terms.get(operand) or Term(operand, operand) for operand in list_tensor_operands(rewriter, node)
        }
        terms[node] = _extend_function(rewriter, node, operands) or _combine_terms(node, operands)
    return terms[region[-1]]


def order_terms(term: Term, is_full_operand: Callable[[Term], bool]) -> list[Term] | None:
    """Return the subterms of `term` in the order of a program's functions, or None if no program has its structure.

    Args:
        term: The root of the tree.
        is_full_operand: Returns whether a leaf can be the first operand, which is not broadcast.
    """
    if not term.operands:
        return [term] if is_full_operand(term) else None
    for left, right in (term.operands, term.operands[::-1]):
        is_pair = not any(operand.operands for operand in right.operands)
        if not is_pair or not (terms := order_terms(left, is_full_operand)):
            continue
        if not right.operands and len(terms) < FUNCTION_COUNT:
            return [*terms, right, term]
        if right.operands and len(terms) == 3:
            return [*terms, right.operands[0], right, right.operands[1], term]
    return None


def _extend_function(rewriter: GraphRewriter, node: fx.Node, operands: dict[fx.Node, Term]) -> Term | None:
    """Return `node` as a function of the source that all `operands` share, if it is one."""
    if len({term.source_node for term in operands.values()}) == 1:
        term = next(iter(operands.values()))
        with suppress(UnsupportedFunctionError):
            function = evaluate_node(rewriter, node, {operand: term.function for operand, term in operands.items()})
            if not term.operands or node.target != aten.reshape.default:  # A reshape would change what is broadcast.
                return replace(term, shaped_node=node, function=function)
    return None


def _combine_terms(node: fx.Node, operands: dict[fx.Node, Term]) -> Term:
    is_product = node.target == aten.mul.Tensor
    if not (is_product or node.target in ALPHA_SIGNS) or not all(argument in operands for argument in node.args[:2]):
        raise UnsupportedFunctionError
    arguments = get_node_arguments(node)
    left, right = operands[arguments["self"]], operands[arguments["other"]]
    if not is_product:
        right = replace(right, function=right.function * (ALPHA_SIGNS[node.target] * arguments["alpha"]))
    return Term(node, node, IDENTITY, (left, right), is_product)
