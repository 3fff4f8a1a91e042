"""Tests of the passes that replace data movement with row maps, against the unfused nodes on identical inputs."""

import random

import pytest
import torch

from camoquant.compiler.fusion_pass import run_fusion_passes
from camoquant.compiler.passes.overflow_guards import add_overflow_guards
from camoquant.compiler.pipeline import FUSION_PASSES, find_fused_nodes
from camoquant.compiler.rewriter import GraphRewriter, get_operands
from camoquant.compiler.row_maps.tracing import trace_row_map
from camoquant.ir.half_precision import KEEPS_FLOAT32_KEY
from camoquant.ir.passes.graph_pass import PassManager
from camoquant.ir.schemas.constants import ScaleScope
from support.graph_builder import GraphBuilder
from support.graph_comparison import assert_graphs_are_equivalent
from support.row_map_graphs import (
    add_channels_first_call,
    add_layer_norm,
    add_patch_merging,
    add_skip_connection,
    add_window_block,
)

aten = torch.ops.aten


def build_graph(add_nodes, input_shape=(4, 6, 64)):
    """Return the graph of `add_nodes`, which takes a `GraphBuilder` and its input."""
    builder = GraphBuilder(*input_shape)
    return builder.finish_graph(add_nodes(builder, builder.input_node))


def fuse_and_compare(graph):
    """Return a copy of `graph` after all fusion passes, and assert that both compute the same."""
    fused_graph = graph.copy()
    run_fusion_passes(GraphRewriter(fused_graph), FUSION_PASSES)
    assert_graphs_are_equivalent(graph, fused_graph, batch_sizes=(1, 5))
    return fused_graph


def format_launches(graph):
    """Return the ops of `graph` except reshapes, with Q for the quantizer and Gemm for LowBitGemm."""
    names = (getattr(node.target, "__name__", "").partition(".")[0] for node in graph.nodes)
    names = [node.target.name if name == "fused_op" else name for node, name in zip(graph.nodes, names, strict=True)]
    text = " ".join(name for name in names if name not in ("reshape", "getitem"))
    return text.replace("TokenGroupQuantize", "Q").replace("LowBitGemm", "Gemm")


def add_roll(builder, x, axis=2):
    return builder.add_call(aten.roll.default, x, [1], [axis])


def add_concat(builder, *parts, axis=3):
    return builder.add_call(aten.cat.default, list(parts), axis)


def add_pad(builder, x, value=0.0):
    return builder.add_call(aten.constant_pad_nd.default, x, [0, 0, 1, 0], value)


def add_image_scale_linear(builder, x):
    """Append a linear layer whose quantizer has one scale for each index of the first axis."""
    quantizer_outputs = builder.add_quantizer(x)
    quantizer_outputs[0].args[0].update_kwarg("scope", ScaleScope.IMAGE.value)
    return builder.add_gemm(quantizer_outputs)


def add_shared_concat(builder, x):
    tokens = add_concat(builder, builder.add_linear(x), builder.add_linear(x), axis=2)
    return builder.add_call(aten.add.Tensor, builder.add_linear(tokens), tokens)


def add_float32_norm(builder, x):
    norm = add_layer_norm(builder, add_roll(builder, builder.add_depthwise(x)))
    norm.meta[KEEPS_FLOAT32_KEY] = True
    return norm


CASES = {
    "patch merging before a norm": (
        lambda builder, x: builder.add_linear(add_layer_norm(builder, add_patch_merging(builder, x), 256), 256),
        "GatherRows_Norm_Q_Gemm",
    ),
    "patches after a norm": (
        lambda builder, x: builder.add_linear(add_patch_merging(builder, add_layer_norm(builder, x)), 256),
        "Norm_GatherRows_Q Gemm",
    ),
    "three normalized segments": (
        lambda builder, x: builder.add_linear(
            builder.add_call(aten.repeat.default, add_layer_norm(builder, x), [1, 1, 1, 3]), 192
        ),
        "layer_norm GatherRows_Q_Gemm",
    ),
    "a skip connection": (add_skip_connection, "Q Gemm Gemm ConcatRows_Q Gemm"),
    "concatenated tokens": (
        lambda builder, x: builder.add_linear(
            add_concat(builder, builder.add_linear(x), builder.add_depthwise(x), axis=1)
        ),
        "Q_Gemm Depthwise ConcatRows_Q Gemm",
    ),
    "a source with split vectors": (
        lambda builder, x: builder.add_linear(
            add_concat(
                builder, add_roll(builder, builder.add_depthwise(x)), add_roll(builder, builder.add_depthwise(x), 3)
            ),
            128,
        ),
        "Depthwise Depthwise roll ConcatRows_Q Gemm",
    ),
    "seven sources": (
        lambda builder, x: builder.add_linear(add_concat(builder, *(builder.add_depthwise(x) for _ in range(7))), 448),
        "Depthwise " * 7 + "cat Q_Gemm",
    ),
    "an FP32 source": (
        lambda builder, x: builder.add_linear(add_concat(builder, builder.add_depthwise(x), x), 128),
        "Depthwise cat Q_Gemm",
    ),
    "a concatenation with a float user": (add_shared_concat, "Q Gemm Gemm cat Q_Gemm_Add"),
    "a map before an FP32 norm": (add_float32_norm, "Depthwise GatherRows layer_norm"),
    "a channels-first input": (
        lambda builder, x: builder.add_linear(builder.add_permute(x, 0, 2, 3, 1), 4),
        "GatherRows_Q_Gemm",
    ),
    "a map before a separate norm": (
        lambda builder, x: add_layer_norm(builder, add_patch_merging(builder, builder.add_depthwise(x)), 256),
        "Depthwise GatherRows_Norm",
    ),
    "a map after a separate norm": (
        lambda builder, x: add_roll(builder, add_pad(builder, add_layer_norm(builder, builder.add_depthwise(x)))),
        "Depthwise Norm_GatherRows",
    ),
    "padding after a GEMM": (
        lambda builder, x: add_roll(builder, add_pad(builder, builder.add_linear(x))),
        "Q_Gemm GatherRows",
    ),
    "nonzero padding": (lambda builder, x: builder.add_linear(add_pad(builder, x, 1.0)), "constant_pad_nd Q_Gemm"),
    "a roll of the batch that fixes sizes 2 and 3": (
        lambda builder, x: builder.add_linear(builder.add_call(aten.roll.default, x, [6], [0])),
        "roll Q_Gemm",
    ),
    "a slice of the batch that keeps sizes 2 and 3": (
        lambda builder, x: builder.add_linear(builder.add_call(aten.slice.Tensor, x, 0, 0, 4)),
        "slice Q_Gemm",
    ),
    "a scale per image after a map": (
        lambda builder, x: add_image_scale_linear(builder, add_pad(builder, x)),
        "GatherRows_Q Gemm",
    ),
    "a scale per window after a map": (
        lambda builder, x: add_image_scale_linear(builder, builder.add_reshape(add_roll(builder, x, 1), -1, 6, 64)),
        "roll Q Gemm",
    ),
    "a scale per image before a crop": (
        lambda builder, x: builder.add_call(aten.slice.Tensor, add_image_scale_linear(builder, x), 1, 0, 1),
        "Q Gemm slice",
    ),
    "rolls that cancel": (
        lambda builder, x: builder.add_linear(builder.add_call(aten.roll.default, add_roll(builder, x), [-1], [2])),
        "Q_Gemm",
    ),
}


@pytest.mark.parametrize("case_name", CASES)
def test_subgraph_compiles_to_the_expected_launches(case_name):
    add_nodes, expected = CASES[case_name]
    assert format_launches(fuse_and_compare(build_graph(add_nodes))) == expected


@pytest.mark.parametrize("size", [(4, 6), (3, 5)])
def test_window_block_has_no_separate_movement_norm_or_addition(size):
    graph = build_graph(lambda builder, x: add_window_block(builder, builder.add_depthwise(x), size), (*size, 64))
    assert format_launches(fuse_and_compare(graph)) == "Depthwise Norm_GatherRows_Q_Gemm softmax GatherRows_Q_Gemm_Add"


def test_table_holds_one_period():
    node, _ = find_fused_nodes(graph := fuse_and_compare(build_graph(add_skip_connection)))[-2]
    # Two rows of 12 pixels read one row of each source, in five segments of 16 channels.
    assert graph.get_constant(get_operands(node)["row_map"]).shape == (24, 5)


@pytest.mark.parametrize(("end", "expected_guard_count"), [(4, 0), (3, 1)])
def test_overflow_in_a_cropped_row_is_guarded(end, expected_guard_count):
    """The comparison drops an overflow, so only the map can propagate it to the output."""
    builder = GraphBuilder(4, 6, 64)
    tokens = builder.add_depthwise(builder.input_node)
    result = builder.add_linear(builder.add_call(aten.slice.Tensor, add_roll(builder, tokens), 1, 0, end))
    mask = builder.add_call(aten.gt.Scalar, builder.add_call(aten.amax.default, tokens, [1], True), 0)
    graph = fuse_and_compare(builder.finish_graph(builder.add_call(aten.mul.Tensor, result, mask)))
    PassManager([add_overflow_guards]).run(graph)
    assert len(graph.find_calls(aten.sum.dim_IntList)) == expected_guard_count


def add_random_movement(builder, x, shape, generator):
    """Append an op that moves whole vectors of `x`, whose shape without the batch is `shape`."""
    axis = generator.choice([1, 2])
    extent = shape[axis - 1]
    indices = torch.tensor(generator.choices(range(extent), k=3))
    target, *args = generator.choice(
        [
            (aten.roll.default, [generator.randint(-3, 3), 8], [axis, 3]),
            (aten.flip.default, [axis]),
            (aten.permute.default, [0, 2, 1, 3]),
            (aten.slice.Tensor, axis, generator.randrange(extent), None, generator.choice([1, 2])),
            (aten.constant_pad_nd.default, [generator.choice([0, 8]), 0, 0, 1, 2, 0]),
            (aten.repeat.default, [1, 2, 1, 1]),
            (aten.index_select.default, axis, indices),
            (aten.index.Tensor, [None] * axis + [builder.graph.add_constant("indices", indices)]),
            (aten.cat.default, generator.choice([1, 2, 3])),
            (aten.upsample_nearest2d.vec, [generator.randint(1, 9), generator.randint(1, 9)], None),
            (aten.replication_pad2d.default, [1, 0, 0, 2]),
        ]
    )
    if target in (aten.upsample_nearest2d.vec, aten.replication_pad2d.default):
        return add_channels_first_call(builder, target, x, *args)
    if target == aten.cat.default:
        return add_concat(builder, x, builder.add_call(aten.flip.default, x, [axis]), axis=args[0])
    return builder.add_call(target, x, *args)


@pytest.mark.parametrize("seed", range(40))
def test_map_of_random_movement_ops_is_exact(seed):
    generator, builder = random.Random(seed), GraphBuilder(4, 6, 16)
    relu = builder.add_call(aten.relu.default, builder.input_node)
    result = add_concat(builder, builder.input_node, relu, axis=generator.randint(1, 3)) if seed % 2 else relu
    x = torch.randn(5, 4, 6, 16)

    def compute_result():
        return builder.graph.run_nodes(builder.graph.nodes, builder.graph.bind_inputs([x]))[result]

    for _ in range(generator.randint(1, 4)):
        result = add_random_movement(builder, result, compute_result().shape[1:], generator)
    expected = compute_result()
    rewriter = GraphRewriter(builder.finish_graph(result))
    row_map = trace_row_map(rewriter, result, max_source_count=2)
    assert set(row_map.sources) <= {builder.input_node, relu}
    rewriter.replace_node(
        result, rewriter.insert_fused_op([row_map.op], row_map.insert_operands(rewriter), row_map.attributes)
    )
    assert torch.equal(builder.graph.run(x), expected)


def test_row_map_ends_before_movement_that_splits_vectors():
    def add_nodes(builder, x):
        rows = builder.add_call(aten.roll.default, builder.add_depthwise(x), [1], [2])
        return builder.add_call(aten.cat.default, [rows, builder.add_call(aten.slice.Tensor, rows, 3, 0, 6, 2)], 3)

    assert format_launches(fuse_and_compare(build_graph(add_nodes))) == "Depthwise GatherRows slice cat"
