"""The expression language of the schemas: a subset of Python that the code generator also translates to C++.

An expression consists of numbers, attribute names, dimension names, the names in `constants`, calls to `FUNCTIONS`,
subscripts of list attributes, `+ - * // % <<`, comparisons, `in` with a tuple, `and`, `or` and `not`. The operands of
`//` and `%` must not be negative. Expressions are source code, and never come from a stored file.
"""

import ast
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from string import Formatter
from types import CodeType
from typing import Any

from camoquant.ir.schemas import constants


def ceil_div(value: int, divisor: int) -> int:
    """Return `value` divided by `divisor`, rounded up."""
    return (value + divisor - 1) // divisor


def pad_channel_count(channel_count: int) -> int:
    """Return `channel_count` rounded up to a multiple of `CODE_ALIGNMENT`."""
    return ceil_div(channel_count, constants.CODE_ALIGNMENT) * constants.CODE_ALIGNMENT


def get_code_row_bytes(channel_count: int, packing: int) -> int:
    """Return the size of one stored row of `channel_count` codes. `packing` is a `CodePacking` value."""
    packed_byte_count = channel_count // 2 + channel_count // constants.BALANCED_GROUP_SIZE
    return pad_channel_count(packed_byte_count if packing else channel_count)


def is_power_of_two(value: int) -> bool:
    """Return whether `value` is a positive power of two."""
    return value > 0 and value.bit_count() == 1


def are_in_range(values: Sequence[int], minimum: int, maximum: int) -> bool:
    """Return whether each of `values` is at least `minimum` and at most `maximum`."""
    return all(minimum <= value <= maximum for value in values)


def are_finite(values: Sequence[float]) -> bool:
    """Return whether none of `values` is an infinity or a NaN."""
    return all(map(math.isfinite, values))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "are_finite": are_finite,
    "are_in_range": are_in_range,
    "ceil_div": ceil_div,
    "get_code_row_bytes": get_code_row_bytes,
    "is_finite": math.isfinite,
    "is_power_of_two": is_power_of_two,
    "max": max,
    "min": min,
    "pad_channel_count": pad_channel_count,
}
CONSTANTS: dict[str, int] = {name: value for name, value in vars(constants).items() if name.isupper()}
_GLOBALS = {"__builtins__": {}, "ScaleScope": constants.ScaleScope, **FUNCTIONS, **CONSTANTS}


@cache
def list_variables(expression: str) -> tuple[str, ...]:
    """Return the attribute and dimension names in `expression`."""
    names = (node.id for node in ast.walk(ast.parse(expression, mode="eval")) if isinstance(node, ast.Name))
    return tuple(name for name in dict.fromkeys(names) if name not in _GLOBALS)


def evaluate_expression(expression: str, values: Mapping[str, Any]) -> Any:
    """Return the value of `expression`, or None if `values` lacks one of its variables."""
    if all(name in values for name in list_variables(expression)):
        return eval(_compile_expression(expression), _GLOBALS, values)
    return None


def parse_message(template: str) -> list[tuple[str, str | None]]:
    """Split `template` into pairs of literal text and the expression in the braces after it, if there is one."""
    return [(text, expression) for text, expression, _, _ in Formatter().parse(template)]


def format_message(template: str, values: Mapping[str, Any]) -> str:
    """Replace each expression in braces in `template` with its result for `values`."""
    return "".join(
        text + (format_value(evaluate_expression(expression, values)) if expression else "")
        for text, expression in parse_message(template)
    )


def format_value(value: Any) -> str:
    """Format a number or a sequence for an error message. An unknown `value`, None, becomes a question mark."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(format_value, value))}]"
    return "?" if value is None else repr(value)


@cache
def _compile_expression(expression: str) -> CodeType:
    return compile(expression, "<schema>", "eval")
