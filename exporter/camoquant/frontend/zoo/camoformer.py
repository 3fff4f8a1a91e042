"""CamoFormer-P (Yin et al., 2024), with its authors' state-dict keys."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from camoquant.frontend.zoo.channel_attention import (
    ChannelNorm,
    GatedFfn,
    compute_channel_attention,
    create_temperature_parameter,
)
from camoquant.frontend.zoo.layers import create_conv, create_conv_bn_relu, create_depthwise_conv, resize_feature_map
from camoquant.frontend.zoo.pvt import B4_STAGE_CONFIGS, Pvt

CHANNEL_COUNT = 128


class MaskedAttention(nn.Module):
    """Channel attention whose queries and keys are multiplied by an optional spatial mask."""

    def __init__(self) -> None:
        super().__init__()
        self.temperature = create_temperature_parameter()
        self.qkv_0, self.qkv_1, self.qkv_2 = (
            create_conv(CHANNEL_COUNT, CHANNEL_COUNT, 1, bias=False) for _ in range(3)
        )
        self.qkv1conv, self.qkv2conv, self.qkv3conv = (
            create_depthwise_conv(CHANNEL_COUNT, 3, 3, bias=False) for _ in range(3)
        )
        self.project_out = create_conv(CHANNEL_COUNT, CHANNEL_COUNT, 1, bias=False)

    def forward(self, feature_map: Tensor, mask: Tensor | None) -> Tensor:
        query, key = self.qkv1conv(self.qkv_0(feature_map)), self.qkv2conv(self.qkv_1(feature_map))
        if mask is not None:
            query, key = query * mask, key * mask
        return self.project_out(
            compute_channel_attention(query, key, self.qkv3conv(self.qkv_2(feature_map)), self.temperature)
        )


class Transformer(nn.Module):
    """A pre-norm transformer block of masked channel attention and a gated feed-forward network."""

    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = (nn.Sequential(OrderedDict(body=ChannelNorm(CHANNEL_COUNT))) for _ in range(2))
        self.attn = MaskedAttention()
        self.ffn = GatedFfn(CHANNEL_COUNT, 4 * CHANNEL_COUNT)

    def forward(self, feature_map: Tensor, mask: Tensor | None = None) -> Tensor:
        feature_map = feature_map + self.attn(self.norm1(feature_map), mask)
        return feature_map + self.ffn(self.norm2(feature_map))


class SeparableAttention(nn.Module):
    """Separate attention over the background, the foreground and the full map, masked by a coarser prediction."""

    def __init__(self) -> None:
        super().__init__()
        self.B_TA, self.F_TA, self.TA = (Transformer() for _ in range(3))
        self.Fuse = create_conv(3 * CHANNEL_COUNT, CHANNEL_COUNT, 3)
        self.Fuse2 = nn.Sequential(
            create_conv(CHANNEL_COUNT, CHANNEL_COUNT, 1),
            *create_conv_bn_relu(CHANNEL_COUNT, CHANNEL_COUNT, 3, bias=True),
        )

    def forward(self, feature_map: Tensor, lateral_features: Tensor, logits: Tensor) -> Tensor:
        mask = logits.sigmoid().detach()
        attention_output = self.Fuse(
            torch.cat([self.B_TA(feature_map, 1 - mask), self.F_TA(feature_map, mask), self.TA(feature_map)], 1)
        )
        return self.Fuse2(lateral_features + lateral_features * attention_output)


class Decoder(nn.Module):
    """The decoder, which refines a coarse prediction through four `SeparableAttention` stages."""

    def __init__(self) -> None:
        super().__init__()
        self.side_conv4, self.side_conv3, self.side_conv2, self.side_conv1 = (
            create_conv(config.channel_count, CHANNEL_COUNT, 3) for config in B4_STAGE_CONFIGS
        )
        self.conv_block = nn.Sequential()
        conv_shapes = [
            (3 * CHANNEL_COUNT, CHANNEL_COUNT, 3),
            (CHANNEL_COUNT, 2 * CHANNEL_COUNT, 5),
            (2 * CHANNEL_COUNT, CHANNEL_COUNT, 3),
        ]
        for index, shape in enumerate(conv_shapes, 1):
            self.conv_block.add_module(f"conv{index}", create_conv(*shape, bias=False))
            self.conv_block.add_module(f"bn{index}", nn.BatchNorm2d(shape[1]))
        self.fuse1, self.fuse2, self.fuse3 = (
            create_conv_bn_relu(2 * CHANNEL_COUNT, CHANNEL_COUNT, 3) for _ in range(3)
        )
        self.MSA5, self.MSA4, self.MSA3, self.MSA2 = (SeparableAttention() for _ in range(4))
        self.predtrans5, self.predtrans4, self.predtrans3, self.predtrans2, self.predtrans1 = (
            create_conv(CHANNEL_COUNT, 1, 3) for _ in range(5)
        )

    def forward(
        self, stage1_features: Tensor, stage2_features: Tensor, stage3_features: Tensor, stage4_features: Tensor
    ) -> Tensor:
        lateral_maps = [
            resize_feature_map(self.side_conv1(stage4_features), stage3_features),
            self.side_conv2(stage3_features),
            resize_feature_map(self.side_conv3(stage2_features), stage3_features),
        ]
        feature_map = fused_features = self.conv_block(torch.cat(lateral_maps, 1))
        decoder_stages = (
            (self.MSA5, self.fuse1, self.predtrans5),
            (self.MSA4, self.fuse2, self.predtrans4),
            (self.MSA3, self.fuse3, self.predtrans3),
        )
        for lateral_features, (attention, fusion, prediction_head) in zip(lateral_maps, decoder_stages, strict=True):
            feature_map = attention(
                feature_map, fusion(torch.cat([lateral_features, fused_features], 1)), prediction_head(feature_map)
            )
        feature_map = resize_feature_map(feature_map, stage1_features)
        return self.predtrans1(self.MSA2(feature_map, self.side_conv4(stage1_features), self.predtrans2(feature_map)))


class CamoFormer(nn.Module):
    """CamoFormer-P. Outputs logits at 1/4 of the input resolution, which its authors resize directly to image size."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = Pvt()
        self.decoder = Decoder()

    def forward(self, image: Tensor) -> Tensor:
        return self.decoder(*self.encoder(image))
