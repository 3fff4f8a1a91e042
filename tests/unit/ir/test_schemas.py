"""Tests that the schemas agree with the PyTorch definitions and the generated files, and need no torch."""

import inspect
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree as pytree

from camoquant.ir.ops import get_torch_operator
from camoquant.ir.ops.definition import allocate_outputs
from camoquant.ir.schemas.fused_schema import FusedSchema
from camoquant.ir.schemas.op_schema import CheckLevel
from camoquant.ir.schemas.registry import OP_SCHEMAS, QUANTIZER_SCHEMAS
from camoquant.ir.schemas.validation import find_violation
from support.fused_op_cases import FUSED_OP_NAMES, generate_fused_op_case, get_supported_dtypes

REPOSITORY_ROOT = Path(__file__).parents[3]


def run_generator(*arguments):
    """Run tools/generate_from_schemas.py with `arguments`. Its standard error also lists every imported module."""
    command = [sys.executable, "-X", "importtime", REPOSITORY_ROOT / "tools/generate_from_schemas.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_generated_files_are_current_and_need_no_torch():
    result = run_generator("--check")
    assert result.returncode == 0, result.stderr.splitlines()[-1]
    imported_modules = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "camoquant.ir.schemas.validation" in imported_modules and "torch" not in imported_modules


def test_stale_generated_file_is_named(tmp_path):
    for name in ("plugins", "docs/reference"):
        shutil.copytree(REPOSITORY_ROOT / name, tmp_path / name)
    path = tmp_path / "plugins/nodes/generated/op_checks.h"
    path.write_text(path.read_text().replace("bits <= 8", "bits <= 9"))
    result = run_generator("--check", "--root", tmp_path)
    assert result.returncode == 1 and "Stale: plugins/nodes/generated/op_checks.h." in result.stderr


@pytest.mark.parametrize("op", OP_SCHEMAS.values(), ids=list(OP_SCHEMAS))
def test_definition_has_the_parameters_of_its_schema(op):
    function = get_torch_operator(op.name)
    if op.torch_name:
        actual = [
            (parameter.name, parameter.kwarg_only, parameter.default_value) for parameter in function._schema.arguments
        ]
    else:
        actual = [
            (
                parameter.name,
                parameter.kind == parameter.KEYWORD_ONLY,
                None if parameter.default is parameter.empty else parameter.default,
            )
            for parameter in inspect.signature(function).parameters.values()
        ]
    assert actual == [
        *((name, False, None) for name in op.operand_names),
        *((attribute.name, True, attribute.default) for attribute in op.attributes),
    ]


@pytest.mark.parametrize("op", QUANTIZER_SCHEMAS, ids=lambda op: op.name)
def test_quantizer_has_the_attributes_that_generic_code_reads(op):
    attribute_names = {attribute.name for attribute in (*op.attributes, *op.implied_attributes)}
    assert attribute_names >= {"channels", "scope", "group", "max_multiplier"}


@pytest.mark.parametrize("name", FUSED_OP_NAMES)
def test_inferred_outputs_match_the_definition(name):
    fused_op, operands, attributes = generate_fused_op_case(name, get_supported_dtypes(name)[-1], seed=9)
    actual = allocate_outputs(fused_op, operands, attributes, lambda shape, dtype: torch.empty(shape, dtype=dtype))
    expected = fused_op(*operands, **attributes)
    for actual_output, expected_output in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        assert (actual_output.shape, actual_output.dtype) == (expected_output.shape, expected_output.dtype)


def test_kernel_limit_applies_only_at_its_level_and_to_static_dimensions():
    schema, attributes = FusedSchema.from_op_type("Norm"), {"epsilon": 1e-5}
    assert find_violation(schema, attributes, {"x": [None, 1288]}, CheckLevel.KERNELS) is None
    assert find_violation(schema, attributes, {"x": [4, None]}, CheckLevel.CUDA) is None
    assert (
        find_violation(schema, attributes, {"x": [None, 1288]}, CheckLevel.CUDA)
        == "Norm: x has 1288 channels, which must be at most 1280."
    )
