"""C++ names, line wrapping, and the translation of schema expressions."""

import ast
import re
import textwrap
from collections.abc import Iterable, Mapping

from camoquant.ir.schemas.attributes import Attribute
from camoquant.ir.schemas.expressions import CONSTANTS, FUNCTIONS
from camoquant.ir.schemas.op_schema import Operand

COLUMN_LIMIT = 120
CPP_FUNCTION_NAMES = {"is_finite": "std::isfinite", "max": "std::max<int64_t>", "min": "std::min<int64_t>"}

# Each operator with its precedence. A higher value binds more tightly.
OR, AND, COMPARISON, SHIFT, SUM, PRODUCT, ATOM = range(7)
OPERATORS = {
    ast.Or: ("||", OR),
    ast.And: ("&&", AND),
    ast.Eq: ("==", COMPARISON),
    ast.NotEq: ("!=", COMPARISON),
    ast.Lt: ("<", COMPARISON),
    ast.LtE: ("<=", COMPARISON),
    ast.Gt: (">", COMPARISON),
    ast.GtE: (">=", COMPARISON),
    ast.LShift: ("<<", SHIFT),
    ast.Add: ("+", SUM),
    ast.Sub: ("-", SUM),
    ast.Mult: ("*", PRODUCT),
    ast.FloorDiv: ("/", PRODUCT),
    ast.Mod: ("%", PRODUCT),
}


def get_identifier(declaration: Attribute | Operand) -> str:
    """Return the C++ variable name of an attribute or an operand."""
    return declaration.identifier or declaration.name


def format_constant_name(name: str) -> str:
    """Convert the snake case `name` to the form kCamelCase."""
    return "k" + name.title().replace("_", "")


def format_operand_enumerator(operand: Operand) -> str:
    """Return the value of the C++ enum Operand for `operand`."""
    return format_constant_name(get_identifier(operand))


def convert_to_snake_case(name: str) -> str:
    """Convert the CamelCase `name` to snake case."""
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


def translate_expression(expression: str, identifiers: Mapping[str, str]) -> str:
    """Translate a schema `expression` to C++. `identifiers` has the C++ name of each variable that it may use."""

    def translate_operand(node: ast.expr, min_precedence: int = OR) -> str:
        text, precedence = translate_node(node)
        return text if precedence >= min_precedence else f"({text})"

    def translate_node(node: ast.expr) -> tuple[str, int]:
        match node:
            case ast.Constant(int() | float() as value):
                return repr(value), ATOM
            case ast.Name(name) if name in CONSTANTS:
                return format_constant_name(name), ATOM
            case ast.Name(name) if name in identifiers:
                return identifiers[name], ATOM
            case ast.Attribute(ast.Name("ScaleScope"), member):
                return f"promote_attribute(ScaleScope::{format_constant_name(member)})", ATOM
            case ast.Subscript(values, index):
                return f"{translate_operand(values, ATOM)}[{translate_operand(index)}]", ATOM
            case ast.Call(ast.Name(name), arguments, []) if name in FUNCTIONS:
                return f"{CPP_FUNCTION_NAMES.get(name, name)}({', '.join(map(translate_operand, arguments))})", ATOM
            case ast.UnaryOp(ast.Not() | ast.USub() as operator, operand):
                return ("!" if isinstance(operator, ast.Not) else "-") + translate_operand(operand, ATOM), ATOM
            case ast.BinOp(left, operator, right) if type(operator) in OPERATORS:
                symbol, precedence = OPERATORS[type(operator)]
                right_text = translate_operand(right, ATOM if precedence == SHIFT else precedence + 1)
                return f"{translate_operand(left, precedence)} {symbol} {right_text}", precedence
            case ast.BoolOp(operator, operands):
                symbol, precedence = OPERATORS[type(operator)]
                return f" {symbol} ".join(translate_operand(operand, COMPARISON) for operand in operands), precedence
            case ast.Compare(value, [ast.In()], [ast.Tuple(choices)]):
                return f"is_one_of({translate_operand(value)}, {{{', '.join(map(translate_operand, choices))}}})", ATOM
            case ast.Compare(left, operators, operands) if all(type(operator) in OPERATORS for operator in operators):
                terms = [translate_operand(operand, SHIFT) for operand in (left, *operands)]
                comparisons = [
                    f"{terms[index]} {OPERATORS[type(operator)][0]} {terms[index + 1]}"
                    for index, operator in enumerate(operators)
                ]
                return " && ".join(comparisons), AND if len(comparisons) > 1 else COMPARISON
        raise ValueError(f"{ast.unparse(node)!r} in the expression {expression!r} is undefined or unsupported.")

    return translate_operand(ast.parse(expression, mode="eval").body)


def format_string_literal(text: str) -> str:
    """Return `text` as adjacent string literals that each fit on a line."""
    parts = textwrap.wrap(text, COLUMN_LIMIT - 14, drop_whitespace=False, break_on_hyphens=False)
    return " ".join('"' + part.replace("\\", "\\\\").replace('"', '\\"') + '"' for part in parts)


def format_file(summary: str, includes: Iterable[str], lines: Iterable[str], is_header: bool = True) -> str:
    """Return the text of a generated source file.

    Args:
        summary: The comment at the top.
        includes: The arguments of the #include directives, with their quotes or angle brackets.
        lines: The code inside the namespace. Long lines are wrapped.
        is_header: Whether to add an include guard.
    """
    include_lines = [f"#include {include}" for include in includes]
    file_lines = [
        f"// {summary}",
        "// Generated by tools/generate_from_schemas.py from camoquant/ir/schemas. Do not edit.",
        *(["#pragma once", ""] if is_header else []),
        *([*include_lines, ""] if include_lines else []),
        "namespace camoquant {",
        "",
        *lines,
        "",
        "}  // namespace camoquant",
    ]
    return "".join(f"{part}\n" for line in file_lines for part in _wrap_line(line))


def _wrap_line(line: str) -> list[str]:
    """Break `line` outside string literals, preferably after a comma or a logical operator."""
    continuation_indent = " " * (len(line) - len(line.lstrip()) + 4)
    lines = []
    while len(line) > COLUMN_LIMIT:
        masked_line = re.sub(r'"(\\.|[^"\\])*"', lambda literal: '"' * len(literal[0]), line)
        space_indices = [
            index for index in range(len(continuation_indent) + 1, COLUMN_LIMIT + 1) if masked_line[index] == " "
        ]
        end = ([index for index in space_indices if masked_line[index - 1] in ',&|"'] or space_indices)[-1]
        lines.append(line[:end])
        line = continuation_indent + line[end + 1 :]
    return [*lines, line]
