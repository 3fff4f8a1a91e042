"""Checking a node's attributes and shapes against its schemas. The generated C++ runs the same checks."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from camoquant.ir.schemas.expressions import evaluate_expression, format_message, format_value
from camoquant.ir.schemas.fused_schema import FusedSchema
from camoquant.ir.schemas.fusion_patterns import PATTERNS_BY_SEQUENCE
from camoquant.ir.schemas.op_schema import CheckLevel, Constraint, Operand, OpSchema
from camoquant.ir.schemas.shapes import Shape, are_shapes_compatible


def find_violation(
    schema: FusedSchema,
    attributes: Mapping[str, Any],
    operand_shapes: Mapping[str, Shape],
    level: CheckLevel = CheckLevel.FILE,
    output_shape: Shape | None = None,
) -> str | None:
    """Return a message about the first failed check, or None. A check that needs an unknown size is skipped.

    Args:
        schema: The node's ops.
        attributes: The node's attributes. Others are ignored.
        operand_shapes: The shapes of the node's operands by name, as far as they are known.
        level: The constraints to check.
        output_shape: The shape that a file stores for the node's first output.
    """
    for op, message in _run_checks(schema, attributes, operand_shapes, level, output_shape):
        location = schema.name if op is None or len(schema.ops) == 1 else f"{op.name} in {schema.name}"
        return f"{location}: {message}."
    return None


def format_shape_error_template(op: OpSchema, tensor: Operand) -> str:
    """Return the message template for a wrong shape of `tensor`, which belongs to `op`."""
    attribute_placeholders = ", ".join(f"{name}={{{name}}}" for name in op.list_shape_attributes(tensor))
    return "has shape {actual_shape}, but must have shape {expected_shape}" + (
        f" for {attribute_placeholders}" if attribute_placeholders else ""
    )


def _run_checks(
    schema: FusedSchema,
    attributes: Mapping[str, Any],
    operand_shapes: Mapping[str, Shape],
    level: CheckLevel,
    output_shape: Shape | None,
) -> Iterator[tuple[OpSchema | None, str]]:
    """Yield the op and the message of each failed check. A check may assume that those before it passed."""
    attributes = schema.apply_defaults(attributes)
    for op in schema.ops:
        for attribute in op.attributes:
            name, domain = attribute.name, attribute.domain
            if name not in attributes:
                yield op, f"the attribute {name} is missing"
            if not (
                domain.has_valid_type(attributes[name])
                and evaluate_expression(domain.format_condition(name), attributes)
            ):
                yield op, format_message(attribute.format_error_template(), attributes)
    if pattern := PATTERNS_BY_SEQUENCE.get(schema.ops):
        for message in _check_constraints(pattern.constraints, schema.resolve_attributes(attributes), level):
            yield None, message
    elif level > CheckLevel.FILE:
        yield None, "no kernel runs this sequence of ops"
    for op, shapes, symbol_values, _ in schema.propagate_shapes(operand_shapes, attributes):
        for operand in op.operands:
            for message in _check_shape(op, operand, shapes.get(operand.name), symbol_values):
                yield op, f"{operand.name} {message}"
        for message in _check_constraints(op.constraints, symbol_values, level):
            yield op, message
        if op is schema.ops[-1] and output_shape:
            for message in _check_shape(op, op.outputs[0], output_shape, symbol_values):
                yield op, f"the output {message}{_format_earlier_attributes(schema, symbol_values)}"


def _check_constraints(
    constraints: Sequence[Constraint], symbol_values: Mapping[str, Any], level: CheckLevel
) -> Iterator[str]:
    for constraint in constraints:
        if constraint.level <= level and evaluate_expression(constraint.condition, symbol_values) is False:
            yield format_message(constraint.message, symbol_values)


def _check_shape(op: OpSchema, tensor: Operand, shape: Shape | None, symbol_values: dict[str, Any]) -> Iterator[str]:
    if shape is None:
        return
    symbol_values = dict(symbol_values)
    tensor.shape_pattern.bind_dimensions(shape, symbol_values)
    if not are_shapes_compatible(shape, expected_shape := tensor.shape_pattern.evaluate_shape(symbol_values)):
        shapes = {"actual_shape": shape, "expected_shape": expected_shape}
        yield format_message(format_shape_error_template(op, tensor), symbol_values | shapes)


def _format_earlier_attributes(schema: FusedSchema, symbol_values: Mapping[str, Any]) -> str:
    """List the attributes that the output shapes of all ops except the last depend on."""
    names = dict.fromkeys(name for op in schema.ops[:-1] for name in op.list_shape_attributes(op.outputs[0]))
    return f", given {', '.join(f'{name}={format_value(symbol_values[name])}' for name in names)}" if names else ""
