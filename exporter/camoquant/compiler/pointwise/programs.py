"""The operands and attributes of the pointwise program that computes a region."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import fx

from camoquant.compiler.pointwise.expressions import Term, build_expression, order_terms
from camoquant.compiler.pointwise.operands import ProgramOperand, resolve_operands
from camoquant.compiler.rewriter import GraphRewriter
from camoquant.compiler.symbolic_function import UnsupportedFunctionError
from camoquant.ir.parametric_function import IDENTITY_FUNCTION
from camoquant.ir.schemas.constants import VECTOR_SIZE
from camoquant.ir.schemas.op_schema import OpSchema
from camoquant.ir.schemas.operators.pointwise import FUNCTION_COUNT, MAX_OPERAND_COUNT, POINTWISE_SCHEMAS

PROGRAM_RANK = 4


class Program(NamedTuple):
    """A node that can be inserted. `operands` have rank 4, and exclude those that are not read."""

    op: OpSchema
    operands: list[ProgramOperand]
    attributes: dict[str, Any]


def match_program(rewriter: GraphRewriter, region: Sequence[fx.Node]) -> Program | None:
    """Return the program for the last node of `region`, or None if there is none.

    Args:
        rewriter: Provides the shapes and constants.
        region: Pointwise nodes and reshapes in topological order. The last is batch-first, with two to four axes.
    """
    shape = rewriter.get_shape(region[-1])
    try:
        root = build_expression(rewriter, region)
        operands_by_leaf = resolve_operands(rewriter, list(_iterate_leaves(root)))
        if not (terms := order_terms(root, lambda leaf: operands_by_leaf[leaf].sliced_shape == shape)):
            return None
        functions = [term.function.convert_to_parametric() for term in terms]
    except UnsupportedFunctionError:
        return None
    functions += [IDENTITY_FUNCTION] * (FUNCTION_COUNT - len(functions))
    operands = _convert_to_program_rank([operands_by_leaf[term] for term in terms if not term.operands], shape)
    padding = [0] * (MAX_OPERAND_COUNT - len(operands))
    attributes = {
        "output_channels": len(operands[0].channel_range),
        "operand_count": len(operands),
        "channel_offsets": [operand.channel_range.start for operand in operands] + padding,
        "is_product": [int(term.is_product) for term in terms if term.operands] + padding,
        "is_balanced": int(len(operands) == MAX_OPERAND_COUNT and all(term.operands for term in root.operands)),
        "gates": [function.gate for function in functions],
        "coefficients": [coefficient for function in functions for coefficient in function.coefficients],
    }
    return Program(next(op for op in POINTWISE_SCHEMAS if len(op.operands) >= len(operands)), operands, attributes)


def _iterate_leaves(term: Term) -> Iterator[Term]:
    if not term.operands:
        yield term
    for operand in term.operands:
        yield from _iterate_leaves(operand)


def _convert_to_program_rank(operands: Sequence[ProgramOperand], shape: list[int]) -> list[ProgramOperand]:
    """Return `operands` with four axes that broadcast as they do in a result of `shape`."""
    if len(shape) == PROGRAM_RANK and shape[-1] < VECTOR_SIZE and all(operand.shape == shape for operand in operands):
        row_length = shape[2] * shape[3]  # A mask has one channel, which would leave most vector lanes idle.
        return [ProgramOperand(operand.node, [*shape[:2], 1, row_length], range(row_length)) for operand in operands]
    converted_operands = []
    for operand in operands:
        *leading_shape, pitch = [1] * (len(shape) - len(operand.shape)) + operand.shape
        converted_operands.append(operand._replace(shape=[*leading_shape, *[1] * (PROGRAM_RANK - len(shape)), pitch]))
    return converted_operands
