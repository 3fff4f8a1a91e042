"""GraphRewriter, which edits a graph while tracking every node's shape, and helpers for pattern matching."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from camoquant.ir.example_inputs import create_zero_inputs
from camoquant.ir.graph import Graph, call_node
from camoquant.ir.half_precision import KEEPS_FLOAT32_KEY
from camoquant.ir.operands import get_input, get_node_arguments
from camoquant.ir.ops.fused_op import QUANTIZED_OPERAND_NAMES, FusedOp
from camoquant.ir.passes.invariants import InvariantError
from camoquant.ir.schemas.op_schema import OpSchema

aten = torch.ops.aten
EXAMPLE_BATCH_SIZES = (3, 2)
"""An extent that differs between these two batch sizes depends on the batch size."""


class GraphRewriter:
    """Edits a graph in place, and keeps a meta tensor for each node.

    New nodes are inserted before `insertion_point`, which `visit_nodes` sets to the node that it last yielded.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.insertion_point = graph.output_nodes[0]
        self._meta_values_by_batch: list[dict[fx.Node, Any]] = [
            graph.bind_inputs(create_zero_inputs(graph.signature, batch_size, "meta"))
            for batch_size in EXAMPLE_BATCH_SIZES
        ]
        for node in graph.fx_graph.nodes:
            if node.op in ("get_attr", "call_function"):
                self._infer_meta_values(node)

    def visit_nodes(self, *targets: object) -> Iterator[fx.Node]:
        """Yield the nodes that call any of `targets`, or all call nodes if `targets` is empty.

        An `OpSchema` target matches every fused op that contains it. Nodes that stay in FP32 are skipped.
        """
        for node in self.graph.nodes:
            is_match = not targets or node.target in targets or has_any_op(node, *targets)
            if is_match and not node._erased and not node.meta.get(KEEPS_FLOAT32_KEY):
                self.insertion_point = node
                yield node

    def get_meta_value(self, node: Any, batch_size: int = EXAMPLE_BATCH_SIZES[0]) -> Any:
        """Return the result of `node` at one of the example `batch_size` values, on meta tensors without data."""
        return self._meta_values_by_batch[EXAMPLE_BATCH_SIZES.index(batch_size)][node]

    def get_shape(self, node: Any) -> list[int]:
        """Return the shape of `node`, with -1 for each extent that depends on the batch size."""
        return [
            extent if extent == other_extent else -1
            for extent, other_extent in zip(
                *(meta_values[node].shape for meta_values in self._meta_values_by_batch), strict=True
            )
        ]

    def get_image_shape(self, node: Any) -> torch.Size | None:
        """Return the shape of `node` for one image, or None unless it is [k * batch size, *static extents]."""
        shape, other_shape = (meta_values[node].shape for meta_values in self._meta_values_by_batch)
        batch_size, other_batch_size = EXAMPLE_BATCH_SIZES
        if not shape or shape[1:] != other_shape[1:] or shape[0] * other_batch_size != other_shape[0] * batch_size:
            return None
        return torch.Size([shape[0] // batch_size, *shape[1:]])

    def is_batch_first(self, node: Any) -> bool:
        """Return whether no axis of `node` except the first depends on the batch size."""
        return -1 not in self.get_shape(node)[1:]

    def insert_constant(self, tensor: Tensor) -> fx.Node:
        """Insert `tensor` as a constant, and return its node."""
        with self.graph.fx_graph.inserting_before(self.insertion_point):
            return self._infer_meta_values(self.graph.add_constant("table", tensor))

    def insert_call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """Insert a call node that inherits the layer name and the FP32 flag of the insertion point.

        Args:
            target: The operator to call.
            *args: The positional arguments. Tensors are inserted as constants.
            **kwargs: The keyword arguments.
        """
        operands = [self.insert_constant(value) if isinstance(value, Tensor) else value for value in args]
        with self.graph.fx_graph.inserting_before(self.insertion_point):
            node = self.graph.fx_graph.call_function(target, tuple(operands), kwargs)
        node.meta["layer"] = self.insertion_point.meta.get("layer", "")
        node.meta[KEEPS_FLOAT32_KEY] = self.insertion_point.meta.get(KEEPS_FLOAT32_KEY, False)
        return self._infer_meta_values(node)

    def insert_fused_op(
        self,
        ops: Sequence[OpSchema],
        operands: Mapping[str, Any],
        attributes: Mapping[str, Any],
        name_source: fx.Node | None = None,
    ) -> fx.Node:
        """Insert a call to a `FusedOp`, and return its node.

        Args:
            ops: The ops to fuse, in execution order.
            operands: A node or a constant tensor for each name in `FusedOp.operand_names`.
            attributes: The attributes of all `ops`.
            name_source: The node whose layer name the new node gets. The default is the insertion point.
        """
        fused_op = FusedOp(tuple(ops))
        if sorted(operands) != sorted(fused_op.operand_names):
            raise InvariantError(f"{fused_op.name} takes the operands {[*fused_op.operand_names]}, not {[*operands]}")
        node = self.insert_call(fused_op, *(operands[name] for name in fused_op.operand_names), **attributes)
        node.meta["layer"] = (name_source or self.insertion_point).meta.get("layer") or "model"
        return node

    def merge_nodes(self, producer: fx.Node, consumer: fx.Node) -> None:
        """Replace the fused node `consumer` with one that also runs `producer`, which computes its input."""
        self.insertion_point = consumer
        operands = get_operands(producer) | get_external_operands(consumer)
        attributes = {**producer.kwargs, **consumer.kwargs}
        self.replace_node(consumer, self.insert_fused_op(get_ops(producer) + get_ops(consumer), operands, attributes))

    def insert_reshape(self, node: Any, shape: Sequence[int]) -> fx.Node:
        """Return `node` reshaped to `shape`, bypassing preceding reshapes and omitting a no-op reshape."""
        node = skip_reshapes(node)
        return (
            node if self.get_shape(node) == list(shape) else self.insert_call(aten.reshape.default, node, list(shape))
        )

    def replace_node(self, old_node: fx.Node, new_node: fx.Node) -> None:
        """Replace `old_node` with `new_node`, and erase the nodes that become dead so that user counts stay exact."""
        if new_node is old_node:
            return
        self.check_replacement(old_node, new_node)
        old_node.replace_all_uses_with(new_node)
        worklist = [old_node]
        while worklist:
            node = worklist.pop()
            if not node.users and not node._erased and node.op != "placeholder":
                worklist += node.all_input_nodes
                self.graph.fx_graph.erase_node(node)

    def check_replacement(self, old_node: fx.Node, new_node: fx.Node) -> None:
        """Raise `InvariantError` unless the result of `new_node` has the shapes and dtypes of that of `old_node`."""
        for meta_values in self._meta_values_by_batch:
            expected, actual = _describe_value(meta_values[old_node]), _describe_value(meta_values[new_node])
            if actual != expected:
                raise InvariantError(f"{new_node.name} is {actual}, but replaces {old_node.name}, which is {expected}")

    def find_single_user(self, node: fx.Node) -> fx.Node | None:
        """Return the only user of `node`, skipping reshapes that preserve the channel count.

        The result is None if there is not exactly one user, or if that user's input is not batch-first.
        """
        while len(node.users) == 1:
            [user] = node.users
            if user.target != aten.reshape.default:
                return user if self.is_batch_first(node) else None
            if self.get_shape(user)[-1:] != self.get_shape(node)[-1:]:
                break
            node = user
        return None

    def _infer_meta_values(self, node: fx.Node) -> fx.Node:
        with torch.device("meta"):
            for meta_values in self._meta_values_by_batch:
                if node.op == "get_attr":
                    meta_values[node] = self.graph.constants[node.name].to("meta")
                else:
                    meta_values[node] = call_node(node, *fx.map_arg((node.args, node.kwargs), meta_values.__getitem__))
        return node


def _describe_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_describe_value, value))})"
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else repr(value)


def get_ops(node: fx.Node) -> tuple[OpSchema, ...]:
    """Return the ops of `node` in execution order, or an empty tuple if its target is not a `FusedOp`."""
    return node.target.ops if isinstance(node.target, FusedOp) else ()


def has_any_op(node: fx.Node, *ops: object) -> bool:
    """Return whether `node` is a fused op that contains any of `ops`."""
    return any(op in ops for op in get_ops(node))


def get_operands(node: Any) -> dict[str, Any]:
    """Return the operands of the fused `node` by name."""
    return dict(zip(node.target.operand_names, node.args, strict=True))


def get_external_operands(node: fx.Node) -> dict[str, Any]:
    """Return the operands of the fused `node` by name, except those that a preceding op would supply after fusion."""
    input_names = ("x", *QUANTIZED_OPERAND_NAMES)
    return {name: operand for name, operand in get_operands(node).items() if name not in input_names}


def skip_reshapes(node: Any) -> fx.Node:
    """Return the source of the reshapes that end at `node`, or `node` itself if it is not a reshape."""
    while node.target == aten.reshape.default:
        node = get_input(node)
    return node


def is_call_to(node: object, *targets: object) -> bool:
    """Return whether `node` is an fx node that calls any of `targets`."""
    return isinstance(node, fx.Node) and node.target in targets


def is_permute(node: object, permutation: Sequence[int]) -> bool:
    """Return whether `node` is an fx node that permutes the axes of its input by `permutation`."""
    return is_call_to(node, aten.permute.default) and get_node_arguments(node)["dims"] == permutation


def get_fused_attributes(node: fx.Node) -> dict[str, Any]:
    """Return a copy of the attributes of the fused `node`."""
    return dict(node.kwargs)
