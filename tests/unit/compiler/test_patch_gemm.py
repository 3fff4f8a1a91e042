"""Tests of the layers for which `fuse_patch_gemm` fuses a patch quantizer into its GEMM."""

import pytest
import torch

from camoquant.compiler.fusion_pass import run_fusion_passes
from camoquant.compiler.passes.output_gemms import fuse_output_gemms
from camoquant.compiler.passes.patch_gemm import fuse_patch_gemm
from camoquant.compiler.pipeline import find_fused_nodes
from camoquant.compiler.rewriter import GraphRewriter
from camoquant.ir.half_precision import KEEPS_FLOAT32_KEY
from support.fused_op_cases import generate_fused_op_case
from support.graph_builder import GraphBuilder
from support.graph_comparison import assert_graphs_are_equivalent
from support.row_map_graphs import add_patch_gemm


@pytest.mark.parametrize(
    ("patch", "patch_count", "channel_count", "group_size", "is_fused"),
    [
        ([8, 8], 2, 64, 32, True),
        ([2, 2], 3, 160, 32, True),
        ([2, 2], 45, 64, 32, True),
        ([2, 2], 46, 64, 32, False),
        ([2, 2], 3, 64, 16, False),
        ([2, 2], 3, 448, 32, False),
        ([1, 2], 3, 32, 32, False),
    ],
)
def test_patch_quantizer_is_fused_only_if_one_kernel_runs_both(patch, patch_count, channel_count, group_size, is_fused):
    builder = GraphBuilder(patch_count * patch[0], patch_count * patch[1], channel_count)
    gemm = add_patch_gemm(
        builder, builder.input_node, [patch_count] * 2, patch[0] * patch[1], channel_count, group_size
    )
    graph = builder.finish_graph(gemm)
    fused_graph = graph.copy()
    run_fusion_passes(GraphRewriter(fused_graph), [fuse_patch_gemm])
    assert len(find_fused_nodes(fused_graph)) == (1 if is_fused else 2)
    assert_graphs_are_equivalent(graph, fused_graph, batch_sizes=(2,))


def test_gemm_that_stays_in_float32_is_not_fused():
    builder = GraphBuilder(4, 4, 64)
    graph = builder.finish_graph(add_patch_gemm(builder, builder.input_node, [2, 2], 4, 64))
    _, (gemm, _) = find_fused_nodes(graph)
    gemm.meta[KEEPS_FLOAT32_KEY] = True
    run_fusion_passes(GraphRewriter(graph), [fuse_patch_gemm])
    assert len(find_fused_nodes(graph)) == 2


@pytest.mark.parametrize(
    ("quantizer_name", "n", "group_size", "has_second_user", "is_fused"),
    [
        ("TokenGroupQuantize", 128, 32, False, True),
        ("TokenGroupQuantize", 136, 32, False, False),
        ("TokenGroupQuantize", 64, 64, False, False),
        ("TokenGroupQuantize", 64, 32, True, False),
        ("BalancedQuantize", 64, 32, False, False),
    ],
)
def test_next_layer_is_fused_only_if_one_kernel_runs_both(quantizer_name, n, group_size, has_second_user, is_fused):
    builder = GraphBuilder(4, 4, 64)
    hidden = builder.add_reshape(add_patch_gemm(builder, builder.input_node, [2, 2], 4, 64), -1, 4, 64)
    next_op, (_, *tables), attributes = generate_fused_op_case(
        f"Norm_{quantizer_name}_LowBitGemm",
        torch.float32,
        channel_count=64,
        output_channel_count=n,
        token_group_options={"group": group_size},
    )
    output = builder.add_call(next_op, hidden, *tables, **attributes)
    graph = builder.finish_graph(
        builder.add_call(torch.ops.aten.add.Tensor, output, hidden) if has_second_user else output
    )
    fused_graph, feature_map = graph.copy(), torch.randn(2, 4, 4, 64)
    run_fusion_passes(GraphRewriter(fused_graph), [fuse_patch_gemm, fuse_output_gemms])
    assert len(find_fused_nodes(fused_graph)) == (1 if is_fused else 2)
    assert torch.equal(fused_graph.run(feature_map), graph.run(feature_map))
