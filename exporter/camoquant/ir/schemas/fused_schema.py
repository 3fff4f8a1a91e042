"""FusedSchema: the signature of a node that runs a sequence of ops, derived from the ops' schemas."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

from camoquant.ir.schemas.attributes import Attribute
from camoquant.ir.schemas.constants import ScaleScope
from camoquant.ir.schemas.expressions import evaluate_expression
from camoquant.ir.schemas.op_schema import Operand, OpKind, OpSchema, TypeRule
from camoquant.ir.schemas.registry import OP_SCHEMAS
from camoquant.ir.schemas.shapes import LEADING_AXES, Shape


class OpShapes(NamedTuple):
    """The shapes of one op of a fused op. An unknown shape is missing."""

    op: OpSchema
    operand_shapes: dict[str, Shape]
    values: dict[str, Any]
    """The attributes, and the dimensions that the operands define."""
    output_shapes: dict[str, Shape]


def _reads_float16(op: OpSchema) -> bool:
    return op.operands[0].type_rule == TypeRule.FLOAT16


@dataclass(frozen=True)
class FusedSchema:
    """The operands are those of the first op, followed by each later op's operands that no earlier op outputs."""

    ops: tuple[OpSchema, ...]

    @classmethod
    def from_op_type(cls, op_type: str) -> Self:
        """Parse `op_type`, which consists of op names joined by underscores. Raises KeyError for an unknown name."""
        return cls(tuple(OP_SCHEMAS[op_name] for op_name in op_type.split("_")))

    @cached_property
    def name(self) -> str:
        """The ONNX op type and TensorRT plugin name."""
        return "_".join(op.name for op in self.ops)

    @cached_property
    def operands(self) -> tuple[Operand, ...]:
        operands: list[Operand] = []
        intermediate_names: set[str] = set()
        for op in self.ops:
            operands += (operand for operand in op.operands if operand.name not in intermediate_names)
            intermediate_names.update(op.output_names)
        return tuple(operands)

    @cached_property
    def attributes(self) -> tuple[Attribute, ...]:
        return tuple({attribute.name: attribute for op in self.ops for attribute in op.attributes}.values())

    @property
    def operand_names(self) -> list[str]:
        return [operand.name for operand in self.operands]

    @property
    def attribute_names(self) -> list[str]:
        return [attribute.name for attribute in self.attributes]

    @property
    def has_quantized_output(self) -> bool:
        return self.ops[-1].is_quantizer

    @property
    def input_type_rule(self) -> TypeRule:
        """The data types of the first operand. Float32 needs a quantizer, and no op that reads only float16."""
        type_rule = self.operands[0].type_rule
        accepts_float32 = any(op.is_quantizer for op in self.ops) and not any(map(_reads_float16, self.ops))
        return TypeRule.FLOAT16 if type_rule == TypeRule.ANY_FLOAT and not accepts_float32 else type_rule

    @cached_property
    def rounding_index(self) -> int | None:
        """The index of the op that reads a matmul's result in the dtype of its bias, as a separate node does."""
        indices = (
            index for index, op in enumerate(self.ops) if op.kind == OpKind.OUTPUT_QUANTIZER or _reads_float16(op)
        )
        return next(indices, None) if self.has_kind(OpKind.MATMUL) else None

    @property
    def dtype_operand_name(self) -> str:
        """The name of the operand whose dtype a float result has."""
        return next(
            (operand for operand in self.operands if operand.type_rule == TypeRule.RESULT), self.operands[0]
        ).name

    @cached_property
    def float16_operand_names(self) -> tuple[str, ...]:
        """The operands that an FP16 model casts to FP16. A quantizer accepts its input in either precision."""
        type_rules = {operand.name: operand.type_rule for operand in self.operands}
        type_rules[self.operands[0].name] = self.input_type_rule
        return tuple(name for name, rule in type_rules.items() if rule in (TypeRule.FLOAT16, TypeRule.RESULT))

    def has_any_op(self, *ops: OpSchema) -> bool:
        """Return whether the sequence contains any of `ops`."""
        return any(op in ops for op in self.ops)

    def has_kind(self, kind: OpKind) -> bool:
        """Return whether the sequence contains an op of `kind`."""
        return any(op.kind == kind for op in self.ops)

    def apply_defaults(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """Return `attributes` with the default value added for each missing attribute that has one."""
        defaults = {attribute.name: attribute.default for attribute in self.attributes if attribute.default is not None}
        return {**defaults, **attributes}

    def resolve_attributes(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """Return the values of the ops' stored attributes in `attributes`, with the defaults and the implied ones."""
        values = {
            name: value for name, value in self.apply_defaults(attributes).items() if name in self.attribute_names
        }
        for op in self.ops:
            for attribute, expression in op.implied_attributes.items():
                values[attribute.name] = evaluate_expression(expression, values)
        return values

    def get_scale_scope(self, attributes: Mapping[str, Any]) -> int | None:
        """Return the `ScaleScope` of the quantizer for `attributes`, or None if the sequence has no quantizer."""
        return self.resolve_attributes(attributes).get("scope")

    def count_launches(self, attributes: Mapping[str, Any]) -> int:
        """Return the kernel launch count for `attributes`. A reduction over a full image needs a separate launch."""
        has_image_scale = ScaleScope.IMAGE in (self.get_scale_scope(attributes), attributes.get("output_scope"))
        return 1 + (has_image_scale or any(op.has_reduction_launch for op in self.ops))

    def propagate_shapes(
        self, operand_shapes: Mapping[str, Shape], attributes: Mapping[str, Any]
    ) -> Iterator[OpShapes]:
        """Yield the shapes of each op, without validating them.

        Args:
            operand_shapes: The shapes of the node's operands by name, as far as they are known.
            attributes: The node's attributes, each within its domain.
        """
        shapes, attributes = dict(operand_shapes), self.resolve_attributes(attributes)
        for op in self.ops:
            values, op_shapes = dict(attributes), {name: shapes[name] for name in op.operand_names if name in shapes}
            for operand in op.operands:
                if operand.name in op_shapes:
                    operand.shape_pattern.bind_dimensions(op_shapes[operand.name], values)
            output_shapes = {
                output.name: output.shape_pattern.evaluate_shape(values)
                for output in op.outputs
                if LEADING_AXES in values or not output.shape_pattern.has_leading_axes
            }
            yield OpShapes(op, op_shapes, values, output_shapes)
            shapes = {name: shape for name, shape in shapes.items() if name not in op.output_names} | output_shapes
