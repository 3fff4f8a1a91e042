"""Lowering of GroupNorm and InstanceNorm to the channels-last GroupNorm op."""

import torch

from camoquant.compiler.feature_maps import is_feature_map, try_lower_feature_map_op
from camoquant.compiler.fusion_pass import define_fusion_pass
from camoquant.compiler.rewriter import GraphRewriter
from camoquant.ir.operands import get_node_arguments
from camoquant.ir.schemas.operators.group_norm import GROUP_NORM

aten = torch.ops.aten


@define_fusion_pass(is_fp16_only=True)
def lower_group_norms(rewriter: GraphRewriter) -> None:
    """Lower each GroupNorm and InstanceNorm of a feature map in the graph of `rewriter`.

    Before: group_norm(x) or instance_norm(x)
    After:  to_nchw(GroupNorm(to_nhwc(x), norm))
    """
    for node in rewriter.visit_nodes(aten.group_norm.default, aten.instance_norm.default):
        arguments = get_node_arguments(node)
        if not is_feature_map(rewriter, node) or not arguments.get("use_input_stats", True):
            continue
        channel_count = rewriter.get_shape(node)[1]
        weight, bias = (
            torch.full([channel_count], default)
            if arguments[name] is None
            else rewriter.graph.get_constant(arguments[name])
            for name, default in (("weight", 1.0), ("bias", 0.0))
        )
        if weight is not None and bias is not None:
            attributes = {"groups": arguments.get("num_groups", channel_count), "epsilon": float(arguments["eps"])}
            table = torch.stack([weight, bias])
            try_lower_feature_map_op(rewriter, node, arguments["input"], GROUP_NORM, attributes, norm=table)
