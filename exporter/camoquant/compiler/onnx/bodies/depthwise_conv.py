"""The function body of DepthwiseConv."""

from collections.abc import Sequence

from onnxscript import FLOAT
from onnxscript import opset20 as op

from camoquant.compiler.onnx.bodies.opset import define_function_body


@define_function_body
def DepthwiseConv(
    x: FLOAT,
    taps: FLOAT,
    maps: int,
    kernel_shape: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
) -> FLOAT:
    """Compute `ir.ops.depthwise_conv.depthwise_conv`, with the same parameters.

    TensorRT silently ignores Conv strides and dilations that are attribute references. So each phase of the dilation
    becomes a separate image, and a slice applies the strides.
    """
    leading_pads, trailing_pads = op.Split(pads, num_outputs=2)
    padded_size = op.Shape(x, start=1, end=3) + leading_pads + trailing_pads
    phase_size = (padded_size + dilations - 1) / dilations
    aligned_pads = trailing_pads + phase_size * dilations - padded_size
    padded_input = op.Pad(op.Cast(x, to=FLOAT.dtype), op.Concat([0], leading_pads, [0, 0], aligned_pads, [0], axis=0))
    phase_height, phase_width = op.Split(phase_size, num_outputs=2)
    row_dilation, column_dilation = op.Split(dilations, num_outputs=2)
    channel_count = op.Shape(taps, start=1)
    split_shape = op.Concat([0], phase_height, row_dilation, phase_width, column_dilation, channel_count, axis=0)
    phases = op.Transpose(op.Reshape(padded_input, split_shape), perm=[0, 2, 4, 5, 1, 3])
    kernel = op.Reshape(
        op.Transpose(op.Slice(taps, [0], [-1], [0]), perm=[1, 0]), op.Concat([0, 1], kernel_shape, axis=0)
    )
    phase_outputs = op.Conv(op.Reshape(phases, op.Concat([-1], channel_count, phase_size, axis=0)), kernel, group=maps)
    phase_output_size = phase_size - kernel_shape + 1
    interleaved_outputs = op.Transpose(
        op.Reshape(phase_outputs, op.Concat([-1], dilations, channel_count, phase_output_size, axis=0)),
        perm=[0, 4, 1, 5, 2, 3],
    )
    outputs = op.Reshape(interleaved_outputs, op.Concat([0], phase_output_size * dilations, channel_count, axis=0))
    valid_size = padded_size + dilations - dilations * kernel_shape
    return op.Slice(outputs, [0, 0], valid_size, [1, 2], strides) + op.Slice(taps, [-1], op.Shape(taps, end=1), [0])
