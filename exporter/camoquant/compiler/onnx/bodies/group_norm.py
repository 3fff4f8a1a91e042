"""The function body of GroupNorm."""

from onnxscript import FLOAT
from onnxscript import opset20 as op

from camoquant.compiler.onnx.bodies.opset import define_function_body


@define_function_body
def compute_group_means(values: FLOAT) -> FLOAT:
    """Average `values`, [batch, height, width, groups, group size], one axis at a time to keep each sum short."""
    return op.ReduceMean(op.ReduceMean(op.ReduceMean(values, [1]), [2]), [4])


@define_function_body
def GroupNorm(x: FLOAT, norm: FLOAT, groups: int, epsilon: float) -> FLOAT:
    """Compute `ir.ops.group_norm.group_norm`, with the same parameters."""
    values = op.Reshape(op.Cast(x, to=FLOAT.dtype), op.Concat([0, 0, 0], op.Reshape(groups, [1]), [-1], axis=0))
    centered_values = values - compute_group_means(values)
    standard_deviation = op.Sqrt(compute_group_means(centered_values * centered_values) + epsilon)
    return op.Reshape(centered_values / standard_deviation, [0, 0, 0, -1]) * op.Gather(norm, 0) + op.Gather(norm, 1)
