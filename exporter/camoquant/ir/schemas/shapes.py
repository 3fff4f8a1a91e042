"""Shape patterns, such as "batch_size, height, width, pad_channel_count(channels)" or "..., channels".

Each entry is an expression. An entry that is a plain name and no attribute declares a dimension: its first occurrence
in an op's operands defines the value, and every other occurrence must match. "..." stands for the leading axes, which
are the same in all tensors of the op. Exactly one entry follows it.
"""

import ast
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from camoquant.ir.schemas.expressions import evaluate_expression, list_variables

Shape = Sequence[int | None]
"""None is the size of an axis that is dynamic or unknown."""
LEADING_AXES = "..."


class ShapePattern(NamedTuple):
    """A parsed shape pattern. `entries` excludes the leading axes."""

    has_leading_axes: bool
    entries: tuple[str, ...]

    def list_variables(self) -> list[str]:
        """Return the attribute and dimension names in the entries."""
        return list(dict.fromkeys(name for entry in self.entries for name in list_variables(entry)))

    def list_named_axes(self) -> list[tuple[int, str]]:
        """Return the axis and the name of each entry that is a plain variable."""
        return [
            (-1 if self.has_leading_axes else axis, entry)
            for axis, entry in enumerate(self.entries)
            if list_variables(entry) == (entry,)
        ]

    def bind_dimensions(self, shape: Shape, values: dict[str, Any]) -> None:
        """Add the dimensions that `shape` defines to `values`, unless they are there already."""
        if self.has_leading_axes:
            values.setdefault(LEADING_AXES, tuple(shape[:-1]))
        elif len(shape) != len(self.entries):
            return
        for axis, name in self.list_named_axes():
            if shape[axis] is not None:
                values.setdefault(name, shape[axis])

    def evaluate_shape(self, values: Mapping[str, Any]) -> Shape:
        """Return the shape for the attributes and dimensions in `values`. Unknown leading axes are one None."""
        leading_sizes = values.get(LEADING_AXES, (None,)) if self.has_leading_axes else ()
        return (*leading_sizes, *(evaluate_expression(entry, values) for entry in self.entries))


@cache
def parse_shape_pattern(pattern: str) -> ShapePattern:
    """Parse `pattern`, a comma-separated list of expressions."""
    list_node: Any = ast.parse(f"[{pattern}]", mode="eval").body
    entries = tuple(map(ast.unparse, list_node.elts))
    if LEADING_AXES not in entries:
        return ShapePattern(False, entries)
    if entries[:-1] != (LEADING_AXES,):
        raise ValueError(f"The shape pattern {pattern!r} must have exactly one entry after '...', and none before.")
    return ShapePattern(True, entries[1:])


def are_shapes_compatible(actual: Shape, expected: Shape) -> bool:
    """Return whether `actual` and `expected` have the same rank, and the same size wherever both are known."""
    return len(actual) == len(expected) and all(
        None in sizes or sizes[0] == sizes[1] for sizes in zip(actual, expected, strict=True)
    )
