"""The interpreter of standard ONNX nodes, against ONNX's reference implementation."""

import numpy as np
import pytest
import torch
from onnx import helper
from onnx.reference import ReferenceEvaluator

from camoquant.validation.parity.standard_ops import StandardOp

VALUES = torch.arange(24.0).view(2, 3, 4)
ND_INDICES = torch.tensor([[[1, -1], [0, 1]]])
ELEMENT_INDICES = torch.tensor([[[2, 0, -2], [0, -1, 2]]])


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes"),
    [
        ("GatherND", [ND_INDICES], {}),
        ("GatherND", [torch.tensor([[2], [0]])], {"batch_dims": 1}),
        ("ScatterND", [ND_INDICES, -VALUES[:1, :2]], {}),
        ("ScatterND", [ND_INDICES, -VALUES[:1, :2]], {"reduction": "add"}),
        ("ScatterElements", [ELEMENT_INDICES, -VALUES[:1, :2, :3]], {"axis": 1}),
    ],
)
def test_indexing_ops_match_the_reference_implementation(op_type, operands, attributes):
    inputs = dict(zip(("data", "indices", "updates"), (VALUES, *operands), strict=False))
    node = helper.make_node(op_type, list(inputs), ["output"], **attributes)
    [expected] = ReferenceEvaluator(node).run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    [actual] = StandardOp(node, {"": 20})(inputs)
    np.testing.assert_array_equal(actual, expected)


def test_node_is_evaluated_at_the_opset_of_its_model():
    """Before opset 13, the axes of Unsqueeze are an attribute instead of an input."""
    [output] = StandardOp(helper.make_node("Unsqueeze", ["data"], ["output"], axes=[1]), {"": 11})({"data": VALUES})
    assert output.shape == (2, 1, 3, 4)
