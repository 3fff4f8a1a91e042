"""The function bodies of the ops in ir/ops/float_ops.py, which documents their operands and attributes."""

from collections.abc import Sequence

from onnxscript import FLOAT
from onnxscript import opset20 as op

from camoquant.compiler.onnx.bodies.opset import define_function_body


@define_function_body
def Norm(x: FLOAT, norm: FLOAT, epsilon: float) -> FLOAT:
    """Compute `ir.ops.float_ops.norm`, with the same parameters."""
    values = op.Cast(x, to=FLOAT.dtype)
    centered_values = values - op.ReduceMean(values, [-1])
    standard_deviation = op.Sqrt(op.ReduceMean(centered_values * centered_values, [-1]) + epsilon)
    return centered_values / standard_deviation * op.Gather(norm, 0) + op.Gather(norm, 1)


@define_function_body
def Patches(x: FLOAT, patch: Sequence[int]) -> FLOAT:
    """Flatten each patch of the feature map `x` into one token. `patch` is (height, width)."""
    patch_height, patch_width = op.Split(patch, num_outputs=2)
    row_count, column_count = op.Split(op.Shape(x, start=1, end=3) / patch, num_outputs=2)
    patch_row_size = patch_width * op.Shape(x, start=3)
    patch_rows = op.Transpose(
        op.Reshape(x, op.Concat([0], row_count, patch_height, column_count, patch_row_size, axis=0)),
        perm=[0, 1, 3, 2, 4],
    )
    return op.Reshape(patch_rows, op.Concat([0, 0, 0], patch_height * patch_row_size, axis=0))


@define_function_body
def Depthwise(x: FLOAT, taps: FLOAT, maps: int) -> FLOAT:
    """Compute `ir.ops.float_ops.depthwise`, with the same parameters."""
    kernel = op.Reshape(op.Transpose(op.Slice(taps, [0], [9], [0]), perm=[1, 0]), [0, 1, 3, 3])
    channels_first_input = op.Transpose(op.Cast(x, to=FLOAT.dtype), perm=[0, 3, 1, 2])
    conv_output = op.Conv(channels_first_input, kernel, group=maps, kernel_shape=[3, 3], pads=[1, 1, 1, 1])
    return op.Transpose(conv_output, perm=[0, 2, 3, 1]) + op.Gather(taps, 9)


@define_function_body
def Bilinear(x: FLOAT, size: Sequence[int]) -> FLOAT:
    """Resize the feature map `x` bilinearly to `size`, which is (height, width)."""
    channels_first_input = op.Transpose(op.Cast(x, to=FLOAT.dtype), perm=[0, 3, 1, 2])
    resized_feature_map = op.Resize(
        channels_first_input, None, None, op.Concat(op.Shape(channels_first_input, end=2), size, axis=0), mode="linear"
    )
    return op.Transpose(resized_feature_map, perm=[0, 2, 3, 1])


@define_function_body
def Add(x: FLOAT, residual: FLOAT) -> FLOAT:
    """Add `residual` to `x` in float32."""
    return x + op.Cast(residual, to=FLOAT.dtype)


@define_function_body
def Relu(x: FLOAT) -> FLOAT:
    """Apply ReLU to `x`."""
    return op.Relu(x)


@define_function_body
def Gelu(x: FLOAT) -> FLOAT:
    """Apply the exact (erf) GELU to `x`."""
    return op.Gelu(x)


@define_function_body
def GeluGate(x: FLOAT) -> FLOAT:
    """Multiply the GELU of the first half of the channels of `x` by the second half."""
    gate, values = op.Split(x, axis=3, num_outputs=2)
    return op.Gelu(gate) * values
