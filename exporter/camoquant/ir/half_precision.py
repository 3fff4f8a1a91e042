"""The mixed-precision policy: which float operations of an FP16 model run in FP16, and which in FP32."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from camoquant.ir.allowlist import DATA_MOVEMENT_OPS, POINTWISE_OPS, WIDE_RANGE_OPS, get_aten_operators
from camoquant.ir.analysis.ranges import compute_max_finite_magnitude
from camoquant.ir.example_inputs import create_zero_inputs
from camoquant.ir.graph import Graph, call_node
from camoquant.ir.ops.fused_op import FusedOp

aten = torch.ops.aten
CAST_EXEMPT_OPS = (operator.getitem, aten.sym_size.int, aten._to_copy.default)
SELECTION_OPS = get_aten_operators("amax amin max.dim min.dim max_pool2d sort topk")
COMPARISON_OPS = get_aten_operators("eq.Tensor ge.Tensor gt.Tensor le.Tensor lt.Tensor ne.Tensor")
KEEPS_FLOAT32_KEY = "keeps_float32"
"""The key in `node.meta` of a node that writes or reads a tensor whose measured range is unsafe in FP16."""

CastFunction = Callable[[Tensor, torch.dtype], Tensor]


def cast_arguments(node: fx.Node, args: Sequence[Any], cast_tensor: CastFunction = Tensor.to) -> Sequence[Any]:
    """Return `args` cast to the dtypes in which `node` runs in an FP16 model.

    Scales stay in FP32. So do squares, sums, roots and the pointwise operations that follow them, which keeps a
    decomposed normalization finite. The same rule passes the image to the first quantizer unrounded.

    Args:
        node: The node to execute, in a graph that `mark_float32_values` has annotated.
        args: The values of the node's positional arguments.
        cast_tensor: Converts one tensor to a dtype.
    """
    if node.meta.get(KEEPS_FLOAT32_KEY) and node.target not in CAST_EXEMPT_OPS:
        return _cast_float_tensors(args, torch.float32, cast_tensor)
    if isinstance(fused_op := node.target, FusedOp):
        named_operands = zip(fused_op.operand_names, args, strict=True)
        return [
            _cast_float_tensors(value, torch.float16, cast_tensor) if name in fused_op.float16_operand_names else value
            for name, value in named_operands
        ]
    if node.target in CAST_EXEMPT_OPS:
        return args
    use_float32 = node.target in WIDE_RANGE_OPS or node.meta.get("requires_float32")
    if not use_float32 and (
        node.target in POINTWISE_OPS or node.target in DATA_MOVEMENT_OPS or node.meta.get("is_compared")
    ):
        use_float32 = any(
            _needs_float32(*pair) for pair in zip(_flatten_arguments(node.args), _flatten_arguments(args), strict=True)
        )
    dtype = torch.float32 if use_float32 else torch.float16
    return _cast_float_tensors(args, dtype, cast_tensor)


def _cast_float_tensors(value: Any, dtype: torch.dtype, cast_tensor: CastFunction) -> Any:
    if isinstance(value, list | tuple):
        return [_cast_float_tensors(item, dtype, cast_tensor) for item in value]
    return cast_tensor(value, dtype) if _is_float_tensor(value) and value.dtype != dtype else value


def _flatten_arguments(args: Sequence[Any]) -> list[Any]:
    return [leaf for argument in args for leaf in (argument if isinstance(argument, list | tuple) else [argument])]


def _is_float_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _needs_float32(argument: object, value: Any) -> bool:
    if isinstance(argument, fx.Node) and argument.op == "get_attr":
        return bool(argument.meta.get("requires_float32"))
    if isinstance(value, float):
        return is_outside_float16_range(abs(value))
    return _is_float_tensor(value) and value.dtype == torch.float32


def is_outside_float16_range(magnitude: float) -> bool:
    """Return whether `magnitude` underflows FP16, as an epsilon can, or overflows FP16, as a mask value can."""
    return 0 < magnitude < torch.finfo(torch.half).tiny or torch.finfo(torch.half).max < magnitude < torch.inf


def mark_float32_values(graph: Graph) -> None:
    """Annotate the nodes of `graph` whose values must not be rounded to FP16.

    These are constants outside the FP16 range, selected values that are compared, and grid sampling coordinates, which
    FP16 would shift by about 1/30 of a pixel.
    """
    for node in graph.fx_graph.find_nodes(op="get_attr"):
        tensor = graph.constants[node.name]
        node.meta["requires_float32"] = _is_float_tensor(tensor) and is_outside_float16_range(
            compute_max_finite_magnitude(tensor)
        )
    # Rounding a selected value, but not its source, would break `x == x.amax()`.
    worklist = [operand for node in graph.find_calls(*COMPARISON_OPS) for operand in node.all_input_nodes]
    while worklist:
        node = worklist.pop()
        if not node.meta.get("is_compared") and node.target in {*SELECTION_OPS, *DATA_MOVEMENT_OPS, operator.getitem}:
            node.meta["is_compared"] = True
            worklist += node.all_input_nodes
    for grid_sample_node in graph.find_calls(aten.grid_sampler_2d.default):
        grid_sample_node.meta["requires_float32"] = True
        worklist = grid_sample_node.all_input_nodes[-1:]
        while worklist:
            node = worklist.pop()
            if (node.target in POINTWISE_OPS or node.target in DATA_MOVEMENT_OPS) and not node.meta.get(
                "requires_float32"
            ):
                node.meta["requires_float32"] = True
                worklist += node.all_input_nodes


def infer_float16_meta_values(graph: Graph) -> dict[fx.Node, Any]:
    """Return the value of each node of `graph` in an FP16 model at batch size 2. Only constants have data."""
    meta_values = graph.bind_inputs(create_zero_inputs(graph.signature, 2, "meta"))
    meta_values |= {node: graph.constants[node.name] for node in graph.fx_graph.find_nodes(op="get_attr")}

    def record_meta_value(node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        meta_values[node] = call_node(node, cast_arguments(node, args), kwargs)
        return meta_values[node]

    mark_float32_values(graph)
    graph.run_on_meta_tensors(2, record_meta_value)
    return meta_values
