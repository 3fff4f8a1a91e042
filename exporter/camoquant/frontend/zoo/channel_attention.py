"""The channel attention layers that the CamoFormer and ESCNet decoders share."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from camoquant.frontend.zoo.layers import create_conv, create_depthwise_conv

HEAD_COUNT = 8


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channel axis of an NCHW feature map."""

    def forward(self, feature_map: Tensor) -> Tensor:
        return super().forward(feature_map.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class GatedFfn(nn.Module):
    """A GELU-gated feed-forward network from `channel_count` channels through `hidden_channel_count` and back."""

    def __init__(self, channel_count: int, hidden_channel_count: int) -> None:
        super().__init__()
        self.project_in = create_conv(channel_count, 2 * hidden_channel_count, 1, bias=False)
        self.dwconv = create_depthwise_conv(2 * hidden_channel_count, 3, 3, bias=False)
        self.project_out = create_conv(hidden_channel_count, channel_count, 1, bias=False)

    def forward(self, feature_map: Tensor) -> Tensor:
        gate, values = self.dwconv(self.project_in(feature_map)).chunk(2, 1)
        return self.project_out(functional.gelu(gate) * values)


def create_temperature_parameter() -> nn.Parameter:
    """Create the learned per-head scale of the attention scores, [heads, 1, 1], initialized to 1."""
    return nn.Parameter(torch.ones(HEAD_COUNT, 1, 1))


def compute_channel_attention(query: Tensor, key: Tensor, value: Tensor, temperature: Tensor) -> Tensor:
    """Mix the channels of each head, weighted by the softmax of the cosine similarities between channels.

    Args:
        query: The queries, [batch, channels, height, width].
        key: The keys, with the shape of `query`.
        value: The values, with the shape of `query`.
        temperature: The factor on each head's similarities, [heads, 1, 1].

    Returns:
        A feature map with the shape of `value`.
    """
    _, channel_count, height, width = value.shape
    query, key, value = (
        feature_map.reshape(-1, HEAD_COUNT, channel_count // HEAD_COUNT, height * width)
        for feature_map in (query, key, value)
    )
    similarities = functional.normalize(query, dim=3) @ functional.normalize(key, dim=3).transpose(2, 3)
    return ((similarities * temperature).softmax(3) @ value).reshape(-1, channel_count, height, width)
