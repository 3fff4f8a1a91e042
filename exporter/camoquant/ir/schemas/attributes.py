"""The declaration of an attribute: its stored name, its valid values, and its field in the native `NodeConfig`."""

from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True)
class Integer:
    """The integers from `minimum` to `maximum`."""

    minimum: int
    maximum: int

    def has_valid_type(self, value: Any) -> bool:
        return isinstance(value, int)

    def format_condition(self, name: str) -> str:
        return f"{self.minimum} <= {name} <= {self.maximum}"

    def __str__(self) -> str:
        return f"an integer from {self.minimum} to {self.maximum}"


@dataclass(frozen=True)
class Choice:
    """The integers in `values`."""

    values: tuple[int, ...]

    def has_valid_type(self, value: Any) -> bool:
        return isinstance(value, int)

    def format_condition(self, name: str) -> str:
        return f"{name} in {self.values}"

    def __str__(self) -> str:
        return f"one of {', '.join(map(str, self.values))}"


@dataclass(frozen=True)
class IntegerList:
    """The lists of `length` integers from `minimum` to `maximum`."""

    length: int
    minimum: int
    maximum: int

    def has_valid_type(self, value: Any) -> bool:
        is_list = isinstance(value, list | tuple)
        return is_list and len(value) == self.length and all(isinstance(item, int) for item in value)

    def format_condition(self, name: str) -> str:
        return f"are_in_range({name}, {self.minimum}, {self.maximum})"

    def __str__(self) -> str:
        return f"{self.length} integers from {self.minimum} to {self.maximum}"


@dataclass(frozen=True)
class Float:
    """The finite numbers within the bounds that are not None."""

    minimum: float | None = None
    maximum: float | None = None
    exclusive_minimum: float | None = None

    def has_valid_type(self, value: Any) -> bool:
        return isinstance(value, int | float)

    def format_condition(self, name: str) -> str:
        bounds = (f"{name} {comparison} {bound}" for comparison, _, bound in self._list_bounds())
        return " and ".join((f"is_finite({name})", *bounds))

    def __str__(self) -> str:
        bounds = " and ".join(f"{comparison_text} {bound}" for _, comparison_text, bound in self._list_bounds())
        return f"a finite number that is {bounds}" if bounds else "a finite number"

    def _list_bounds(self) -> list[tuple[str, str, float]]:
        bounds = (
            (">=", "at least", self.minimum),
            (">", "above", self.exclusive_minimum),
            ("<=", "at most", self.maximum),
        )
        return [
            (comparison, comparison_text, bound) for comparison, comparison_text, bound in bounds if bound is not None
        ]


@dataclass(frozen=True)
class FloatList:
    """The lists of `length` finite numbers."""

    length: int

    def has_valid_type(self, value: Any) -> bool:
        is_list = isinstance(value, list | tuple)
        return is_list and len(value) == self.length and all(isinstance(item, float) for item in value)

    def format_condition(self, name: str) -> str:
        return f"are_finite({name})"

    def __str__(self) -> str:
        return f"{self.length} finite numbers"


@dataclass(frozen=True)
class Attribute:
    """An attribute of an op. Ops that are fused share the value of an attribute with the same `name`."""

    name: str
    """The stored name."""
    domain: Integer | Choice | IntegerList | Float | FloatList
    field: str
    """The member of `NodeConfig` in plugins/nodes/node_config.h that receives the value."""
    description: str
    _: KW_ONLY
    default: int | None = None
    """The value for a file that lacks the attribute. None makes it required."""
    identifier: str = ""
    """The variable name in the generated C++, where the stored name is not the standard term."""

    def format_error_template(self) -> str:
        """Return the message template for a value outside `domain`."""
        return f"{self.name}={{{self.name}}} must be {self.domain}"
