"""A pass that converts transposed convolutions to quantizable layers followed by a pixel shuffle.

Along one axis with stride s, a transposed convolution computes, before its padding is cropped,

    output[q · s + r] = Σ_t input[q − t] · weight[t · s + r]

So each phase r is an ordinary convolution with ⌈kernel size / s⌉ taps, and the phases become output channels. That
form can have more multiplications and always has a copy, so a layer that stays in float keeps its own operator.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from camoquant.ir.allowlist import POINTWISE_OPS
from camoquant.ir.analysis.find_layers import find_layers, get_conv_geometry
from camoquant.ir.graph import Graph
from camoquant.ir.operands import get_node_arguments
from camoquant.ir.passes.graph_pass import GraphPass, PassManager

aten = torch.ops.aten


class _AxisPlan(NamedTuple):
    """The ordinary convolution and the crop that replace a transposed convolution along one axis."""

    stride: int
    tap_count: int
    padding: int
    crop_start: int
    extent_offset: int
    """The transposed convolution's output extent minus `stride` times its input extent."""

    def get_conv_extent(self, output_extent: int) -> int:
        """Return the output extent of the ordinary convolution, for the final `output_extent`."""
        return (output_extent - self.extent_offset) // self.stride + 2 * self.padding - self.tap_count + 1


def convert_transposed_convs(graph: Graph, is_quantized: Callable[[str], bool]) -> Graph:
    """Return a copy of a captured graph in which the transposed convolutions that will be quantized are converted.

        Before: transposed convolution -> [per-channel scale and shift] -> [activation]
        After:  convolution or Linear -> [activation] -> pixel shuffle -> [crop]

    A converted node keeps its layer name. All calls of a module are converted if any of them is quantized.

    Args:
        graph: The captured graph.
        is_quantized: Takes the name of a quantizable layer, and returns whether the calibration quantizes it.
    """
    layers, _ = find_layers(_convert_modules(graph, _find_convertible_modules(graph)))
    quantized_node_names = {layer.node.name for layer in layers if is_quantized(layer.name)}
    return _convert_modules(
        graph, {node.meta["layer"] for node in _find_convertible_nodes(graph) if node.name in quantized_node_names}
    )


def convert_calibrated_transposed_convs(graph: Graph, calibrated_graph: Graph) -> Graph:
    """Return a copy of the captured `graph` with each transposed convolution in its form in `calibrated_graph`."""
    return _convert_modules(graph, _find_convertible_modules(graph) - _find_convertible_modules(calibrated_graph))


def _find_convertible_nodes(graph: Graph) -> dict[fx.Node, list[_AxisPlan]]:
    return {node: plans for node in graph.find_calls(aten.convolution.default) if (plans := _plan_axes(graph, node))}


def _find_convertible_modules(graph: Graph) -> set[str]:
    return {node.meta["layer"] for node in _find_convertible_nodes(graph)}


def _convert_modules(graph: Graph, module_names: Collection[str]) -> Graph:
    """Return a copy of `graph` in which the convertible transposed convolutions in `module_names` are converted."""

    def convert_nodes(copied_graph: Graph) -> None:
        for node, plans in _find_convertible_nodes(copied_graph).items():
            if node.meta["layer"] in module_names:
                _convert_node(copied_graph, node, plans)

    return PassManager([GraphPass("convert_transposed_convs", convert_nodes)] if module_names else []).run(graph.copy())


def _plan_axes(graph: Graph, node: fx.Node) -> list[_AxisPlan] | None:
    """Return the plans of the height and the width, or None if `node` is no convertible transposed convolution."""
    arguments = get_node_arguments(node)
    weight = graph.get_constant(arguments["weight"])
    has_variable_bias = arguments["bias"] is not None and graph.get_constant(arguments["bias"]) is None
    if not arguments["transposed"] or arguments["groups"] != 1 or weight is None or has_variable_bias:
        return None
    if weight.ndim != 4 or len(weight) == 1:  # A convolution with one input channel stays in float.
        return None
    geometry, plans = get_conv_geometry(graph, node), []
    for axis in range(2):
        kernel_size, stride, padding = geometry.kernel_shape[axis], geometry.strides[axis], geometry.pads[axis]
        output_padding, tap_count = arguments["output_padding"][-axis], -(-kernel_size // stride)
        trailing_crop = tap_count * stride - kernel_size + padding - output_padding
        if geometry.dilations[axis] != 1 or kernel_size < stride or trailing_crop < 0:
            return None
        # Whole pixels that would be cropped at both ends are not computed.
        trim_count = min(padding // stride, trailing_crop // stride, tap_count - 1)
        extent_offset = kernel_size - stride - 2 * padding + output_padding
        plans.append(
            _AxisPlan(stride, tap_count, tap_count - 1 - trim_count, padding - trim_count * stride, extent_offset)
        )
    return plans


def _convert_node(graph: Graph, node: fx.Node, plans: list[_AxisPlan]) -> None:
    source, output_shape = node.args[0], node.meta.pop("val").shape[1:]
    weight, bias = _fold_channel_constants(graph, node)
    kernel, is_linear = _split_phases(weight, plans), all(plan.tap_count == 1 for plan in plans)
    with graph.fx_graph.inserting_before(node):
        weight_node = graph.add_constant(f"{node.name}_weight", kernel.flatten(1) if is_linear else kernel)
        bias_node = graph.add_constant(f"{node.name}_bias", bias.repeat(len(kernel) // len(bias)))
        if is_linear:
            tokens = graph.fx_graph.call_function(aten.permute.default, (source, [0, 2, 3, 1]))
            node.target, node.args = aten.linear.default, (tokens, weight_node, bias_node)
            node.meta["on_patches"] = True
        else:
            padding = [plan.padding for plan in plans]
            node.args = (source, weight_node, bias_node, [1, 1], padding, [1, 1], False, [0, 0], 1)
    node.kwargs = {}
    # An activation commutes with the shuffle, and before it can be fused into the layer.
    last_node = node
    while (user := _get_only_user(last_node)) and user.target in POINTWISE_OPS and len(user.all_input_nodes) == 1:
        last_node = user
        user.meta.pop("val", None)
    users = list(last_node.users)
    with graph.fx_graph.inserting_before(last_node.next):
        result = _insert_pixel_shuffle(graph.fx_graph, last_node, is_linear, plans, output_shape)
    for user in users:
        user.replace_input_with(last_node, result)


def _get_only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _fold_channel_constants(graph: Graph, node: fx.Node) -> tuple[Tensor, Tensor]:
    """Remove the per-channel scales and shifts after `node`, such as a BatchNorm's, and return its weight and bias."""
    arguments = get_node_arguments(node)
    weight, bias = graph.constants[arguments["weight"].name], graph.get_constant(arguments["bias"])
    bias = weight.new_zeros(weight.shape[1]) if bias is None else bias
    while (user := _get_only_user(node)) and user.target in (aten.mul.Tensor, aten.add.Tensor) and not user.kwargs:
        constant = graph.get_constant(user.args[1])
        if constant is None or constant.shape != (1, len(bias), 1, 1) or constant.dtype != weight.dtype:
            break
        if user.target == aten.mul.Tensor:
            weight, bias = weight * constant, bias * constant.flatten()
        else:
            bias = bias + constant.flatten()
        user.replace_all_uses_with(node)
        graph.fx_graph.erase_node(user)
    return weight, bias


def _split_phases(weight: Tensor, plans: list[_AxisPlan]) -> Tensor:
    """Convert `weight`, [inputs, outputs, height, width], to [row phases × column phases × outputs, inputs, *taps]."""
    rows, columns = plans
    pads = (0, -weight.shape[3] % columns.stride, 0, -weight.shape[2] % rows.stride)
    phases = functional.pad(weight, pads).unflatten(3, (-1, columns.stride)).unflatten(2, (-1, rows.stride))
    return phases.flip(2, 4).permute(3, 5, 1, 0, 2, 4).flatten(0, 2)


def _insert_pixel_shuffle(
    fx_graph: fx.Graph, phases: fx.Node, is_channels_last: bool, plans: list[_AxisPlan], output_shape: torch.Size
) -> fx.Node:
    """Insert the nodes that interleave `phases` into a feature map of `output_shape`, (channels, height, width)."""

    def insert_call(target: Any, *args: Any) -> fx.Node:
        return fx_graph.call_function(target, args)

    channel_count, *output_size = output_shape
    conv_size = [plan.get_conv_extent(extent) for plan, extent in zip(plans, output_size, strict=True)]
    shuffled_size = [extent * plan.stride for plan, extent in zip(plans, conv_size, strict=True)]
    result = phases if is_channels_last else insert_call(aten.permute.default, phases, [0, 2, 3, 1])
    if shuffled_size != conv_size:
        result = insert_call(
            aten.reshape.default, result, [-1, *conv_size, *(plan.stride for plan in plans), channel_count]
        )
        result = insert_call(aten.permute.default, result, [0, 1, 3, 2, 4, 5])
        result = insert_call(aten.reshape.default, result, [-1, *shuffled_size, channel_count])
    for axis, plan in enumerate(plans):
        if shuffled_size[axis] != output_size[axis]:
            end = plan.crop_start + output_size[axis]
            result = insert_call(aten.slice.Tensor, result, axis + 1, plan.crop_start, end)
    return insert_call(aten.permute.default, result, [0, 3, 1, 2])
