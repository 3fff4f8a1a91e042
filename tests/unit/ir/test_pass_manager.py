"""Tests that the pass manager names the pass that raises or violates an invariant."""

import pytest
import torch

from camoquant._utils.errors import ModelError
from camoquant.compiler.fusion_pass import FusionPass, run_fusion_passes
from camoquant.compiler.passes.hoist_row_maps import hoist_row_maps
from camoquant.compiler.passes.norms import fuse_norms
from camoquant.compiler.rewriter import GraphRewriter
from camoquant.ir.ops.fused_op import FusedOp
from camoquant.ir.passes.graph_pass import GraphPass, PassError, PassManager
from camoquant.ir.passes.invariants import forbid_calls
from support.graph_builder import GraphBuilder

aten = torch.ops.aten
NO_OP_PASS = GraphPass("no_op", lambda graph: None)


@pytest.fixture
def graph():
    builder = GraphBuilder(8)
    scale_node = builder.add_call(aten.mul.Tensor, builder.input_node, torch.ones(8))
    return builder.finish_graph(builder.add_call(aten.relu.default, scale_node))


@pytest.mark.parametrize(
    ("graph_pass", "message"),
    [
        (GraphPass("faulty", lambda graph: graph.constants["missing"]), "failed: KeyError: 'missing'"),
        (GraphPass("faulty", lambda graph: graph.constants.clear()), "invalid graph.*constant has no tensor"),
        (GraphPass("faulty", lambda graph: graph.nodes[1].append(graph.nodes[0])), "invalid graph.*topologically"),
        (
            GraphPass("faulty", lambda graph: setattr(graph.output_nodes[0], "target", aten.lgamma.default)),
            r"invalid graph.*aten.lgamma.default\) calls an operator that is not allow-listed",
        ),
        (GraphPass("faulty", NO_OP_PASS.transform, [forbid_calls(aten.relu.default)]), "precondition.*aten.relu"),
        (GraphPass("faulty", NO_OP_PASS.transform, [], [forbid_calls(aten.relu.default)]), "invalid graph.*aten.relu"),
    ],
    ids=["exception", "dangling constant", "node order", "new operator", "precondition", "postcondition"],
)
def test_error_names_the_failing_pass(graph, graph_pass, message):
    with pytest.raises(PassError, match=f"^The pass faulty .*{message}"):
        PassManager([NO_OP_PASS, graph_pass, NO_OP_PASS]).run(graph)


def test_user_error_propagates_unchanged(graph):
    error = ModelError("The model is invalid.")

    def reject_model(graph):
        raise error

    with pytest.raises(ModelError) as exception_info:
        PassManager([GraphPass("reject_model", reject_model)]).run(graph)
    assert exception_info.value is error


def test_dead_nodes_and_constants_are_removed_before_postconditions(graph):
    bypass_pass = GraphPass(
        "bypass",
        lambda graph: graph.output_nodes[0].update_arg(0, graph.input_nodes[0]),
        [],
        [forbid_calls(aten.mul.Tensor)],
    )
    assert PassManager([bypass_pass]).run(graph).constants == {}


def test_operator_of_the_input_graph_need_not_be_allow_listed(graph):
    graph.output_nodes[0].target = aten.lgamma.default
    assert PassManager([NO_OP_PASS]).run(graph) is graph


def replace_with_other_shape(rewriter):
    [node] = rewriter.visit_nodes(aten.mul.Tensor)
    rewriter.insertion_point = node
    rewriter.replace_node(node, rewriter.insert_reshape(rewriter.graph.input_nodes[0], [-1, 4]))


def change_output_dtype(rewriter):
    result = rewriter.insert_call(aten._to_copy.default, rewriter.graph.input_nodes[0], dtype=torch.half)
    rewriter.graph.fx_graph.output_node().args = (result,)


def omit_operand(rewriter):
    rewriter.insert_fused_op(FusedOp.from_op_type("Norm").ops, {"x": rewriter.graph.input_nodes[0]}, {"epsilon": 1.0})


@pytest.mark.parametrize(
    ("rewrite", "message"),
    [
        (replace_with_other_shape, r"float32 \[6, 4\], but replaces mul_tensor, which is torch.float32 \[3, 8\]"),
        (change_output_dtype, r"float16 \[3, 8\], but replaces relu_default"),
        (omit_operand, r"Norm takes the operands \['x', 'norm'\], not \['x'\]"),
    ],
)
def test_error_names_the_fusion_pass_with_an_invalid_edit(graph, rewrite, message):
    with pytest.raises(PassError, match=f"^The pass {rewrite.__name__} .*{message}"):
        run_fusion_passes(GraphRewriter(graph), [FusionPass(rewrite)])


def test_fusion_passes_in_the_wrong_order_are_rejected():
    builder = GraphBuilder(64)
    graph = builder.finish_graph(
        builder.add_linear(builder.add_call(aten.layer_norm.default, builder.input_node, [64]))
    )
    with pytest.raises(PassError, match=r"hoist_row_maps has an unmet precondition.*already contains Norm"):
        run_fusion_passes(GraphRewriter(graph), [fuse_norms, hoist_row_maps])
