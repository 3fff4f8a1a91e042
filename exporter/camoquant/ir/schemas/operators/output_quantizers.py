"""The schemas of the output quantizers, which quantize the result of a matmul for the next layer in the same node.

The ops of a node share attributes and operands by name, and the node may begin with a quantizer too. An output
quantizer is therefore a copy of another quantizer, in which those names have `OUTPUT_PREFIX`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from camoquant.ir.schemas.attributes import Attribute
from camoquant.ir.schemas.op_schema import CheckLevel, Constraint, Operand, OpKind, OpSchema
from camoquant.ir.schemas.operators.balanced import BALANCED_QUANTIZER
from camoquant.ir.schemas.operators.bands import DCT_BAND_QUANTIZER
from camoquant.ir.schemas.operators.channels import CHANNEL_QUANTIZER
from camoquant.ir.schemas.operators.token_groups import TOKEN_GROUP_QUANTIZER

OUTPUT_PREFIX = "output_"
_SHARED_NAMES = ("tile",)
"""The attributes that an output quantizer shares with its matmul."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OutputOpSchema(OpSchema):
    """The schema of an op of the next layer. Its operands and attributes are in the order of those of `base`."""

    base: OpSchema
    """The op that it computes."""


def add_output_prefix(values: Mapping[str, Any]) -> dict[str, Any]:
    """Rename `values`, the attributes or the constant operands of an op, for its `OutputOpSchema`."""
    return {name if name in _SHARED_NAMES else OUTPUT_PREFIX + name: value for name, value in values.items()}


def remove_output_prefix(values: Mapping[str, Any]) -> dict[str, Any]:
    """Rename `values`, the attributes or the constant operands of an output quantizer, for its base."""
    return {name.removeprefix(OUTPUT_PREFIX): value for name, value in values.items()}


def declare_output_op(base: OpSchema, *extra_constraints: Constraint) -> OutputOpSchema:
    """Declare a copy of `base` whose attributes and constant operands have `OUTPUT_PREFIX`."""
    attributes = (*base.attributes, *base.implied_attributes)
    names = "|".join(attribute.name for attribute in attributes if attribute.name not in _SHARED_NAMES)

    def rename_variables(text: str) -> str:
        return re.sub(rf"\b({names})\b", rf"{OUTPUT_PREFIX}\1", text)

    def rename_field(field: str) -> str:
        return f"output_quantizer.{field.removeprefix('quantizer.')}"

    def rename_attribute(attribute: Attribute) -> Attribute:
        if attribute.name in _SHARED_NAMES:
            return attribute
        name, description = OUTPUT_PREFIX + attribute.name, f"`{attribute.name}` of `{base.name}`."
        return replace(attribute, name=name, field=rename_field(attribute.field), description=description)

    def rename_tensor(tensor: Operand) -> Operand:
        if tensor.is_constant:
            identifier = OUTPUT_PREFIX + (tensor.identifier or tensor.name)
            tensor = replace(tensor, name=OUTPUT_PREFIX + tensor.name, identifier=identifier)
        return replace(tensor, shape=rename_variables(tensor.shape))

    def rename_constraint(constraint: Constraint) -> Constraint:
        return Constraint(
            rename_variables(constraint.condition), rename_variables(constraint.message), constraint.level
        )

    return OutputOpSchema(
        name=f"Output{base.name}",
        kind=OpKind.OUTPUT_QUANTIZER,
        description=f"Applies `{base.name}` for the next layer. Unless it follows `Depthwise` or `OutputNorm`, it "
        "first rounds the result of the matmul to the type of its `bias`.",
        operands=tuple(map(rename_tensor, base.operands)),
        outputs=tuple(map(rename_tensor, base.outputs)),
        attributes=tuple(map(rename_attribute, base.attributes)),
        implied_attributes={
            rename_attribute(attribute): rename_variables(expression)
            for attribute, expression in base.implied_attributes.items()
        },
        constraints=tuple(map(rename_constraint, (*base.constraints, *extra_constraints))),
        native_settings={rename_field(field): value for field, value in base.native_settings.items()},
        base=base,
    )


OUTPUT_BALANCED_QUANTIZER = declare_output_op(BALANCED_QUANTIZER)
OUTPUT_TOKEN_GROUP_QUANTIZER = declare_output_op(TOKEN_GROUP_QUANTIZER)
OUTPUT_CHANNEL_QUANTIZER = declare_output_op(
    CHANNEL_QUANTIZER,
    Constraint(
        "channels % CODE_ALIGNMENT == 0", "channels={channels} must be a multiple of {CODE_ALIGNMENT}", CheckLevel.CUDA
    ),
)
OUTPUT_DCT_BAND_QUANTIZER = declare_output_op(DCT_BAND_QUANTIZER)
PER_TOKEN_OUTPUT_QUANTIZERS = (OUTPUT_BALANCED_QUANTIZER, OUTPUT_TOKEN_GROUP_QUANTIZER, OUTPUT_CHANNEL_QUANTIZER)
OUTPUT_QUANTIZERS_BY_BASE = {op.base: op for op in (*PER_TOKEN_OUTPUT_QUANTIZERS, OUTPUT_DCT_BAND_QUANTIZER)}
