"""The layers of ESCNet's edge branch and mask decoder."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from camoquant.frontend.capture.deformable import apply_deformable_conv2d
from camoquant.frontend.zoo.channel_attention import (
    ChannelNorm,
    GatedFfn,
    compute_channel_attention,
    create_temperature_parameter,
)
from camoquant.frontend.zoo.layers import create_conv, create_depthwise_conv

CHANNEL_COUNT = 128


def create_named_sequential(**layers: nn.Module) -> nn.Sequential:
    """Create a Sequential of `layers`, whose keywords become the state-dict keys."""
    return nn.Sequential(OrderedDict(layers))


def create_separable_conv(kernel_size: int) -> nn.Sequential:
    """Create a depthwise convolution of `kernel_size`, followed by a 1 × 1 convolution, BatchNorm and ReLU."""
    return create_named_sequential(
        dw=create_depthwise_conv(CHANNEL_COUNT, kernel_size, kernel_size, bias=False),
        pw=create_conv(CHANNEL_COUNT, CHANNEL_COUNT, 1, bias=False),
        bn=nn.BatchNorm2d(CHANNEL_COUNT),
        relu=nn.ReLU(),
    )


def create_bottleneck(input_channel_count: int, output_channel_count: int) -> nn.Sequential:
    """Create a two-convolution block from `input_channel_count` through 64 channels to `output_channel_count`."""
    return create_named_sequential(
        conv1=create_conv(input_channel_count, 64, 1, bias=False),
        bn=nn.BatchNorm2d(64),
        relu=nn.ReLU(),
        conv2=create_conv(64, output_channel_count, 3),
    )


class GuidedAttention(nn.Module):
    """A channel attention block whose keys and values are multiplied by an optional guide map.

    Args:
        hidden_channel_count: The hidden size of the feed-forward network.
    """

    def __init__(self, hidden_channel_count: int) -> None:
        super().__init__()
        self.temperature = create_temperature_parameter()
        self.gamma_attn, self.gamma_ffn = (nn.Parameter(torch.ones(CHANNEL_COUNT, 1, 1)) for _ in range(2))
        self.norm1, self.norm2 = ChannelNorm(CHANNEL_COUNT), ChannelNorm(CHANNEL_COUNT)
        self.qkv = create_conv(CHANNEL_COUNT, 3 * CHANNEL_COUNT, 1, bias=False)
        self.qkv_dw = create_depthwise_conv(3 * CHANNEL_COUNT, 3, 3, bias=False)
        self.proj = create_conv(CHANNEL_COUNT, CHANNEL_COUNT, 1)
        self.ffn = GatedFfn(CHANNEL_COUNT, hidden_channel_count)

    def forward(self, feature_map: Tensor, guide_map: Tensor | None = None) -> Tensor:
        query, key, value = self.qkv_dw(self.qkv(self.norm1(feature_map))).chunk(3, 1)
        if guide_map is not None:
            key, value = key * guide_map, value * guide_map
        feature_map = feature_map + self.gamma_attn * self.proj(
            compute_channel_attention(query, key, value, self.temperature)
        )
        return feature_map + self.gamma_ffn * self.ffn(self.norm2(feature_map))


class EdgeGuidedConv(nn.Module):
    """A 3 × 3 deformable convolution on `input_channel_count` channels, with offsets modulated by an edge map."""

    def __init__(self, input_channel_count: int) -> None:
        super().__init__()
        self.offset_conv, self.offset_edge = create_conv(input_channel_count, 18, 3), create_conv(1, 18, 3)
        self.deform_conv = create_conv(input_channel_count, CHANNEL_COUNT, 3)
        self.bn = nn.BatchNorm2d(CHANNEL_COUNT)

    def forward(self, feature_map: Tensor, edge_map: Tensor) -> Tensor:
        offsets = self.offset_conv(feature_map) * self.offset_edge(edge_map)
        layer = self.deform_conv
        return self.bn(apply_deformable_conv2d(feature_map, offsets, layer.weight, layer.bias, padding=(1, 1))).relu()


class Cbam(nn.Module):
    """The convolutional block attention module (CBAM): channel gating followed by spatial gating."""

    def __init__(self) -> None:
        super().__init__()
        mlp = nn.Sequential(nn.Linear(CHANNEL_COUNT, 8, bias=False), nn.ReLU(), nn.Linear(8, CHANNEL_COUNT, bias=False))
        self.channel_attention = create_named_sequential(mlp=mlp)
        self.spatial_attention = create_named_sequential(conv=create_conv(2, 1, 7))

    def forward(self, feature_map: Tensor) -> Tensor:
        pooled_features = torch.stack([feature_map.mean((2, 3)), feature_map.amax((2, 3))], 1)
        feature_map = feature_map * self.channel_attention(pooled_features).sum(1).sigmoid()[..., None, None]
        return (
            feature_map * self.spatial_attention(torch.stack([feature_map.mean(1), feature_map.amax(1)], 1)).sigmoid()
        )
