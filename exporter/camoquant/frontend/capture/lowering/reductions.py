"""Lowering rules for reductions, order statistics and distances."""

from typing import Any

import torch
from torch import Tensor

from camoquant.frontend.capture.lowering.rules import OperatorCall, register_rule


@register_rule("argmax argmin")
def lower_arg_extremum(call: OperatorCall) -> Tensor:
    reduce_op = torch.max if call.name == "argmax" else torch.min
    values = call.input.float() if not call.input.is_floating_point() else call.input
    if call["dim"] is not None:
        return reduce_op(values, call["dim"], call["keepdim"]).indices
    return reduce_op(values.flatten(), 0).indices.reshape([1] * values.ndim if call["keepdim"] else [])


@register_rule("any any.dim any.dims")
def lower_any(call: OperatorCall) -> Tensor:
    axes, is_nonzero = call.arguments.get("dim"), call.input.bool()
    if axes == [] or not is_nonzero.ndim:
        return is_nonzero
    return (
        is_nonzero.int().amax(
            list(range(is_nonzero.ndim)) if axes is None else axes, call.arguments.get("keepdim", False)
        )
        > 0
    )


@register_rule("max min median prod")
@register_rule("mean", is_for_lifting=True)
def lower_full_reduction(call: OperatorCall) -> Tensor:
    values = call.input.to(call.arguments.get("dtype") or call.input.dtype)
    result = getattr(torch, call.name)(values.flatten(), 0)
    return result if isinstance(result, Tensor) else result[0]


@register_rule("sort.stable")
def lower_stable_sort(call: OperatorCall) -> Any:
    """Use the default sort, which is exported as ONNX's TopK and is therefore stable."""
    return torch.ops.aten.sort.default(call.input, call["dim"], call["descending"])


@register_rule("kthvalue median.dim")
def lower_order_statistic(call: OperatorCall) -> Any:
    axis = call["dim"]
    rank = call.arguments.get("k") or (call.input.size(axis) + 1) // 2
    results = [result.narrow(axis, rank - 1, 1) for result in call.input.topk(rank, axis, largest=False)]
    return [result if call["keepdim"] else result.squeeze(axis) for result in results]


@register_rule("cumprod")
def lower_cumprod(call: OperatorCall) -> Tensor:
    """Compute a parallel prefix scan, with one multiplication for each doubling of `span`."""
    values = call.input.to(call["dtype"] or call.input.dtype).movedim(call["dim"], -1)
    span = 1
    while span < values.shape[-1]:
        values = torch.cat([values[..., :span], values[..., span:] * values[..., :-span]], -1)
        span *= 2
    return values.movedim(-1, call["dim"])


@register_rule("_cdist_forward")
def lower_cdist(call: OperatorCall) -> Tensor:
    return torch.linalg.vector_norm(call["x1"].unsqueeze(-2) - call["x2"].unsqueeze(-3), call["p"], -1)


@register_rule("_pdist_forward")
def lower_pdist(call: OperatorCall) -> Tensor:
    rows, columns = torch.triu_indices(len(call.input), len(call.input), 1)
    return torch.linalg.vector_norm(call.input[rows] - call.input[columns], call["p"], -1)
