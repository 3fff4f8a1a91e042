"""ESCNet (Ye et al.) on PVTv2-B4, with its authors' state-dict keys."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from camoquant.frontend.zoo.escnet_modules import (
    CHANNEL_COUNT,
    Cbam,
    EdgeGuidedConv,
    GuidedAttention,
    create_bottleneck,
    create_named_sequential,
    create_separable_conv,
)
from camoquant.frontend.zoo.layers import create_conv, create_conv_bn_relu, create_upsample_2x, resize_feature_map
from camoquant.frontend.zoo.pvt import B4_STAGE_CONFIGS, Pvt

TILE_COUNTS_PER_AXIS = (32, 16, 8, 4)
"""The number of image tiles per axis at each pyramid level, so that a tile has the size of the level's feature map."""

TILE_CHANNEL_COUNT = 32
GRAYSCALE_WEIGHTS = (0.2989, 0.587, 0.114)


class EdgeBranch(nn.Module):
    """Predicts edge logits at the input resolution from the feature pyramid, ordered coarsest first."""

    def __init__(self) -> None:
        super().__init__()
        self.inject_top = nn.ModuleList(
            create_named_sequential(
                reduce=nn.Sequential(
                    *create_conv_bn_relu(2 * CHANNEL_COUNT, CHANNEL_COUNT, 1),
                    create_conv(CHANNEL_COUNT, CHANNEL_COUNT, 3),
                )
            )
            for _ in range(3)
        )
        self.refine = nn.ModuleList(create_separable_conv(3) for _ in range(3))
        self.attn = nn.ModuleList(GuidedAttention(CHANNEL_COUNT) for _ in range(3))
        self.merge_mid = create_conv(2 * CHANNEL_COUNT, CHANNEL_COUNT, 3)
        self.edge_fusion = create_conv(3 * CHANNEL_COUNT, CHANNEL_COUNT, 3)
        self.out = create_conv(CHANNEL_COUNT, 1, 1)

    def forward(self, pyramid: Sequence[Tensor], image: Tensor) -> Tensor:
        coarser_features = coarsest_features = pyramid[0]
        refined_features = []
        for level_features, injection, refinement in zip(pyramid[1:], self.inject_top, self.refine, strict=True):
            injected_features = injection(
                torch.cat([level_features, resize_feature_map(coarsest_features, level_features)], 1)
            )
            refined_features.append(
                injected_features + refinement(resize_feature_map(coarser_features, level_features))
            )
            coarser_features = injected_features
        coarse_features, middle_features, fine_features = refined_features
        merged_features = self.merge_mid(
            resize_feature_map(
                torch.cat([middle_features, self.attn[0](resize_feature_map(coarse_features, middle_features))], 1),
                fine_features,
            )
        )
        fused_features = self.edge_fusion(
            torch.cat(
                [
                    self.attn[2](merged_features),
                    fine_features,
                    self.attn[1](resize_feature_map(middle_features, fine_features)),
                ],
                1,
            )
        )
        # A 1 × 1 convolution commutes with the resize, and costs 1/16 as much before the resize.
        return resize_feature_map(self.out(fused_features), image)


class FeatureEnhancement(nn.Module):
    """An edge-guided deformable convolution, followed by cascaded separable convolutions of four kernel sizes."""

    def __init__(self) -> None:
        super().__init__()
        self.dwconv = EdgeGuidedConv(CHANNEL_COUNT + TILE_CHANNEL_COUNT)
        self.branches = nn.ModuleList(map(create_separable_conv, (1, 3, 5, 7)))
        self.fuse = create_conv(4 * CHANNEL_COUNT, CHANNEL_COUNT, 1)

    def forward(self, feature_map: Tensor, edge_map: Tensor) -> Tensor:
        feature_map = self.dwconv(feature_map, resize_feature_map(edge_map, feature_map))
        branch_outputs: list[Tensor] = []
        for branch in self.branches:
            branch_outputs.append(branch(feature_map + branch_outputs[-1] if branch_outputs else feature_map))
        return self.fuse(torch.cat(branch_outputs, 1)) + feature_map


class DecodeBlock(nn.Module):
    """Fuses three attention branches, guided by the mask prediction, the edge map and the texture map."""

    def __init__(self) -> None:
        super().__init__()
        self.edge_weight, self.texture_weight = (nn.Parameter(torch.tensor(1.0)) for _ in range(2))
        self.mask_attn, self.edge_attn, self.texture_attn = (GuidedAttention(2 * CHANNEL_COUNT) for _ in range(3))
        self.fusion = create_conv(3 * CHANNEL_COUNT, CHANNEL_COUNT, 3)
        self.refine = Cbam()

    def forward(self, feature_map: Tensor, logits: Tensor, edge_map: Tensor, texture_map: Tensor) -> Tensor:
        attention_outputs = [
            self.mask_attn(feature_map, resize_feature_map(logits.detach(), feature_map)),
            self.edge_weight * self.edge_attn(feature_map, resize_feature_map(edge_map.detach(), feature_map)),
            self.texture_weight * self.texture_attn(feature_map, resize_feature_map(texture_map, feature_map)),
        ]
        return self.refine(self.fusion(torch.cat(attention_outputs, 1)))


class MaskDecoder(nn.Module):
    """The coarse-to-fine decoder, which predicts mask logits from the feature pyramid, the edge map and the image."""

    laplacian: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.patch_projs = nn.ModuleList(
            create_bottleneck(3 * tile_count * tile_count, TILE_CHANNEL_COUNT) for tile_count in TILE_COUNTS_PER_AXIS
        )
        self.fem_layers = nn.ModuleList(FeatureEnhancement() for _ in TILE_COUNTS_PER_AXIS)
        self.coarse_head = create_bottleneck(CHANNEL_COUNT, CHANNEL_COUNT)
        self.decode_blocks = nn.ModuleList(DecodeBlock() for _ in range(3))
        self.mask_heads = nn.ModuleList(create_conv(CHANNEL_COUNT, 1, 1) for _ in range(3))
        self.upsample_refine = nn.Sequential(
            create_upsample_2x(), *create_conv_bn_relu(CHANNEL_COUNT, 64, 1, bias=True)
        )
        self.final_mask_head = nn.Sequential(
            create_upsample_2x(), *create_conv_bn_relu(64, 64, 3, bias=True), create_conv(64, 1, 1)
        )
        laplacian = torch.ones(1, 1, 5, 5)
        laplacian[..., 2, 2] = -24
        self.register_buffer("laplacian", laplacian / 48, persistent=False)

    def forward(self, pyramid: Sequence[Tensor], edge_map: Tensor, image: Tensor) -> Tensor:
        enhanced_features = (
            enhancement(
                torch.cat([level_features, projection(_stack_tiles_as_channels(image, tile_count))], 1), edge_map
            )
            for level_features, tile_count, projection, enhancement in zip(
                pyramid, TILE_COUNTS_PER_AXIS, self.patch_projs, self.fem_layers, strict=True
            )
        )
        feature_map = self.coarse_head(next(enhanced_features))
        grayscale_image = (
            GRAYSCALE_WEIGHTS[0] * image[:, :1]
            + GRAYSCALE_WEIGHTS[1] * image[:, 1:2]
            + GRAYSCALE_WEIGHTS[2] * image[:, 2:]
        )
        texture_map = functional.conv2d(functional.pad(grayscale_image, [2] * 4, "reflect"), self.laplacian)
        for level_features, head, block in zip(enhanced_features, self.mask_heads, self.decode_blocks, strict=True):
            feature_map = block(
                resize_feature_map(feature_map, level_features) + level_features,
                head(feature_map),
                edge_map,
                texture_map,
            )
        return self.final_mask_head(self.upsample_refine(feature_map))


def _stack_tiles_as_channels(image: Tensor, tile_count: int) -> Tensor:
    """Split `image` into `tile_count`² contiguous tiles, stacked as channels. pixel_unshuffle would interleave them."""
    height, width = image.shape[2] // tile_count, image.shape[3] // tile_count
    return (
        image.reshape(-1, 3 * tile_count, height, tile_count, width)
        .transpose(2, 3)
        .reshape(-1, 3 * tile_count**2, height, width)
    )


class EscNet(nn.Module):
    """ESCNet. Outputs logits at the input resolution."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = create_named_sequential(backbone=Pvt())
        self.channel_align = nn.ModuleList(
            create_named_sequential(proj=create_conv_bn_relu(config.channel_count, CHANNEL_COUNT, 1, bias=True))
            for config in reversed(B4_STAGE_CONFIGS)
        )
        self.edge_branch = EdgeBranch()
        self.mask_decoder = MaskDecoder()

    def forward(self, image: Tensor) -> Tensor:
        pyramid = [
            alignment(feature_map)
            for alignment, feature_map in zip(self.channel_align, reversed(self.encoder(image)), strict=True)
        ]
        return self.mask_decoder(pyramid, self.edge_branch(pyramid, image).sigmoid(), image)
