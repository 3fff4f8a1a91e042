"""The limits of TensorRT's parser and builder, as measured with TensorRT-RTX 1.7."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from camoquant._utils.errors import ModelError
from camoquant.ir.graph import Graph, call_node, describe_node

aten = torch.ops.aten

MAX_RANK = 8
MAX_TOP_K = 3840
MAX_POOL_WINDOW_SIZE = 99_999
"""In elements. Capture rewrites larger pooling windows, so `require_tensorrt_support` does not check this limit."""


def require_tensorrt_support(graph: Graph) -> None:
    """Raise ModelError, naming the operator and its module, if TensorRT cannot build a node of `graph`."""

    def check_node(node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = call_node(node, args, kwargs)
        outputs = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)]
        if violation := next(_list_violations(node, args, outputs), None):
            raise ModelError(
                f"{describe_node(node)} cannot be built by TensorRT: {violation}. "
                "Change the model, or deploy it with --target onnxruntime."
            )
        return result

    graph.run_on_meta_tensors(1, check_node)


def _list_violations(node: fx.Node, args: Sequence[Any], outputs: Sequence[Tensor]) -> Iterator[str]:
    for output in outputs:
        if output.ndim > MAX_RANK:
            yield f"its result has {output.ndim} axes, and the limit is {MAX_RANK}"
        if output.dtype in (torch.uint8, torch.int16):
            yield f"its result is {output.dtype}, which is unsupported inside a network (torch.int32 is supported)"
    if node.target == aten.topk.default and args[1] > MAX_TOP_K:
        yield f"k={args[1]:,} exceeds the limit of {MAX_TOP_K:,}"
    if node.target == aten.sort.default and (element_count := args[0].size(args[1] if args[1:] else -1)) > MAX_TOP_K:
        yield f"it sorts {element_count:,} elements, and the limit is {MAX_TOP_K:,}"
