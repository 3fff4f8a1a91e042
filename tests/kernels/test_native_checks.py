"""Tests that a failed native check names the operator, the attribute or operand, and its value."""

import pytest
import torch

from camoquant.backends.torch.kernels import KernelCall
from camoquant.ir.ops.fused_op import FusedOp
from camoquant.ir.schemas.attributes import Choice, Float, FloatList, Integer, IntegerList
from camoquant.ir.schemas.op_schema import CheckLevel
from camoquant.ir.schemas.registry import OP_SCHEMAS
from camoquant.ir.schemas.validation import find_violation
from support.fused_op_cases import FUSED_OP_NAMES, generate_fused_op_case

BALANCED_ATTRIBUTES = {"channels": 192, "bits": 2, "rotation": 32, "is_unsigned": 0, "scope": 0, "reach": 1.0}


def get_error_message(kernels, fused_op, operands, attributes):
    """Return the message with which `kernels` rejects a call."""
    with pytest.raises((ValueError, RuntimeError)) as error:
        kernels.run_fused_op(fused_op, operands, attributes)
    return str(error.value)


def list_invalid_values(domain):
    """Return values of the right type that lie just outside `domain`."""
    match domain:
        case Choice(values):
            return [min(values) - 1, max(values) + 1]
        case Integer(minimum, maximum):
            return [minimum - 1, maximum + 1]
        case IntegerList(length, minimum, maximum):
            return [[minimum] * (length - 1) + [value] for value in (minimum - 1, maximum + 1)]
        case FloatList(length):
            return [[0.5] * (length - 1) + [float("inf")]]
        case Float(minimum, _, exclusive_minimum):
            return [float("inf"), *(bound - 0.5 for bound in (minimum, exclusive_minimum) if bound is not None)]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"rotation": 3}, "rotation=3 must be a power of two that divides channels=192"),
        ({"bits": 9}, "bits=9 must be an integer from 1 to 8"),
        ({"reach": -0.5}, "reach=-0.5 must be a finite number that is above 0"),
        ({"reach": 1}, "the attribute reach must have the type float32"),
        ({"bits": [2, 2]}, "the attribute bits has 2 values, but must have 1"),
        ({"channels": 96}, "x has shape [4, 192], but must have shape [4, 96] for channels=96"),
        ({"balance": torch.ones(3, 192)}, "balance has shape [3, 192], but must have shape [2, 192] for channels=192"),
        ({"balance": torch.ones(192)}, "balance has rank 1, but must have rank 2"),
        ({"balance": torch.ones(2, 192).half()}, "balance has the type float16, but expected float32"),
    ],
)
def test_error_names_the_operator_and_the_value(kernels, copy_to_device, changes, expected):
    attributes = BALANCED_ATTRIBUTES | changes
    operands = [copy_to_device(torch.ones(4, 192)), copy_to_device(attributes.pop("balance", torch.ones(2, 192)))]
    message = get_error_message(kernels, FusedOp.from_op_type("BalancedQuantize"), operands, attributes)
    assert message == f"BalancedQuantize: {expected}."


@pytest.mark.parametrize("op", OP_SCHEMAS.values(), ids=list(OP_SCHEMAS))
def test_native_and_python_checks_give_the_same_message(kernels, copy_to_device, op):
    fused_op, operands, attributes = generate_fused_op_case(
        next(name for name in FUSED_OP_NAMES if op.name in name.split("_"))
    )
    operands = list(map(copy_to_device, operands))
    shapes = {name: operand.shape for name, operand in zip(fused_op.operand_names, operands, strict=True)}
    for attribute in op.attributes:
        for value in list_invalid_values(attribute.domain):
            invalid_attributes = attributes | {attribute.name: value}
            message = get_error_message(kernels, fused_op, operands, invalid_attributes)
            assert f"{attribute.name}={value} must be" in message
            assert message == find_violation(fused_op, invalid_attributes, shapes, CheckLevel.KERNELS)


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        (
            "Norm_TokenGroupQuantize_LowBitGemm",
            {"scope": 1},
            "Norm_TokenGroupQuantize_LowBitGemm: scope=1, a scale per image, is not supported in this fusion.",
        ),
    ],
)
def test_cuda_limit_does_not_apply_to_the_cpu_library(kernels, copy_to_device, backend, name, changes, expected):
    fused_op, operands, attributes = generate_fused_op_case(name, token_group_options={})
    case = fused_op, list(map(copy_to_device, operands)), attributes | changes
    if backend in ("cuda", "emulator"):
        assert get_error_message(kernels, *case) == expected
    else:
        assert kernels.run_fused_op(*case).isfinite().all()


def test_error_in_a_fused_op_names_the_failing_op(kernels, copy_to_device):
    fused_op, operands, attributes = generate_fused_op_case("LowBitGemm_Add", feature_map_shape=(1, 2, 3))
    operands[-1] = operands[-1][:, 1:].contiguous()
    message = get_error_message(kernels, fused_op, list(map(copy_to_device, operands)), attributes)
    assert message.startswith("Add in LowBitGemm_Add: residual has shape [1, 1, 3, ")


def test_unknown_sequence_and_tactic_are_named(kernels, copy_to_device):
    assert get_error_message(kernels, FusedOp.from_op_type("Relu_Norm"), [], {}).startswith("Relu_Norm: no kernel")
    fused_op, operands, attributes = generate_fused_op_case("Norm")
    with pytest.raises(RuntimeError, match=r"^Norm: tactic=99 must be from 0 to \d+\.$"):
        KernelCall(kernels, fused_op, list(map(copy_to_device, operands)), attributes).enqueue_kernels(99)
