"""The function body of BalancedQuantize. It performs the float32 operations of ir/ops/balanced.py in the same order."""

from onnxscript import FLOAT, INT8
from onnxscript import opset20 as op

from camoquant.compiler.onnx.bodies.opset import define_function_body
from camoquant.compiler.onnx.bodies.token_groups import (
    build_quantizer_outputs,
    compute_group_multipliers,
    compute_shared_scale,
    split_into_groups,
)
from camoquant.ir.ops.balanced import build_hadamard_matrix
from camoquant.ir.schemas.constants import BALANCED_GROUP_SIZE, MAX_CODE

HADAMARD_VALUES = build_hadamard_matrix(BALANCED_GROUP_SIZE).flatten().tolist()
HADAMARD_SHAPE = [BALANCED_GROUP_SIZE, BALANCED_GROUP_SIZE]
MAX_CODE_FLOAT = float(MAX_CODE)


@define_function_body
def BalancedQuantize(
    x: FLOAT, balance: FLOAT, channels: int, bits: int, rotation: int, is_unsigned: int, scope: int, reach: float
) -> tuple[INT8, FLOAT, FLOAT]:
    """Compute `ir.ops.balanced.balanced_quantize` without packing, and also return the multipliers."""
    quant_max = op.Min(op.Round(op.Pow(2.0, op.Cast(bits, to=FLOAT.dtype))) - 1.0, MAX_CODE_FLOAT)
    max_multiplier = op.Floor(MAX_CODE_FLOAT / quant_max)
    level_stride = op.Where(op.Or(is_unsigned > 0, bits == 8), 1.0, 2.0)
    quant_min = op.Where(is_unsigned > 0, 0.0, -quant_max)

    smoothed_input = (op.Cast(x, to=FLOAT.dtype) - op.Gather(balance, 0)) * op.Gather(balance, 1)
    rotation_size = op.Reshape(rotation, [1])
    hadamard_matrix = op.Slice(
        op.Reshape(HADAMARD_VALUES, HADAMARD_SHAPE), [0, 0], op.Concat(rotation_size, rotation_size, axis=0), [0, 1]
    )
    rotated_input = op.MatMul(op.Reshape(smoothed_input, op.Concat([0, -1], rotation_size, axis=0)), hadamard_matrix)
    values, valid_count = split_into_groups(rotated_input, channels, op.Constant(value_int=BALANCED_GROUP_SIZE))

    radius = op.ReduceMax(op.Abs(values), [3]) * reach
    scale = compute_shared_scale(radius, quant_max * max_multiplier, scope, op.Constant(value_float=0.0))
    multiplier = compute_group_multipliers(radius, scale, quant_max, max_multiplier)
    unrounded_levels = values * op.Reciprocal(level_stride * multiplier * scale) - quant_min / level_stride
    levels = op.Clip(op.Round(unrounded_levels), 0.0, (quant_max - quant_min) / level_stride)
    valid_mask = op.Cast(op.Range(0, BALANCED_GROUP_SIZE, 1) < valid_count, to=FLOAT.dtype)
    codes, row_scale = build_quantizer_outputs(
        (levels * level_stride + quant_min) * (multiplier * valid_mask), scale, x, channels
    )
    return codes, row_scale, multiplier
