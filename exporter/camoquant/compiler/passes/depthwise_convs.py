"""Lowering of depthwise convolutions to the Depthwise and DepthwiseConv ops."""

import torch

from camoquant.compiler.feature_maps import absorb_padding, expand_to_pair, try_lower_feature_map_op
from camoquant.compiler.fusion_pass import define_fusion_pass
from camoquant.compiler.rewriter import GraphRewriter
from camoquant.ir.operands import get_node_arguments
from camoquant.ir.schemas.operators.depthwise_conv import DEPTHWISE_CONV
from camoquant.ir.schemas.operators.float_ops import DEPTHWISE

aten = torch.ops.aten
DEPTHWISE_GEOMETRY = {"kernel_shape": [3, 3], "strides": [1, 1], "pads": [1, 1, 1, 1], "dilations": [1, 1]}
"""The geometry of the Depthwise op, whose CUDA kernel is faster than the general one."""


@define_fusion_pass(is_fp16_only=True)
def lower_depthwise_convs(rewriter: GraphRewriter) -> None:
    """Lower each supported depthwise convolution in the graph of `rewriter`.

    Before: convolution([pad](x), weight, bias, groups=channels)
    After:  to_nchw(Depthwise(to_nhwc(x), taps)), or the same with DepthwiseConv
    """
    for node in rewriter.visit_nodes(aten.convolution.default):
        arguments = get_node_arguments(node)
        weight = rewriter.graph.get_constant(arguments["weight"])
        channel_count = arguments["groups"]
        bias = (
            torch.zeros(channel_count) if arguments["bias"] is None else rewriter.graph.get_constant(arguments["bias"])
        )
        if weight is None or bias is None or weight.shape[:-2] != (channel_count, 1) or arguments["transposed"]:
            continue
        source, pads = absorb_padding(arguments["input"], expand_to_pair(arguments["padding"]) * 2, 0)
        geometry = {
            "kernel_shape": list(weight.shape[2:]),
            "strides": expand_to_pair(arguments["stride"]),
            "pads": pads,
            "dilations": expand_to_pair(arguments["dilation"]),
        }
        attributes, taps = {"maps": channel_count}, torch.cat([weight.flatten(1).T, bias[None]])
        if geometry != DEPTHWISE_GEOMETRY or not try_lower_feature_map_op(
            rewriter, node, source, DEPTHWISE, attributes, taps=taps
        ):
            try_lower_feature_map_op(rewriter, node, source, DEPTHWISE_CONV, attributes | geometry, taps=taps)
