"""Comparators that check one output tensor of a runtime against the simulation's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from camoquant.ir.ops.definition import get_definition
from camoquant.ir.ops.fused_op import FusedOp, OpExecution
from camoquant.ir.ops.low_bit_matmul import unpack_centered_weights
from camoquant.ir.ops.packed_codes import unpack_codes
from camoquant.ir.ops.rounding_ties import FLOAT32_TOLERANCE, TieTolerance
from camoquant.ir.schemas.code_packing import find_packing_attribute_names
from camoquant.ir.schemas.op_schema import OpKind
from camoquant.ir.schemas.operators.float_ops import ADD, DEPTHWISE
from camoquant.ir.schemas.operators.output_quantizers import remove_output_prefix
from camoquant.validation.parity.tolerances import MIN_IDENTICAL_OUTPUT_CODE_FRACTION, TOLERANCES, Tolerances

CHUNK_ELEMENT_COUNT = 2**20
"""Limits the float64 copies of a large tensor, such as the logits of many classes."""


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check. It is truthy if `value` is at most `limit`."""

    measure: str
    """A description of the measured quantity."""
    value: float
    """The measured value. NaN fails the check."""
    limit: float
    """The maximum value that passes."""

    def __bool__(self) -> bool:
        return bool(self.value <= self.limit)  # False for NaN.

    def __str__(self) -> str:
        return f"{self.measure} {self.value:.3g} (limit {self.limit:.3g})"


TensorComparator = Callable[[Tensor, Tensor], CheckResult]
"""Takes the runtime's tensor and then the simulation's."""


def create_comparators(
    fused_op: FusedOp, operands: Sequence[Tensor], attributes: Mapping[str, Any], tolerances: Tolerances
) -> list[TensorComparator]:
    """Return one comparator for each output of a fused op. Bounds are computed on demand, to save memory.

    Args:
        fused_op: The op whose outputs are compared.
        operands: The inputs that both the runtime and the simulation receive.
        attributes: The node's attributes.
        tolerances: The tolerances of the model's precision.
    """

    def execute_ops() -> list[OpExecution]:
        return list(fused_op.execute_ops(operands, attributes))

    def decode_codes(stored_codes: Tensor) -> Tensor:
        names, values = find_packing_attribute_names(fused_op.ops[-1]), fused_op.apply_defaults(attributes)
        return unpack_codes(stored_codes, values[names.channels], values[names.packing]) if names else stored_codes

    if fused_op.has_quantized_output:
        is_output_quantizer = fused_op.has_kind(OpKind.OUTPUT_QUANTIZER)
        return [
            lambda actual, expected: compare_codes(
                decode_codes(actual),
                decode_codes(expected),
                lambda: _compute_tie_tolerance(execute_ops()).codes,
                MIN_IDENTICAL_OUTPUT_CODE_FRACTION if is_output_quantizer else tolerances.min_identical_code_fraction,
            ),
            lambda actual, expected: compare_scales(
                actual, expected, lambda: _compute_tie_tolerance(execute_ops()).scale
            ),
        ]
    if fused_op.has_kind(OpKind.ATTENTION):
        return [partial(compare_attention_outputs, tolerances=tolerances)]
    if fused_op.has_kind(OpKind.OUTPUT_MATMUL):
        return [lambda actual, expected: compare_chained_matmuls(actual, expected, execute_ops(), tolerances)]
    return [
        lambda actual, expected: compare_elementwise(
            actual, expected, _compute_output_tolerance(execute_ops(), tolerances)
        )
    ]


def compare_codes(
    actual: Tensor, expected: Tensor, compute_tolerance: Callable[[], Tensor], min_identical_fraction: float
) -> CheckResult:
    """Check that few codes differ, and that each difference is a rounding tie.

    Args:
        actual: The runtime's codes.
        expected: The simulation's codes.
        compute_tolerance: Returns the maximum difference of each code. Called only if a code differs.
        min_identical_fraction: The minimum fraction of codes that must be equal.
    """
    difference = (actual.float() - expected.float()).abs()
    mismatch_fraction = (difference > 0).float().mean().item()
    if mismatch_fraction and (non_tie_count := int((~(difference <= compute_tolerance())).sum())):
        return CheckResult(measure="differing codes that are not rounding ties", value=non_tie_count, limit=0)
    return CheckResult(
        measure="fraction of codes that differ", value=mismatch_fraction, limit=1 - min_identical_fraction
    )


def compare_scales(actual: Tensor, expected: Tensor, compute_tolerance: Callable[[], Tensor | float]) -> CheckResult:
    """Check the maximum relative error of a quantizer's scales.

    Args:
        actual: The runtime's scales.
        expected: The simulation's scales.
        compute_tolerance: Returns each scale's additional relative tolerance. Called only if an error exceeds
            `FLOAT32_TOLERANCE`.
    """
    relative_errors = (actual / expected - 1).abs()
    if relative_errors.max() > FLOAT32_TOLERANCE:
        relative_errors -= compute_tolerance()
    return CheckResult(measure="relative error of a scale", value=relative_errors.max().item(), limit=FLOAT32_TOLERANCE)


def compare_elementwise(actual: Tensor, expected: Tensor, tolerance: Tensor) -> CheckResult:
    """Check each element's absolute error against its tolerance.

    Args:
        actual: The runtime's tensor.
        expected: The simulation's tensor.
        tolerance: The positive maximum absolute error, broadcastable to `expected`.
    """
    max_error_ratio = ((actual.double() - expected).abs() / tolerance).max().item()
    return CheckResult(measure="error of the result, in tolerances", value=max_error_ratio, limit=1)


def compare_chained_matmuls(
    actual: Tensor, expected: Tensor, executions: Sequence[OpExecution], tolerances: Tolerances
) -> CheckResult:
    """Check the result of a node with two quantized matmuls.

    The bound for all possible ties of two quantizers is loose, and few of them occur. The median row must therefore
    also meet the last matmul's own tolerance, which admits no differing code.

    Args:
        actual: The runtime's output, with channels on the last axis.
        expected: The simulation's output.
        executions: The simulation's ops, of which the last is the second matmul.
        tolerances: The tolerances of the model's precision.
    """
    if not (result := compare_elementwise(actual, expected, _compute_output_tolerance(executions, tolerances))):
        return result
    error_ratios = (actual.double() - expected).abs() / _compute_output_tolerance(executions[-1:], tolerances)
    return CheckResult(
        measure="error of the median row, in tolerances", value=error_ratios.amax(-1).median().item(), limit=1
    )


def compare_attention_outputs(actual: Tensor, expected: Tensor, tolerances: Tolerances) -> CheckResult:
    """Check an attention output with a bound per token, so that averaging cannot mask a few incorrect tokens.

    Args:
        actual: The runtime's output, with channels on the last axis.
        expected: The simulation's output.
        tolerances: The tolerances of the model's precision.
    """
    mean_square = expected.double().square().mean(-1, keepdim=True)
    tolerance = (
        tolerances.float_subgraph_rtol * (mean_square + mean_square.mean(1, keepdim=True)).sqrt()
        + tolerances.underflow_atol
    )
    return compare_elementwise(actual, expected, tolerance + torch.finfo().tiny)


def compare_float_subgraph_outputs(actual: Tensor, expected: Tensor, tolerances: Tolerances) -> CheckResult:
    """Check the error of a float subgraph's output, relative to the norm of the expected tensor.

    Args:
        actual: The runtime's output.
        expected: The simulation's output.
        tolerances: The tolerances of the model's precision.
    """
    chunk_pairs = zip(*(tensor.flatten().split(CHUNK_ELEMENT_COUNT) for tensor in (actual, expected)), strict=True)
    chunk_norms = [
        torch.stack([(actual_chunk - expected_chunk.double()).norm(), expected_chunk.double().norm()])
        for actual_chunk, expected_chunk in chunk_pairs
    ]
    error_norm, expected_norm = torch.stack(chunk_norms).norm(dim=0)
    relative_error = error_norm / expected_norm.clamp(min=torch.finfo().tiny)
    return CheckResult(
        measure="relative error of the preceding float subgraph",
        value=relative_error.item(),
        limit=tolerances.float_subgraph_rtol,
    )


def _compute_term_magnitudes(executions: Sequence[OpExecution]) -> Tensor:
    """Return the magnitude of the terms summed into each element of the float result of `executions`."""
    magnitude = executions[0].operands[0].float().abs()
    for op, operands, attributes, _ in executions:
        magnitude = get_definition(op).propagate_magnitudes(magnitude, *operands, **attributes)
    return magnitude


def _compute_tie_tolerance(executions: Sequence[OpExecution]) -> TieTolerance:
    """Return the tie tolerance of the last of `executions`, which must be a quantizer."""
    *preceding_executions, (quantizer_op, operands, attributes, _) = executions
    if quantizer_op.kind == OpKind.OUTPUT_QUANTIZER:
        is_rounded = any(execution.operands[0].dtype == torch.float16 for execution in executions[1:])
        input_tolerances = TOLERANCES["fp16" if is_rounded else "fp32"]
        input_error = _compute_output_tolerance(preceding_executions, input_tolerances).float()
    elif preceding_executions:
        input_error = FLOAT32_TOLERANCE * _compute_term_magnitudes(preceding_executions)
    else:
        input_error = torch.zeros_like(operands[0], dtype=torch.float32)
    compute_tie_tolerance = get_definition(quantizer_op).compute_tie_tolerance
    assert compute_tie_tolerance is not None
    return compute_tie_tolerance(*operands, error=input_error, **attributes)


def _compute_output_tolerance(executions: Sequence[OpExecution], tolerances: Tolerances) -> Tensor:
    """Return the maximum absolute error of each element of the float result of `executions`."""
    min_tolerance = tolerances.underflow_atol + torch.finfo().tiny
    matmul_kinds = (OpKind.MATMUL, OpKind.OUTPUT_MATMUL)
    matmul_index = max(
        (index for index, execution in enumerate(executions) if execution.op.kind in matmul_kinds), default=None
    )
    if matmul_index is None:
        return (
            tolerances.matmul_rtol * executions[-1].result.abs()
            + FLOAT32_TOLERANCE * _compute_term_magnitudes(executions)
            + min_tolerance
        )
    matmul = executions[matmul_index]
    _, row_scale, weights, zero_point, col_scale, bias, *_ = matmul.operands
    scaled_accumulators = (matmul.result - bias).double()
    # The bias and the residual can cancel the accumulators, so each magnitude is counted separately.
    residual_magnitude = sum(execution.operands[1].abs() for execution in executions if execution.op is ADD)
    tolerance = tolerances.matmul_rtol * (matmul.result.abs() + bias.abs() + residual_magnitude)
    # This term covers runtimes that accumulate in float32.
    reduction_dims = get_definition(matmul.op).accumulation_axes
    tolerance = tolerance + FLOAT32_TOLERANCE * scaled_accumulators.square().mean(reduction_dims, keepdim=True).sqrt()
    if matmul_index:
        # A fused quantizer's codes are not observable, so add each tie's maximum effect. Most rows have no ties.
        tie_tolerance = _compute_tie_tolerance(executions[:matmul_index])
        matmul_attributes = remove_output_prefix(matmul.attributes)
        channel_count = matmul_attributes["channels"]
        centered_weights = unpack_centered_weights(weights, zero_point, 1, channel_count, matmul_attributes["spacing"])[
            :, 0
        ].float()
        tolerance += (
            tie_tolerance.codes[..., :channel_count] @ centered_weights.abs().T * row_scale * col_scale.abs()
            + tie_tolerance.scale * scaled_accumulators.abs()
        )
    for op, operands, attributes, _ in executions[matmul_index + 1 :]:
        definition = get_definition(op)
        magnitude = definition.propagate_magnitudes(tolerance / tolerances.matmul_rtol, *operands, **attributes)
        tolerance = tolerances.matmul_rtol * definition.max_slope * magnitude
    if executions[-1].op is DEPTHWISE:  # Both its input and its result are rounded.
        tolerance = tolerance + tolerances.matmul_rtol * executions[-1].result.abs()
    return tolerance + min_tolerance
