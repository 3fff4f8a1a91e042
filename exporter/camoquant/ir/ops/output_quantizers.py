"""The definitions of the output quantizers, which call those of their base quantizers."""

import math
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from torch import Tensor

from camoquant.ir.ops import balanced, bands, channels, token_groups  # noqa: F401  Registers the base definitions.
from camoquant.ir.ops.definition import BoundInputs, OpDefinition, get_definition, register_definition
from camoquant.ir.schemas.building_blocks import STATIC_QUANTIZER_ATTRIBUTES
from camoquant.ir.schemas.operators.output_quantizers import (
    OUTPUT_QUANTIZERS_BY_BASE,
    OutputOpSchema,
    remove_output_prefix,
)


def accept_output_attributes(function: Callable[..., Any]) -> Any:
    """Return a function that calls `function` with the keywords renamed by `remove_output_prefix`."""

    def call_base(*operands: Tensor, **attributes: Any) -> Any:
        return function(*operands, **remove_output_prefix(attributes))

    return call_base


def create_result_function(schema: OutputOpSchema) -> Callable[..., Any]:
    """Return a function with the parameters of `schema` that computes the result of its base."""
    compute_result = accept_output_attributes(get_definition(schema.base).compute_result)
    compute_result.__signature__ = Signature(
        [
            *(Parameter(name, Parameter.POSITIONAL_ONLY) for name in schema.operand_names),
            *(Parameter(entry.name, Parameter.KEYWORD_ONLY, default=entry.default) for entry in schema.attributes),
        ]
    )
    return compute_result


def _create_definition(schema: OutputOpSchema) -> OpDefinition:
    base_definition = get_definition(schema.base)
    assert base_definition.compute_tie_tolerance is not None
    compute_result = create_result_function(schema)

    def compute_bound(inputs: BoundInputs) -> float:
        if schema.base.implied_attributes != STATIC_QUANTIZER_ATTRIBUTES:
            return math.inf
        tables = remove_output_prefix({name: inputs.constants[name] for name in schema.operand_names[1:]})
        return base_definition.compute_bound(inputs._replace(constants=tables))

    return OpDefinition(
        compute_result,
        compute_bound,
        compute_tie_tolerance=accept_output_attributes(base_definition.compute_tie_tolerance),
    )


for _schema in OUTPUT_QUANTIZERS_BY_BASE.values():
    register_definition(_schema, _create_definition(_schema))
