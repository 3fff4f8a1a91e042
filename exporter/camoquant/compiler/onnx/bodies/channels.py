"""The function body of ChannelQuantize."""

from onnxscript import FLOAT, INT8, INT64
from onnxscript import opset20 as op

from camoquant.compiler.onnx.bodies.opset import define_function_body, pad_channel_count


@define_function_body
def compute_static_codes(values: FLOAT, parameter_table: FLOAT, channel_count: INT64) -> INT8:
    """Quantize with static parameters, and return int8 codes with the channels padded to `CODE_ALIGNMENT`.

    Args:
        values: Shape [..., channel_count].
        parameter_table: The rows of `QuantizationParameters`, each broadcastable to `values`.
        channel_count: The channel count without padding.
    """
    unrounded_levels = (values - op.Gather(parameter_table, 0)) * op.Gather(parameter_table, 1)
    codes = op.Min(op.Relu(op.Round(unrounded_levels)), op.Gather(parameter_table, 2)) * op.Gather(
        parameter_table, 3
    ) + op.Gather(parameter_table, 4)
    padded_channel_count = pad_channel_count(channel_count)
    rows = op.Reshape(codes, op.Concat([0, -1], op.Reshape(channel_count, [1]), axis=0))
    padded_rows = op.Pad(rows, op.Concat([0, 0, 0, 0, 0], padded_channel_count - channel_count, axis=0))
    return op.Cast(
        op.Reshape(padded_rows, op.Concat(op.Shape(values, end=-1), padded_channel_count, axis=0)), to=INT8.dtype
    )


@define_function_body
def broadcast_row_scale(scale: FLOAT, values: FLOAT) -> FLOAT:
    """Broadcast `scale` to the shape of `values`, with a last axis of size 1."""
    return op.Expand(scale, op.Concat(op.Shape(values, end=-1), [1], axis=0))


@define_function_body
def ChannelQuantize(x: FLOAT, levels: FLOAT, channels: int) -> tuple[INT8, FLOAT]:
    """Compute `ir.ops.channels.channel_quantize`, with the same parameters."""
    values = op.Cast(x, to=FLOAT.dtype)
    return compute_static_codes(values, levels, channels), broadcast_row_scale(op.Constant(value_floats=[1.0]), values)
