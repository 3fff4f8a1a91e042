"""Geometries of the depthwise, pooling, resizing and GroupNorm ops that the generated cases do not cover."""

import math

from camoquant.ir.ops.fused_op import FusedOp
from support.cases import create_conv_attributes, generate_edge_case_activations
from support.fused_op_cases import TABLE_GENERATORS, generate_fused_op_case


def create_mean_attributes(kernel_shape, strides, pads, counted_pads):
    return {"kernel_shape": kernel_shape, "strides": strides, "pads": pads, "counted_pads": counted_pads}


def create_interpolate_attributes(size, row_step, column_step, align_corners):
    return {"size": size, "row_step": row_step, "column_step": column_step, "align_corners": align_corners}


SPATIAL_CASES = {
    "7x7 filter with a norm": (
        "DepthwiseConv_Norm_TokenGroupQuantize",
        (2, 9, 10, 96),
        create_conv_attributes((7, 7), pads=(3, 3, 3, 3)),
    ),
    "7x7 filter on one pixel": ("DepthwiseConv", (3, 1, 1, 8), create_conv_attributes((7, 7), pads=(3, 3, 3, 3))),
    "5x5 filter on long rows": (
        "DepthwiseConv_Relu",
        (1, 6, 75, 40),
        create_conv_attributes((5, 5), pads=(2, 2, 2, 2)),
    ),
    "5x5 filter with stride 2": (
        "DepthwiseConv_Gelu_BalancedQuantize",
        (2, 11, 14, 72),
        create_conv_attributes((5, 5), (2, 2), (1, 1, 2, 2)),
    ),
    "dilated filter": ("DepthwiseConv", (2, 12, 9, 24), create_conv_attributes((5, 5), (1, 1), (4, 4, 4, 4), (2, 2))),
    "strided and dilated filter": (
        "DepthwiseConv_Norm_ChannelQuantize",
        (1, 13, 110, 24),
        create_conv_attributes((2, 4), (2, 3), (0, 5, 1, 0), (3, 2)),
    ),
    "1x11 filter": ("DepthwiseConv", (2, 3, 13, 16), create_conv_attributes((1, 11), pads=(0, 5, 0, 5))),
    "11x1 filter": ("DepthwiseConv", (2, 13, 3, 16), create_conv_attributes((11, 1), pads=(5, 0, 5, 0))),
    "filter on the maximum channel count": (
        "DepthwiseConv_TokenGroupQuantize",
        (1, 2, 5, 6144),
        create_conv_attributes((1, 3), pads=(0, 1, 0, 1)),
    ),
    "3x3 filter on partial rows": ("Depthwise_GeluGate", (1, 3, 37, 1040), {}),
    "3x3 filter on one column": ("DepthwiseConv", (2, 3, 1, 56), create_conv_attributes((3, 3), pads=(1, 1, 1, 1))),
    "strided maximum": ("WindowMax", (2, 9, 12, 64), create_conv_attributes((3, 3), (2, 2), (1, 1, 2, 1))),
    "dilated maximum": ("WindowMax", (2, 9, 8, 19), create_conv_attributes((2, 3), (1, 2), (1, 2, 0, 2), (3, 2))),
    "maximum of a large window": ("WindowMax", (1, 7, 9, 264), create_conv_attributes((7, 5), (4, 4), (3, 2, 3, 2))),
    "mean without the padding": (
        "WindowMean",
        (2, 7, 8, 18),
        create_mean_attributes([3, 4], [2, 1], [1, 2, 1, 2], [0, 0, 0, 0]),
    ),
    "mean with part of the padding": (
        "WindowMean",
        (1, 8, 8, 32),
        create_mean_attributes([5, 5], [3, 2], [2, 1, 3, 2], [2, 1, 2, 1]),
    ),
    "global mean": ("AdaptiveMean", (1, 70, 65, 24), {"size": [1, 1]}),
    "mean of overlapping windows": ("AdaptiveMean", (2, 16, 5, 300), {"size": [3, 6]}),
    "resize of one channel": ("Bilinear", (3, 9, 21, 1), {"size": [35, 85]}),
    "downsampling of one channel": ("Bilinear", (2, 20, 90, 1), {"size": [7, 41]}),
    "resize from one pixel": ("Bilinear", (2, 1, 1, 64), {"size": [5, 40]}),
    "aligned corners": ("Interpolate", (2, 4, 6, 3), create_interpolate_attributes([7, 16], 0.5, 1 / 3, 1)),
    "fractional scale": ("Interpolate", (1, 5, 9, 24), create_interpolate_attributes([6, 11], 1 / 1.3, 1 / 1.3, 0)),
    "one group": ("GroupNorm", (2, 20, 27, 72), {"groups": 1}),
    "groups across tiles": ("GroupNorm_Relu", (2, 5, 7, 160), {"groups": 16}),
    "instance norm": ("GroupNorm_Gelu", (3, 24, 25, 19), {"groups": 19}),
    "instance norm of many channels": ("GroupNorm", (6, 3, 4, 136), {"groups": 136}),
}
"""The fused op, the shape of its input, and the attributes that replace the generated ones."""


def generate_spatial_case(case_name):
    """Return the `FusedOp`, the operands and the attributes of the entry `case_name` of `SPATIAL_CASES`."""
    op_type, input_shape, overrides = SPATIAL_CASES[case_name]
    channel_count = input_shape[-1] // (2 if "GeluGate" in op_type else 1)
    _, operands, attributes = generate_fused_op_case(
        op_type, feature_map_shape=(1, 3, 3), channel_count=channel_count, token_group_options={}
    )
    fused_op = FusedOp.from_op_type(op_type)
    operands[0] = generate_edge_case_activations(*input_shape).half()
    if op_type.startswith("DepthwiseConv"):
        operands[1] = TABLE_GENERATORS["taps"]((math.prod(overrides["kernel_shape"]) + 1, channel_count))
    return fused_op, operands, attributes | overrides
