"""The C++ constants, enums and tables of the ops, their operands and attributes, and the fused ops."""

import ast
import inspect
from itertools import pairwise

from camoquant.ir.schemas import constants
from camoquant.ir.schemas.attributes import Attribute, Float, FloatList, IntegerList
from camoquant.ir.schemas.expressions import CONSTANTS
from camoquant.ir.schemas.fused_schema import FusedSchema
from camoquant.ir.schemas.fusion_patterns import FUSION_PATTERNS
from camoquant.ir.schemas.op_schema import Operand, OpKind, OpSchema, TypeRule
from camoquant.ir.schemas.registry import OP_SCHEMAS
from schema_codegen.cpp_checks import format_function_name, format_pattern_function_name
from schema_codegen.cpp_syntax import format_constant_name, format_file, format_operand_enumerator


def generate_constants() -> str:
    """Return the header with the constants, each with its docstring."""
    lines = []
    for statement, next_statement in pairwise(ast.parse(inspect.getsource(constants)).body):
        match statement, next_statement:
            case ast.Assign([ast.Name(name)]), ast.Expr(ast.Constant(docstring)):
                lines += [f"// {docstring}", f"constexpr int {format_constant_name(name)} = {CONSTANTS[name]};", ""]
            case ast.Assign([ast.Name(name)]), _:
                raise ValueError(f"The constant {name} needs a docstring.")
    scopes = ", ".join(f"{format_constant_name(scope.name)} = {scope.value}" for scope in constants.ScaleScope)
    lines += [f"// {constants.ScaleScope.__doc__}", f"enum class ScaleScope : int32_t {{ {scopes} }};"]
    return format_file("The storage layout constants and kernel limits.", ["<cstdint>"], lines)


def generate_enums() -> str:
    """Return the header with the enums of op types, op kinds, operands and type rules."""
    enums = {
        "enum OpType": [f"k{name}" for name in OP_SCHEMAS],
        "enum class OpKind": [format_constant_name(kind.name) for kind in OpKind],
        "enum Operand": [*map(format_operand_enumerator, _list_distinct_operands()), "kOperandCount"],
        "enum class TypeRule": [format_constant_name(rule.name) for rule in TypeRule],
    }
    lines = [
        line
        for declaration, names in enums.items()
        for line in ("", f"{declaration} {{", *(f"  {name}," for name in names), "};")
    ]
    return format_file("The identifiers of the ops and their operands.", [], lines[1:])


def generate_tables() -> str:
    """Return the source file with the operand, op and fused op tables."""
    lines = ["const OperandSchema& get_operand_schema(Operand operand) {", "  static const OperandSchema schemas[] = {"]
    for operand in _list_distinct_operands():
        fields = f'"{operand.name}", {_format_type_rule(operand.type_rule)}, {str(operand.is_constant).lower()}'
        lines.append(f"      {{{fields}}},  // {format_operand_enumerator(operand)}")
    lines += ["  };", "  return schemas[operand];", "}", ""]
    lines += ["const OpSchema& get_op_schema(OpType op_type) {", "  static const OpSchema schemas[] = {"]
    for op in OP_SCHEMAS.values():
        lines += _format_op_entry(op)
    lines += ["  };", "  return schemas[op_type];", "}", ""]
    lines += ["const std::vector<FusedOp>& list_fused_ops() {", "  static const std::vector<FusedOp> fused_ops = {"]
    for pattern in FUSION_PATTERNS:
        lines.append(f"      // {pattern.name}")
        check_function = format_pattern_function_name(pattern) if pattern.constraints else "nullptr"
        for ops in pattern.list_sequences():
            op_types = ", ".join(f"k{op.name}" for op in ops)
            lines.append(
                f"      {{{{{op_types}}}, {_format_type_rule(FusedSchema(ops).input_type_rule)}, {check_function}}},"
            )
    lines += ["  };", "  return fused_ops;", "}"]
    return format_file("The tables that op_schema.h declares.", ['"op_checks.h"'], lines, is_header=False)


def _list_distinct_operands() -> list[Operand]:
    """Return one declaration for each operand name. The type rule of x is in the fused op table instead."""
    operands: dict[str, Operand] = {}
    for op in OP_SCHEMAS.values():
        for operand in op.operands:
            first_declaration = operands.setdefault(operand.name, operand)
            if (first_declaration.identifier, first_declaration.is_constant) != (
                operand.identifier,
                operand.is_constant,
            ) or (first_declaration.type_rule != operand.type_rule and operand.name != "x"):
                raise ValueError(f"The operand {operand.name} of {op.name} conflicts with {first_declaration}.")
    return list(operands.values())


def _format_type_rule(type_rule: TypeRule) -> str:
    return f"TypeRule::{format_constant_name(type_rule.name)}"


def _format_op_entry(op: OpSchema) -> list[str]:
    operands = (
        f"{{{format_operand_enumerator(operand)}, "
        f"{'kAnyRank' if operand.shape_pattern.has_leading_axes else len(operand.shape_pattern.entries)}}}"
        for operand in op.operands
    )
    attribute_lines = [f"           {_format_attribute_entry(attribute)}," for attribute in op.attributes]
    return [
        f'      {{"{op.name}",',
        f"       OpKind::{format_constant_name(op.kind.name)},",
        f"       {{{', '.join(operands)}}},",
        f"       {{{', '.join(map(format_operand_enumerator, op.outputs))}}},",
        *(["       {", *attribute_lines, "       },"] if attribute_lines else ["       {},"]),
        f"       {format_function_name('configure', op)},",
        f"       {format_function_name('check', op)}}},",
    ]


def _format_attribute_entry(attribute: Attribute) -> str:
    value_type = "float" if isinstance(attribute.domain, Float | FloatList) else "int"
    length = f"<{attribute.domain.length}>" if isinstance(attribute.domain, IntegerList | FloatList) else ""
    default = "" if attribute.default is None else f", {attribute.default}"
    return f'declare_{value_type}_attribute{length}("{attribute.name}", kPrototype.{attribute.field}{default})'
