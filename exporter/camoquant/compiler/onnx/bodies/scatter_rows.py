"""The function body of ScatterRows. Runtimes constant-fold the inverse permutation at load time."""

from onnxscript import FLOAT, INT32, INT64
from onnxscript import opset20 as op

from camoquant.compiler.onnx.bodies.opset import define_function_body


@define_function_body
def ScatterRows(x: FLOAT, row_destinations: INT32) -> FLOAT:
    """Compute `ir.ops.scatter_rows.scatter_rows`, with the same parameters."""
    destinations = op.Cast(row_destinations, to=INT64.dtype)
    row_indices = op.Range(0, op.Gather(op.Shape(destinations), 0), 1)
    source_rows = op.ScatterElements(row_indices, destinations, row_indices)
    rows = op.Reshape(x, op.Concat([0, -1], op.Shape(x, start=3), axis=0))
    return op.Reshape(op.Gather(rows, source_rows, axis=1), op.Shape(x))
