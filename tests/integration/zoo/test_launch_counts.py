"""CamoFormer-P's kernel launch counts. They depend only on shapes, so the layers are lowered without calibration."""

from dataclasses import asdict
from itertools import groupby

import pytest
import torch

from camoquant.compiler.cost_model import find_compute_nodes
from camoquant.compiler.onnx.conversion import convert_to_onnx
from camoquant.compiler.pipeline import compile_graph
from camoquant.frontend.capture.capture import capture_graph
from camoquant.frontend.models import load_model
from camoquant.frontend.zoo.camoformer import CamoFormer
from camoquant.ir.ops import CHANNEL_QUANTIZE, DCT_BAND_QUANTIZE, TOKEN_GROUP_QUANTIZE
from camoquant.ir.passes.common_subexpressions import eliminate_common_subexpressions
from camoquant.ir.schemas.expressions import pad_channel_count
from camoquant.quantization.bit_widths import select_bit_widths
from camoquant.quantization.lowering import QuantizedLayer, QuantizerSpec, lower_layers
from camoquant.quantization.methods.auto.config import AutoConfig
from camoquant.quantization.methods.auto.quantization_points import find_quantization_points
from camoquant.quantization.methods.auto.quantizers import ActivationQuantizer, build_quantizer_config
from camoquant.quantization.methods.axisq.config import AxisqConfig
from camoquant.quantization.methods.axisq.quantization_points import plan_quantization_points
from camoquant.quantization.methods.tdq.candidates import build_candidate_quantizers
from camoquant.quantization.methods.tdq.config import TdqConfig
from camoquant.quantization.quantization_points import prepare_graph_for_quantization

INPUT_SIZE = (384, 384)


def generate_tdq_quantizers(graph):
    """Yield (layer, quantizer spec) for each quantized layer of `graph`, as `tdq` plans them."""
    config = TdqConfig()
    for layer, bit_widths in select_bit_widths(graph, config)[0].items():
        yield (
            layer,
            QuantizerSpec(
                TOKEN_GROUP_QUANTIZE,
                asdict(build_candidate_quantizers(config, layer, bit_widths.activation_bits, 1.0)[0]),
            ),
        )


def generate_auto_quantizers(graph):
    """Yield (layer, quantizer spec) for each quantized layer of `graph`, as `auto` plans them."""
    eliminate_common_subexpressions(graph)
    for point in find_quantization_points(graph, select_bit_widths(graph, AutoConfig())[0], set()):
        quantizer = ActivationQuantizer(
            point, build_quantizer_config(point, 4, is_unsigned=False), torch.rand(2, point.channel_count)
        )
        yield from ((layer, quantizer.quantizer_spec) for layer in point.layers)


def generate_axisq_quantizers(graph):
    """Yield (layer, quantizer spec) for each quantized layer of `graph`, as `axisq` plans them."""
    prepare_graph_for_quantization(graph)
    for point in plan_quantization_points(graph, AxisqConfig())[0]:
        channel_count = point.layers[0].weight.shape[2]
        quantizer = QuantizerSpec(CHANNEL_QUANTIZE, {"channels": channel_count}, [torch.rand(5, channel_count)])
        if point.tiling:
            band_indices = torch.arange(torch.Size(point.tiling.tile_size).numel()).int()
            tables = [torch.rand(2, channel_count), band_indices, torch.rand(5, len(band_indices))]
            attributes = {"channels": channel_count, "tile": list(point.tiling.tile_size)}
            quantizer = QuantizerSpec(DCT_BAND_QUANTIZE, attributes, tables, point.tiling.token_layout)
        yield from ((layer, quantizer) for layer in point.layers)


def create_placeholder_layer(layer, quantizer):
    """Return `layer` with `quantizer` and zero-filled 4-bit packed weights."""
    output_channel_count, tap_count, channel_count = layer.weight.shape
    packed_weights = torch.zeros(
        -(-output_channel_count // 16), -(-tap_count * pad_channel_count(channel_count) // 64), 32, 4
    ).int()
    return QuantizedLayer(
        layer,
        quantizer,
        [packed_weights, torch.zeros(output_channel_count).int(), torch.ones(output_channel_count), layer.bias],
    )


@pytest.fixture(scope="module")
def camoformer_graph():
    return capture_graph(load_model(CamoFormer(), size=INPUT_SIZE))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("generate_quantizers", "max_launch_count", "max_block_launch_count"),
    [
        (generate_auto_quantizers, 420, 7),
        (generate_tdq_quantizers, 420, 7),
        (generate_axisq_quantizers, 640, 14),
    ],
)
def test_camoformer_launch_counts_are_within_their_limits(
    camoformer_graph, generate_quantizers, max_launch_count, max_block_launch_count
):
    graph = camoformer_graph.copy()
    lower_layers(graph, [create_placeholder_layer(*pair) for pair in list(generate_quantizers(graph))])
    nodes = find_compute_nodes(convert_to_onnx(compile_graph(graph, "fp16"), "fp16"))
    assert sum(launch_count for _, launch_count in nodes) <= max_launch_count

    # A standard ONNX node has no layer name, so its launches are attributed to the preceding custom node's block.
    launch_block_names, block_name = [], ""
    for node, launch_count in nodes:
        block_name = ".".join(node.name.split(".")[:3]) if node.domain else block_name
        launch_block_names += [block_name] * launch_count
    block_launch_counts = [
        len(list(block_launches))
        for block_name, block_launches in groupby(launch_block_names)
        if block_name.startswith("encoder.block")
    ]
    assert len(block_launch_counts) == 3 + 8 + 27 + 3
    assert max(block_launch_counts) <= max_block_launch_count
