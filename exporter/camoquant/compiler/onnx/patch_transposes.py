"""Splitting of the patch extraction transpose into two transposes that each move one axis.

ONNX Runtime copies contiguous blocks for a single-axis transpose, but individual elements for any other transpose.
"""

import onnx_ir as ir
from onnx_ir import convenience

PATCH_PERMUTATION = [0, 2, 4, 3, 5, 1]
"""Applies to an input of shape [batch, channels, rows, patch height, columns, patch width]."""


def split_patch_transposes(model: ir.Model) -> None:
    """Split each patch extraction transpose in `model`.

    Before: Transpose(PATCH_PERMUTATION)
    After:  Transpose -> Reshape -> Transpose -> Reshape
    """
    for node in list(model.graph):
        if node.op_type != "Transpose" or list(node.attributes.get_ints("perm", ())) != PATCH_PERMUTATION:
            continue
        [result] = node.outputs
        if not result.shape or not isinstance(channel_count := result.shape[5], int):
            continue
        tape = ir.tape.Tape()
        # The intermediate reshape prevents runtimes from merging the two transposes.
        patch_rows = _reshape_trailing_axes(tape, tape.op("Transpose", node.inputs, {"perm": [0, 2, 3, 4, 5, 1]}), -1)
        patches = _reshape_trailing_axes(
            tape, tape.op("Transpose", [patch_rows], {"perm": [0, 1, 3, 2, 4]}), -1, channel_count
        )
        convenience.replace_nodes_and_values(model.graph, node, [node], tape.nodes, [result], [patches])


def _reshape_trailing_axes(tape: ir.tape.Tape, value: ir.Value, *trailing_shape: int) -> ir.Value:
    """Reshape the axes of `value` after the first four to `trailing_shape`, recording the nodes on `tape`."""
    return tape.op("Reshape", [value, tape.op("Constant", [], {"value_ints": [0, 0, 0, 0, *trailing_shape]})])
