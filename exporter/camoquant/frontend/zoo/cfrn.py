"""CFRN (Song et al.), with its authors' state-dict keys. The input size is fixed at 384 × 384."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from camoquant.frontend.zoo.layers import create_conv, create_depthwise_conv, upsample_feature_map
from camoquant.frontend.zoo.swin import Swin

IMAGE_SIZE = 384
OUTPUT_GRID_SIZE = IMAGE_SIZE // 4
CHANNEL_COUNT = 32
NORM_GROUP_COUNT = 32
BRANCH_KERNEL_SIZES_AND_DILATIONS = ((7, 4), (11, 8), (21, 18))
"""For each branch, the kernel size of its strip convolutions and the dilation of its 3 × 3 convolution."""


class TappedSwin(Swin):
    """A Swin-B backbone that outputs five normalized feature maps."""

    def __init__(self) -> None:
        super().__init__(IMAGE_SIZE, channel_count=128, depths=(2, 2, 18, 2), window_size=12)
        self.norm5, self.norm1, self.norm2, self.norm3, self.norm4 = map(nn.LayerNorm, (128, 256, 512, 1024, 1024))
        self.norm, self.head = nn.LayerNorm(1024), nn.Linear(1024, 1000)  # Unused, but in every checkpoint.

    def forward(self, image: Tensor) -> list[Tensor]:
        stage1_tokens, stage2_tokens, stage3_tokens, stage4_tokens = self.compute_stage_tokens(image)
        tokens = (
            self.norm5(stage1_tokens.input_tokens),
            self.norm1(stage2_tokens.input_tokens),
            self.norm2(stage3_tokens.input_tokens),
            self.norm3(stage4_tokens.output_tokens),
            self.norm4(stage4_tokens.input_tokens),
        )
        return [stage_features.permute(0, 3, 1, 2) for stage_features in tokens]


class StripBranches(nn.Module):
    """Parallel branches of horizontal, vertical and dilated convolutions over `channel_count` channels."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.conv0 = create_conv(channel_count, channel_count, 3)
        for branch_index, (kernel_size, dilation) in enumerate(BRANCH_KERNEL_SIZES_AND_DILATIONS):
            self.add_module(f"conv{branch_index}_1", create_depthwise_conv(channel_count, 1, kernel_size, bias=True))
            self.add_module(f"conv{branch_index}_2", create_depthwise_conv(channel_count, kernel_size, 1, bias=True))
            self.add_module(f"conv{branch_index}_3", create_conv(channel_count, channel_count, 3, dilation=dilation))
        self.conv3 = create_conv(channel_count, channel_count, 1)

    def forward(self, feature_map: Tensor) -> Tensor:
        output = feature_map = self.conv0(feature_map)
        for branch_index in range(len(BRANCH_KERNEL_SIZES_AND_DILATIONS)):
            horizontal_conv, vertical_conv, dilated_conv = (
                self.get_submodule(f"conv{branch_index}_{conv_index}") for conv_index in (1, 2, 3)
            )
            output = output + dilated_conv(vertical_conv(horizontal_conv(feature_map)))
        return self.conv3(output)


class Enhancement(nn.Module):
    """A feature enhancement block that projects `channel_count` channels to `CHANNEL_COUNT`."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.proj_1, self.proj_2 = (
            create_conv(channel_count, channel_count, 1),
            create_conv(channel_count, channel_count, 1),
        )
        self.spatial_gating_unit = StripBranches(channel_count)
        self.GN = nn.GroupNorm(NORM_GROUP_COUNT, channel_count)
        self.proj_3, self.proj_4 = (
            create_conv(channel_count, 4 * channel_count, 1),
            create_conv(4 * channel_count, CHANNEL_COUNT, 1),
        )

    def forward(self, feature_map: Tensor) -> Tensor:
        feature_map = self.GN(
            feature_map + self.proj_2(self.spatial_gating_unit(functional.gelu(self.proj_1(feature_map))))
        )
        return self.proj_4(functional.gelu(self.proj_3(feature_map)))


class FourierSampler(nn.Module):
    """Encodes each output grid position by its cell's features and by Fourier features of its offset in that cell."""

    def __init__(self) -> None:
        super().__init__()
        self.fc = create_conv(CHANNEL_COUNT, CHANNEL_COUNT, 3)
        self.imnet = nn.Sequential()  # Unused, but in every checkpoint.
        for input_channel_count, output_channel_count in ((1072, 512), (512, 256), (256, 256)):
            self.imnet.extend(
                nn.Sequential(
                    nn.Conv1d(input_channel_count, output_channel_count, 1),
                    nn.BatchNorm1d(output_channel_count),
                    nn.ReLU(),
                )
            )
        self.imnet.append(nn.Conv1d(256, 1, 1))

    def forward(self, feature_map: Tensor) -> list[Tensor]:
        scale_factor = OUTPUT_GRID_SIZE // feature_map.shape[2]
        amplitude, feature_map = (
            functional.interpolate(coarse_map, scale_factor=scale_factor)
            for coarse_map in (self.fc(feature_map), feature_map)
        )
        cell_offsets = (
            2 * (torch.arange(OUTPUT_GRID_SIZE, device=feature_map.device, dtype=feature_map.dtype) % scale_factor) + 1
        ) / scale_factor - 1
        offsets = torch.stack(torch.meshgrid(cell_offsets, cell_offsets, indexing="ij"))
        phases = feature_map[:, 0::2] * (torch.pi * offsets[0]) + feature_map[:, 1::2] * (torch.pi * offsets[1])
        return [
            offsets.expand(feature_map.shape[0], -1, -1, -1),
            amplitude * torch.cat([phases.cos(), phases.sin()], 1),
            feature_map,
        ]


class Cfrn(nn.Module):
    """CFRN. Outputs logits at the input resolution."""

    def __init__(self) -> None:
        super().__init__()
        self.swin = nn.ModuleDict({"swin_encoder": TappedSwin()})
        self.eem1_1, self.eem2_1, self.eem3_1, self.eem4_1, self.eem5_1 = map(Enhancement, (128, 256, 512, 1024, 1024))
        self.ND = nn.ModuleDict({"ifa": FourierSampler()})
        feature_count = 5 * (2 + 2 * CHANNEL_COUNT)
        self.imnet2 = nn.Sequential(
            create_conv(feature_count, feature_count, 1),
            create_conv(feature_count, 256, 1),
            nn.GroupNorm(NORM_GROUP_COUNT, 256),
            nn.GELU(),
            create_conv(256, 256, 1),
            nn.GroupNorm(NORM_GROUP_COUNT, 256),
            create_conv(256, 1, 1),
        )

    def forward(self, image: Tensor) -> Tensor:
        enhancements = (self.eem5_1, self.eem4_1, self.eem3_1, self.eem2_1, self.eem1_1)
        modules_and_features = zip(enhancements, reversed(self.swin["swin_encoder"](image)), strict=True)
        features = [
            encoding
            for enhancement, stage_features in modules_and_features
            for encoding in self.ND["ifa"](enhancement(stage_features))
        ]
        return upsample_feature_map(self.imnet2(torch.cat(features, 1)), 4)
