"""PVTv2-B4 (Wang et al., 2022), with the state-dict keys of the original release.

Tokens have the shape [batch, height, width, channels] throughout.
"""

from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from camoquant.frontend.zoo.layers import create_depthwise_conv

HEAD_DIM = 64


class StageConfig(NamedTuple):
    """The hyperparameters of one PVTv2 stage."""

    channel_count: int
    block_count: int
    spatial_reduction_ratio: int
    """The height and width of the patches from which keys and values are computed."""
    mlp_ratio: int


B4_STAGE_CONFIGS = (
    StageConfig(64, 3, 8, 8),
    StageConfig(128, 8, 4, 8),
    StageConfig(320, 27, 2, 4),
    StageConfig(512, 3, 1, 4),
)


def _permute_to_nchw(tokens: Tensor) -> Tensor:
    return tokens.permute(0, 3, 1, 2)


def _permute_to_nhwc(feature_map: Tensor) -> Tensor:
    return feature_map.permute(0, 2, 3, 1)


def _split_heads(tokens: Tensor) -> Tensor:
    _, height, width, channel_count = tokens.shape
    return tokens.reshape(-1, height * width, channel_count // HEAD_DIM, HEAD_DIM).transpose(1, 2)


class Attention(nn.Module):
    """Spatial-reduction attention over `channel_count` channels, with keys downsampled by `reduction_ratio`."""

    def __init__(self, channel_count: int, reduction_ratio: int) -> None:
        super().__init__()
        self.q = nn.Linear(channel_count, channel_count)
        self.kv = nn.Linear(channel_count, 2 * channel_count)
        self.proj = nn.Linear(channel_count, channel_count)
        self.has_spatial_reduction = reduction_ratio > 1
        if self.has_spatial_reduction:
            self.sr = nn.Conv2d(channel_count, channel_count, reduction_ratio, reduction_ratio)
            self.norm = nn.LayerNorm(channel_count)

    def forward(self, tokens: Tensor) -> Tensor:
        query = _split_heads(self.q(tokens))
        context = (
            self.norm(_permute_to_nhwc(self.sr(_permute_to_nchw(tokens)))) if self.has_spatial_reduction else tokens
        )
        key, value = _split_heads(self.kv(context)).chunk(2, 1)
        attention_output = functional.scaled_dot_product_attention(query, key, value)
        return self.proj(attention_output.transpose(1, 2).reshape(-1, *tokens.shape[1:]))


class Mlp(nn.Module):
    """An MLP from `channel_count` through `hidden_channel_count` channels, with a depthwise convolution before GELU."""

    def __init__(self, channel_count: int, hidden_channel_count: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(channel_count, hidden_channel_count)
        self.dwconv = nn.ModuleDict({"dwconv": create_depthwise_conv(hidden_channel_count, 3, 3, bias=True)})
        self.fc2 = nn.Linear(hidden_channel_count, channel_count)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.fc2(functional.gelu(_permute_to_nhwc(self.dwconv["dwconv"](_permute_to_nchw(self.fc1(tokens))))))


class Block(nn.Module):
    """A pre-norm transformer block with the hyperparameters in `config`."""

    def __init__(self, config: StageConfig) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(config.channel_count, 1e-6)
        self.attn = Attention(config.channel_count, config.spatial_reduction_ratio)
        self.norm2 = nn.LayerNorm(config.channel_count, 1e-6)
        self.mlp = Mlp(config.channel_count, config.mlp_ratio * config.channel_count)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.attn(self.norm1(tokens))
        return tokens + self.mlp(self.norm2(tokens))


class OverlappingPatches(nn.Module):
    """An overlapping patch embedding, which converts an NCHW feature map to tokens.

    Args:
        input_channel_count: The number of channels of the feature map.
        channel_count: The number of channels of a token.
        stride: The downsampling factor. A patch has the height and width 2 × `stride` − 1.
    """

    def __init__(self, input_channel_count: int, channel_count: int, stride: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(input_channel_count, channel_count, 2 * stride - 1, stride, stride - 1)
        self.norm = nn.LayerNorm(channel_count)

    def forward(self, feature_map: Tensor) -> Tensor:
        return self.norm(_permute_to_nhwc(self.proj(feature_map)))


class Pvt(nn.Module):
    """The PVTv2-B4 backbone. Outputs the feature maps of its four stages, highest resolution first."""

    def __init__(self) -> None:
        super().__init__()
        input_channel_count = 3
        for stage_index, config in enumerate(B4_STAGE_CONFIGS, 1):
            self.add_module(
                f"patch_embed{stage_index}",
                OverlappingPatches(input_channel_count, config.channel_count, 4 if stage_index == 1 else 2),
            )
            self.add_module(f"block{stage_index}", nn.Sequential(*(Block(config) for _ in range(config.block_count))))
            self.add_module(f"norm{stage_index}", nn.LayerNorm(config.channel_count, 1e-6))
            input_channel_count = config.channel_count

    def forward(self, image: Tensor) -> list[Tensor]:
        feature_maps = [image]
        for stage_index in range(1, len(B4_STAGE_CONFIGS) + 1):
            patch_embedding, blocks, norm = (
                self.get_submodule(f"{prefix}{stage_index}") for prefix in ("patch_embed", "block", "norm")
            )
            feature_maps.append(_permute_to_nchw(norm(blocks(patch_embedding(feature_maps[-1])))))
        return feature_maps[1:]
