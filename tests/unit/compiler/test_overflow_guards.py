"""Tests of the placement of overflow guards, on graphs of standard operators."""

import pytest
import torch

from camoquant.compiler.passes.overflow_guards import add_overflow_guards
from camoquant.ir.passes.graph_pass import PassManager
from support.graph_builder import GraphBuilder

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("target", "args", "has_comparison", "expected_guard_count"),
    [
        (aten.slice.Tensor, (1, 0, 8), True, 1),
        (aten.slice.Tensor, (1, 0, 8), False, 0),
        (aten.constant_pad_nd.default, ([0, -8],), True, 1),
        (aten.constant_pad_nd.default, ([0, 8],), True, 0),
    ],
)
def test_overflow_that_only_a_comparison_reads_is_guarded(target, args, has_comparison, expected_guard_count):
    """The crop is two nodes after the overflow. Without the comparison, the cropped elements have no effect."""
    builder = GraphBuilder(4, 8)
    features = builder.add_call(aten.linear.default, builder.input_node, torch.ones(8, 8))
    result = builder.add_call(target, builder.add_reshape(builder.add_permute(features, 0, 2, 1), -1, 32), *args)
    if has_comparison:
        maxima = builder.add_call(aten.amax.default, builder.add_reshape(features, -1, 32), [1], True)
        result = builder.add_call(aten.mul.Tensor, result, builder.add_call(aten.gt.Scalar, maxima, 0))
    graph = builder.finish_graph(result)
    PassManager([add_overflow_guards]).run(graph)
    assert len(graph.find_calls(aten.sum.dim_IntList)) == expected_guard_count


@pytest.mark.parametrize(
    ("target", "expected_guard_count"), [(aten.sin.default, 0), (aten.cos.default, 0), (aten.sign.default, 1)]
)
def test_overflow_needs_no_guard_before_a_function_that_maps_it_to_nan(target, expected_guard_count):
    builder = GraphBuilder(4, 8)
    features = builder.add_call(aten.linear.default, builder.input_node, torch.ones(8, 8))
    graph = builder.finish_graph(builder.add_call(target, features))
    PassManager([add_overflow_guards]).run(graph)
    assert len(graph.find_calls(aten.sum.dim_IntList)) == expected_guard_count
