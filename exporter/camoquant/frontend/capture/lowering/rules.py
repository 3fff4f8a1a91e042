"""The registry of lowering rules."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from camoquant.ir.allowlist import get_aten_operators


class UnsupportedCallError(Exception):
    """Raised if a call cannot be lowered. The message gives the reason; the recorder adds the op and module names."""


@dataclass(frozen=True)
class OperatorCall:
    """A call of an ATen operator on concrete tensors. `call["dim"]` is the argument named `dim` in the schema."""

    operator: Any
    arguments: dict[str, Any]
    is_variable: Callable[[Any], bool]
    """Returns whether a value depends on the input image."""

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def name(self) -> str:
        return self.operator.overloadpacket.__name__

    @property
    def input(self) -> Any:
        """The first argument."""
        return next(iter(self.arguments.values()))

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in pytree.tree_leaves(self.arguments) if isinstance(leaf, Tensor)]

    def run_operator(self, first_argument: Any, /, **overrides: Any) -> Any:
        """Call the operator with `first_argument`, and with `overrides` replacing the arguments of the same names.

        A rule that calls this method is not applied recursively to the resulting call.
        """
        _, *remaining_arguments = (self.arguments | overrides).items()
        return self.operator(first_argument, **dict(remaining_arguments))


RewriteFunction = Callable[[OperatorCall], Any]
RulePredicate = Callable[[OperatorCall], Any]


@dataclass(frozen=True)
class LoweringRule:
    """A rewrite of an operator, for the calls that satisfy `condition`, or for all calls if `condition` is None."""

    rewrite: RewriteFunction
    condition: RulePredicate | None
    is_for_lifting: bool
    """Whether only `lift_to_dynamic_batch` needs the rewrite, and the original call exports correctly."""


LOWERING_RULES: dict[Any, list[LoweringRule]] = defaultdict(list)


def register_rule(
    operator_names: str, condition: RulePredicate | None = None, *, is_for_lifting: bool = False
) -> Callable[[RewriteFunction], RewriteFunction]:
    """Return a decorator that registers a function as a lowering rule.

    Args:
        operator_names: Whitespace-separated ATen operator names, each with an optional overload, such as `mul.Tensor`.
        condition: The predicate that selects the calls to rewrite. None selects every call.
        is_for_lifting: Whether only `lift_to_dynamic_batch` needs the rule, so that a match does not force static
            capture.
    """

    def register_rewrite(rewrite: RewriteFunction) -> RewriteFunction:
        for operator in get_aten_operators(operator_names):
            LOWERING_RULES[operator].append(LoweringRule(rewrite, condition, is_for_lifting))
        return rewrite

    return register_rewrite


def list_matching_rules(call: OperatorCall) -> list[LoweringRule]:
    """Return the rules that apply to `call`, in order of registration."""
    return [rule for rule in LOWERING_RULES.get(call.operator, ()) if rule.condition is None or rule.condition(call)]
