"""The pass pipeline that compiles a calibrated graph into the graph that is exported, validated and run on a GPU."""

from collections import Counter

from torch import fx

from camoquant._utils.options import Precision
from camoquant.compiler.fusion_pass import run_fusion_passes
from camoquant.compiler.passes.activations import fuse_activations
from camoquant.compiler.passes.band_row_maps import fuse_band_gathers, fuse_band_scatters
from camoquant.compiler.passes.channel_attention import fuse_channel_attention
from camoquant.compiler.passes.channels_last import convert_unit_permutes, propagate_channels_last
from camoquant.compiler.passes.constant_factors import fold_constant_factors
from camoquant.compiler.passes.decomposed_norms import recompose_layer_norms
from camoquant.compiler.passes.deformable_convs import lower_deformable_sampling
from camoquant.compiler.passes.depthwise_convs import lower_depthwise_convs
from camoquant.compiler.passes.depthwise_quantizers import fuse_depthwise_quantizers
from camoquant.compiler.passes.float32_regions import isolate_float32_nodes
from camoquant.compiler.passes.float32_results import mark_float32_nodes
from camoquant.compiler.passes.gates import fuse_gates
from camoquant.compiler.passes.gemm_depthwise import fuse_gemm_depthwise
from camoquant.compiler.passes.group_norms import lower_group_norms
from camoquant.compiler.passes.hoist_row_maps import hoist_row_maps
from camoquant.compiler.passes.norms import fuse_norms, lower_remaining_norms
from camoquant.compiler.passes.output_gemms import fuse_output_gemms
from camoquant.compiler.passes.output_quantizers import fuse_output_quantizers
from camoquant.compiler.passes.overflow_guards import add_overflow_guards
from camoquant.compiler.passes.packed_codes import pack_codes
from camoquant.compiler.passes.patch_gemm import fuse_patch_gemm
from camoquant.compiler.passes.pointwise_programs import lower_pointwise_programs
from camoquant.compiler.passes.pointwise_quantizers import fuse_pointwise_quantizers
from camoquant.compiler.passes.pools import lower_pools, lower_spatial_reductions
from camoquant.compiler.passes.prelus import decompose_prelus
from camoquant.compiler.passes.qkv_projections import fuse_qkv_projections
from camoquant.compiler.passes.quantize_gemm import fuse_quantize_gemm
from camoquant.compiler.passes.residuals import fuse_residuals
from camoquant.compiler.passes.resizes import lower_bilinear_resizes, select_resize_layouts
from camoquant.compiler.passes.row_maps import fuse_concatenations, fuse_row_maps, lower_remaining_row_maps
from camoquant.compiler.passes.short_sums import decompose_short_sums
from camoquant.compiler.passes.token_attention import fuse_token_attention
from camoquant.compiler.rewriter import GraphRewriter
from camoquant.ir.analysis.ranges import select_float32_nodes
from camoquant.ir.graph import Graph
from camoquant.ir.ops import ONNX_OP_TYPES
from camoquant.ir.ops.fused_op import FusedOp
from camoquant.ir.passes.graph_pass import PassManager

FUSION_PASSES = (
    decompose_prelus,
    lower_depthwise_convs,
    lower_bilinear_resizes,
    lower_pools,
    lower_deformable_sampling,
    lower_group_norms,
    recompose_layer_norms,
    propagate_channels_last,
    lower_spatial_reductions,
    decompose_short_sums,
    fuse_channel_attention,
    fuse_token_attention,
    propagate_channels_last,
    fuse_qkv_projections,
    hoist_row_maps,
    fuse_band_scatters,
    mark_float32_nodes,
    fold_constant_factors,
    fuse_residuals,
    fuse_gates,
    fuse_activations,
    fuse_residuals,
    fuse_depthwise_quantizers,
    fuse_norms,
    fuse_concatenations,
    fuse_row_maps,
    fuse_norms,  # The first run fuses the norms after a row map, and this one those before it.
    lower_pointwise_programs,
    fuse_pointwise_quantizers,
    lower_remaining_norms,
    lower_remaining_row_maps,
    fuse_band_gathers,
    lower_pointwise_programs,  # The second run lowers the regions that only adjoin a separate row map.
    fuse_quantize_gemm,
    fuse_patch_gemm,
    fuse_output_gemms,
    fuse_output_quantizers,
    fuse_gemm_depthwise,
    select_resize_layouts,
    convert_unit_permutes,
)


def compile_graph(graph: Graph, precision: Precision, *, use_fusion: bool = True) -> Graph:
    """Return a compiled copy of a graph, in which the target of every custom node is a `FusedOp`.

    Args:
        graph: The calibrated graph.
        precision: The precision of the float operations. "fp16" enables the FP16-only passes and overflow guards.
        use_fusion: Whether to run the fusion passes.
    """
    compiled_graph = graph.copy()
    float32_nodes = select_float32_nodes(graph) if precision == "fp16" else []
    for node in compiled_graph.find_calls(*ONNX_OP_TYPES):
        node.target = fused_op = FusedOp.from_op_type(ONNX_OP_TYPES[node.target])
        node.kwargs = fused_op.apply_defaults(node.kwargs)
    with isolate_float32_nodes(compiled_graph, float32_nodes):
        if use_fusion:
            passes = [
                fusion_pass for fusion_pass in FUSION_PASSES if precision == "fp16" or not fusion_pass.is_fp16_only
            ]
            run_fusion_passes(GraphRewriter(compiled_graph), passes)
            _deduplicate_layer_names(compiled_graph)
            PassManager([pack_codes]).run(compiled_graph)
    if precision == "fp16":
        PassManager([add_overflow_guards]).run(compiled_graph)
    return compiled_graph


def find_fused_nodes(graph: Graph) -> list[tuple[fx.Node, FusedOp]]:
    """Return each node of `graph` whose target is a `FusedOp`, paired with that target."""
    return [(node, node.target) for node in graph.nodes if isinstance(node.target, FusedOp)]


def _deduplicate_layer_names(graph: Graph) -> None:
    """Append "#2", "#3", ... to the layer names of nodes in `graph` that repeat a layer name and fused op."""
    use_counts: Counter[tuple[str, FusedOp]] = Counter()
    for node, fused_op in find_fused_nodes(graph):
        use_counts[key := (node.meta["layer"], fused_op)] += 1
        node.meta["layer"] += f"#{use_counts[key]}" if use_counts[key] > 1 else ""
