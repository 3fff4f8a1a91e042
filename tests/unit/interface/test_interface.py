"""Snapshots of every name that users' programs and stored files depend on.

After a deliberate change, run `tools/test tests/unit/interface --snapshot-update` and review the diff.
"""

import inspect
from typing import Any, get_args

import click
import pytest
from click.testing import CliRunner
from pydantic import TypeAdapter

import camoquant
from camoquant.cli import main
from camoquant.ir.allowlist import OPERATOR_NAMES
from camoquant.ir.schemas.registry import OP_SCHEMAS
from camoquant.quantization.methods.registry import METHOD_CONFIGS
from camoquant.quantization.recipe_file import RECIPE_OPTION_NAMES
from camoquant.quantization.report import CalibrationSummary
from camoquant.serialization.calibrated_directory import Manifest
from camoquant.serialization.engine_file import EngineInfo
from camoquant.serialization.onnx_file import OnnxInfo
from camoquant.serialization.report_file import ResultMetadata
from camoquant.tasks import TASK_TYPES
from camoquant.tasks.task_metrics import TaskMetrics

COMMANDS = sorted(main.commands)


def list_json_keys(record_type, root_path=""):
    """Return one line for each leaf of the JSON form of `record_type`: its key path and its type."""
    root_schema = TypeAdapter(record_type).json_schema(mode="serialization")

    def walk_schema(schema, path):
        if "$ref" in schema:
            schema = root_schema["$defs"][schema["$ref"].rpartition("/")[2]]
        if schema.get("title") == CalibrationSummary.__name__:  # The value is the report of any registered method.
            for config_type in METHOD_CONFIGS.values():
                report_type = inspect.signature(config_type.load_handler()).return_annotation
                yield from list_json_keys(report_type, path).splitlines()
            return
        if schema.get("title") == TaskMetrics.__name__:
            for task_type in TASK_TYPES.values():
                yield from list_json_keys(task_type.metrics_type, path).splitlines()
            return
        children = [
            *((child, path) for child in schema.get("anyOf", [])),
            *((child, f"{path}.{key}") for key, child in schema.get("properties", {}).items()),
            *((child, f"{path}[{index}]") for index, child in enumerate(schema.get("prefixItems", []))),
            *(
                (schema[keyword], path + suffix)
                for keyword, suffix in (("items", "[]"), ("additionalProperties", ".*"))
                if isinstance(schema.get(keyword), dict)
            ),
        ]
        for child, child_path in children:
            yield from walk_schema(child, child_path)
        if not children:
            yield f"{path}: {schema.get('enum', schema.get('const', schema.get('type', 'any')))}"

    return "\n".join(sorted(set(walk_schema(root_schema, root_path))))


def list_keywords(function):
    """Return the parameters of `function`, with the keywords of `**options` listed individually."""
    lines = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind == parameter.VAR_KEYWORD:
            is_recipe = parameter.annotation is Any
            keys = (
                {*RECIPE_OPTION_NAMES, "recipe"} if is_recipe else get_args(parameter.annotation)[0].__optional_keys__
            )
            lines += sorted(f"**{key}" for key in keys)
        else:
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            lines.append(f"{'*' * (parameter.kind == parameter.KEYWORD_ONLY)}{name}{default}")
    return "\n".join(lines)


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_text_is_unchanged(snapshot, monkeypatch, command):
    # Click caches the option from the first context, which in another test may lack the parent's `-h`.
    monkeypatch.setattr(main.commands.get(command, main), "_help_option", None)
    result = CliRunner().invoke(main, [*command.split(), "--help"], prog_name="camoquant", terminal_width=110)
    assert result.output == snapshot


@pytest.mark.parametrize("command", main.commands.values(), ids=main.commands)
def test_every_parameter_has_a_description(command):
    for parameter in command.get_params(click.Context(command)):
        assert (parameter.help or "").partition("[default")[0].strip(), parameter.name


@pytest.mark.parametrize("command", COMMANDS)
def test_python_keywords_are_unchanged(snapshot, command):
    assert list_keywords(getattr(camoquant, command)) == snapshot


@pytest.mark.parametrize("command", COMMANDS)
def test_json_output_keys_are_unchanged(snapshot, command):
    function = inspect.unwrap(getattr(camoquant, command))
    assert list_json_keys(inspect.signature(function).return_annotation) == snapshot


@pytest.mark.parametrize(
    "record_type", [Manifest, OnnxInfo, EngineInfo, ResultMetadata], ids=["directory", "onnx", "engine", "report"]
)
def test_stored_keys_are_unchanged(snapshot, record_type):
    assert list_json_keys(record_type) == snapshot


def test_onnx_op_types_operands_and_attributes_are_unchanged(snapshot):
    lines = [
        f"{name}({', '.join(op.operand_names)}; {', '.join(op.attribute_names)})"
        for name, op in sorted(OP_SCHEMAS.items())
    ]
    assert "\n".join(lines) == snapshot


def test_stored_graph_operator_names_are_unchanged(snapshot):
    assert "\n".join(sorted(OPERATOR_NAMES.values())) == snapshot
