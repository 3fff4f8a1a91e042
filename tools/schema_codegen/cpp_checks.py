"""The C++ functions that check each op's attributes and shapes, and infer its output shapes."""

from collections.abc import Iterable, Mapping, Sequence

from camoquant.ir.schemas.attributes import Attribute
from camoquant.ir.schemas.expressions import list_variables, parse_message
from camoquant.ir.schemas.fusion_patterns import FUSION_PATTERNS, FusionPattern
from camoquant.ir.schemas.op_schema import CheckLevel, Constraint, Operand, OpSchema
from camoquant.ir.schemas.registry import OP_SCHEMAS
from camoquant.ir.schemas.validation import format_shape_error_template
from schema_codegen.cpp_syntax import (
    convert_to_snake_case,
    format_file,
    format_operand_enumerator,
    format_string_literal,
    get_identifier,
    translate_expression,
)


class FunctionBody:
    """The statements of a function, preceded by a local variable for each attribute and dimension that they use."""

    def __init__(self, attributes: Iterable[Attribute], operands: Sequence[Operand] = (), size_type: str = "int64_t"):
        """Make the values of `attributes` and the dimensions of `operands`, of type `size_type`, available."""
        self.statements: list[str] = []
        self._operands, self._size_type = operands, size_type
        self._used_names: set[str] = set()
        self._identifiers = {attribute.name: get_identifier(attribute) for attribute in attributes}
        self._declarations = {
            attribute.name: f"const auto {get_identifier(attribute)} = promote_attribute(config.{attribute.field});"
            for attribute in attributes
        }
        for operand in operands:
            for axis, name in operand.shape_pattern.list_named_axes():
                dimension = format_shape_reference(operand) + (".get_last_dim()" if axis < 0 else f".dims[{axis}]")
                self._identifiers.setdefault(name, name)
                self._declarations.setdefault(name, f"const {size_type} {name} = {dimension};")

    def translate_expression(self, expression: str) -> str:
        """Translate `expression`, and declare its variables."""
        self._used_names.update(list_variables(expression))
        return translate_expression(expression, self._identifiers)

    def translate_shape(self, tensor: Operand) -> str:
        """Return an expression for the shape that the pattern of `tensor` requires."""
        sizes = ", ".join(map(self.translate_expression, tensor.shape_pattern.entries))
        if not tensor.shape_pattern.has_leading_axes:
            return f"Shape<{self._size_type}>({{{sizes}}})"
        source = next(operand for operand in self._operands if operand.shape_pattern.has_leading_axes)
        return f"{format_shape_reference(source)}.replace_last_dim({sizes})"

    def add_check(self, failure_condition: str, template: str, arguments: Mapping[str, str] | None = None) -> None:
        """Add a statement that returns an error.

        Args:
            failure_condition: The C++ condition.
            template: The message template.
            arguments: The C++ expressions for the fields of `template` that are not schema expressions.
        """
        parts = parse_message(template)
        message = format_string_literal("".join(text + ("{}" if field else "") for text, field in parts))
        values = [(arguments or {}).get(field) or self.translate_expression(field) for _, field in parts if field]
        self.statements += [f"if ({failure_condition})", f"  return format_error({', '.join([message, *values])});"]

    def add_constraints(self, constraints: Iterable[Constraint]) -> None:
        """Add a check for each of `constraints`."""
        for constraint in constraints:
            prefix = "kHasCudaLimits && " if constraint.level == CheckLevel.CUDA else ""
            self.add_check(prefix + self.translate_expression(f"not ({constraint.condition})"), constraint.message)

    def format_lines(self, indent: int) -> list[str]:
        """Return the declarations and the statements, each after `indent` spaces."""
        declarations = [line for name, line in self._declarations.items() if name in self._used_names]
        return [" " * indent + line for line in (*declarations, *self.statements)]

    def format_check_function(self, signature: str) -> list[str]:
        """Return a function with `signature` that returns the first error."""
        return ["", f"inline Error {signature} {{", *self.format_lines(2), "  return std::nullopt;", "}"]


def format_shape_reference(tensor: Operand) -> str:
    """Return the expression for the actual shape of `tensor`."""
    return f"shapes[{format_operand_enumerator(tensor)}]"


def format_function_name(verb: str, op: OpSchema) -> str:
    """Return the name of the generated function that applies `verb` to `op`."""
    return f"{verb}_{convert_to_snake_case(op.name)}"


def format_pattern_function_name(pattern: FusionPattern) -> str:
    """Return the name of the generated function that checks the constraints of `pattern`."""
    return f"check_{pattern.name}_fusion"


def generate_checks() -> str:
    """Return the header with the functions that the op and fused op tables point to."""
    lines = []
    for op in OP_SCHEMAS.values():
        lines += _format_configure_function(op) + _format_check_function(op)
    for pattern in FUSION_PATTERNS:
        if pattern.constraints:
            body = FunctionBody(_list_common_attributes(pattern))
            body.add_constraints(pattern.constraints)
            lines += body.format_check_function(f"{format_pattern_function_name(pattern)}(const NodeConfig& config)")
    return format_file(
        "The checks of each op's attributes and shapes. op_schema.h documents the signatures.",
        ['"../check_utils.h"', '"../op_schema.h"'],
        lines[1:],
    )


def generate_shape_inference() -> str:
    """Return the header with the output shapes of each op."""
    lines = [
        "// Writes the shapes of the outputs of `op_type` to `shapes`, whose operands must have valid ranks.",
        "template <class Size>",
        "void infer_op_shapes(OpType op_type, const NodeConfig& config, OperandShapes<Size>& shapes) {",
        "  switch (op_type) {",
    ]
    for op in OP_SCHEMAS.values():
        body = FunctionBody((*op.attributes, *op.implied_attributes), op.operands, "Size")
        body.statements = [
            f"{format_shape_reference(output)} = {body.translate_shape(output)};" for output in op.outputs
        ]
        lines += [f"    case k{op.name}: {{", *body.format_lines(6), "      return;", "    }"]
    return format_file(
        "The output shapes of each op.", ['"../check_utils.h"', '"../op_schema.h"'], [*lines, "  }", "}"]
    )


def _format_configure_function(op: OpSchema) -> list[str]:
    body = FunctionBody(op.attributes)
    for attribute in op.attributes:
        condition = attribute.domain.format_condition(attribute.name)
        body.add_constraints([Constraint(condition, attribute.format_error_template())])
    for attribute, expression in op.implied_attributes.items():
        body.statements.append(f"assign_field(config.{attribute.field}, {body.translate_expression(expression)});")
    body.statements += [f"config.{field} = {value};" for field, value in op.native_settings.items()]
    return body.format_check_function(f"{format_function_name('configure', op)}(NodeConfig& config)")


def _format_check_function(op: OpSchema) -> list[str]:
    body = FunctionBody((*op.attributes, *op.implied_attributes), op.operands)
    for operand in op.operands:
        actual_shape = format_shape_reference(operand)
        body.add_check(
            f"const auto expected = {body.translate_shape(operand)}; {actual_shape} != expected",
            f"{operand.name} {format_shape_error_template(op, operand)}",
            {"actual_shape": actual_shape, "expected_shape": "expected"},
        )
    body.add_constraints(op.constraints)
    parameters = "const NodeConfig& config, const OperandShapes<int64_t>& shapes"
    return body.format_check_function(f"{format_function_name('check', op)}({parameters})")


def _list_common_attributes(pattern: FusionPattern) -> list[Attribute]:
    """Return the attributes that every op sequence of `pattern` stores or implies, in the same field."""
    attributes_by_sequence = [
        {
            (attribute.name, attribute.field): attribute
            for op in ops
            for attribute in (*op.attributes, *op.implied_attributes)
        }
        for ops in pattern.list_sequences()
    ]
    return [
        attribute
        for key, attribute in attributes_by_sequence[0].items()
        if all(key in attributes for attributes in attributes_by_sequence)
    ]
