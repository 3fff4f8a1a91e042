"""Tests of graph capture: layer discovery, batch norm folding, token positions and unsupported operators."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from camoquant._utils.errors import ModelError
from camoquant.frontend.capture.capture import capture_graph
from camoquant.frontend.models import load_model
from camoquant.frontend.zoo.swin import Block, partition_windows
from camoquant.ir.analysis.find_layers import find_layers
from camoquant.ir.analysis.token_positions import compute_token_positions
from camoquant.serialization.graph_json import StoredGraph, deserialize_graph, serialize_graph
from support.tiny import INPUT_SIZE, Lambda, create_tiny_model


def capture_verified_graph(module, size=8):
    """Capture `module` at input `size` and return the graph.

    After a JSON round trip, the graph must match the module at batch sizes that capture did not trace.
    """
    model = load_model(module, size=size)
    graph = capture_graph(model)
    deserialized_graph = deserialize_graph(
        StoredGraph.model_validate_json(serialize_graph(graph).model_dump_json()),
        graph.constants,
        graph.signature,
    )
    for batch_size in (1, 3):
        image = torch.randn(batch_size, 3, *model.processing.size)
        torch.testing.assert_close(deserialized_graph.run(image), model(image), rtol=1e-4, atol=1e-4)
    return graph


def create_trained_batch_norm(channel_count):
    """Return a batch norm over `channel_count` channels with random statistics and affine parameters."""
    batch_norm = nn.BatchNorm2d(channel_count)
    for tensor in (batch_norm.running_mean, batch_norm.running_var, batch_norm.weight.data, batch_norm.bias.data):
        tensor.uniform_(0.5, 2)
    return batch_norm


def test_layers_are_found_and_named():
    layers, float_layer_reasons = find_layers(capture_verified_graph(create_tiny_model(), INPUT_SIZE))
    assert [layer.name for layer in layers] == ["stem.0", "patches", "qkv", "mlp.0", "mlp.2", "dilated", "head"]
    assert [layer.name for layer in layers if layer.geometry] == ["stem.0", "dilated"]
    assert [layer.name for layer in layers if layer.is_stem] == ["stem.0"]
    assert float_layer_reasons == {"depthwise": "depthwise convolution"}


def test_batch_norm_is_folded_only_into_a_layer_with_a_single_user():
    def forward(module, x):
        shared_output = module.second_conv(module.folded_norm(module.first_conv(module.input_norm(x))))
        return shared_output + module.unfolded_norm(shared_output)

    norms = {
        "input_norm": create_trained_batch_norm(3),
        "folded_norm": create_trained_batch_norm(4),
        "unfolded_norm": create_trained_batch_norm(1),
    }
    graph = capture_verified_graph(
        Lambda(forward, first_conv=nn.Conv2d(3, 4, 3, padding=1), second_conv=nn.Conv2d(4, 1, 3), **norms)
    )
    assert len(graph.find_calls(torch.ops.aten.mul.Tensor)) == 2


def test_equivalent_forms_of_linear_and_conv_are_found_as_layers():
    def forward(module, x):
        tokens = module.same_padding_conv(x).flatten(2).transpose(1, 2) @ module.matrix
        tokens = module.shared_linear(
            module.shared_linear(module.attention(tokens, tokens, tokens, need_weights=False)[0])
        )
        return module.weight_norm_linear(tokens.masked_fill(tokens > 9, -torch.inf)).view(-1, 8, 8)

    module = Lambda(
        forward,
        same_padding_conv=nn.Conv2d(3, 6, 2, padding="same"),
        matrix=nn.Parameter(torch.randn(6, 8)),
        attention=nn.MultiheadAttention(8, 2, batch_first=True),
        shared_linear=nn.Linear(8, 8),
        weight_norm_linear=nn.utils.parametrizations.weight_norm(nn.Linear(8, 1)),
    )
    with pytest.warns(UserWarning, match="padding='same'"):
        layers, float_layer_reasons = find_layers(capture_verified_graph(module))
    assert len({layer.name for layer in layers}) == 7
    assert not float_layer_reasons


def test_each_float_layer_has_a_reason():
    def forward(module, x):
        x = module.grouped(module.transposed(x))
        x = functional.interpolate(x[..., 1:], (16, 16), mode="bicubic", antialias=True)
        return module.conv1d(x.flatten(2)).unflatten(2, (16, 16))

    layers = {
        "transposed": nn.ConvTranspose2d(3, 4, 2, 2),
        "grouped": nn.Conv2d(4, 4, 1, groups=2),
        "conv1d": nn.Conv1d(4, 1, 1),
    }
    assert list(find_layers(capture_verified_graph(Lambda(forward, **layers)))[1].values()) == [
        "transposed convolution",
        "grouped convolution",
        "a fixed transform, such as resampling or a DFT",
        "1-D convolution",
    ]


def test_unsupported_operator_error_names_the_module():
    module = nn.Sequential(nn.Conv2d(3, 1, 1), Lambda(lambda _, x: x.lgamma()))
    with pytest.raises(ModelError, match=r"aten\.lgamma\.default, in 1,"):
        capture_graph(load_model(module, size=8))


def test_token_positions_propagate_through_shifted_windows():
    def forward(module, x):
        return module.block(module.embed(x).permute(0, 2, 3, 1)).mean(-1)

    graph = capture_verified_graph(
        Lambda(forward, embed=nn.Conv2d(3, 8, 2, 2), block=Block(8, 2, 8, 4, is_shifted=True)), 16
    )
    layers, _ = find_layers(graph)
    positions = {
        layer.name: token_positions for layer, token_positions in compute_token_positions(graph, layers).items()
    }
    centers = (torch.arange(8) + 0.5) / 8
    grid = centers[:, None] + 1j * centers
    windowed_positions = partition_windows(grid.roll((-2, -2), (0, 1))[None, :, :, None], 4)
    for name, expected in {
        "embed": grid,
        "block.attn.qkv": windowed_positions,
        "block.attn.proj": windowed_positions,
        "block.mlp.fc2": grid,
    }.items():
        torch.testing.assert_close(positions[name], expected.flatten())


def test_squeeze_without_a_dimension_keeps_the_batch_axis():
    capture_verified_graph(Lambda(lambda module, x: module.conv(x).squeeze(), conv=nn.Conv2d(3, 1, 1)))


def test_matmuls_with_weights_are_reported_but_attention_is_not():
    def forward(module, x):
        tokens = module.left_weight @ torch.einsum("bchw,oc->bohw", x, module.channel_weight).flatten(2)
        return tokens @ tokens.transpose(1, 2)

    module = Lambda(
        forward, channel_weight=nn.Parameter(torch.randn(4, 3) / 9), left_weight=nn.Parameter(torch.randn(5, 4))
    )
    assert [reason[:22] for reason in find_layers(capture_verified_graph(module))[1].values()] == [
        "a matmul with a weight"
    ] * 2
