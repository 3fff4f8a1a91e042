"""Single-class networks from timm, torchvision and transformers, with random weights.

The kernels and fusions were developed with `DEVELOPMENT_IMAGE_SIZES`' networks in view. `HELD_OUT_IMAGE_SIZES`'
networks are only timed, so they show how the speed generalizes. The factory of the network `a-b` is `build_a_b`.
"""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

DEVELOPMENT_IMAGE_SIZES = {
    "segformer-b2": 384,
    "deeplabv3-resnet50": 384,
    "vit-base": 384,
    "convnext-tiny": 384,
    "lraspp-mobilenet-v3": 384,
}
HELD_OUT_IMAGE_SIZES = {
    "swin-tiny": 224,
    "efficientnet-b0": 384,
    "eva02-small": 336,
    "fcn-resnet50": 384,
    "mobilevit-deeplabv3": 384,
}
PYRAMID_CHANNEL_COUNT, PYRAMID_GROUP_COUNT = 128, 32


class LinearHeadVit(nn.Module):
    """A timm ViT `backbone` with a 1 × 1 convolution on its last feature map, which has `channel_count` channels."""

    def __init__(self, backbone: nn.Module, channel_count: int) -> None:
        super().__init__()
        self.backbone, self.head = backbone, nn.Conv2d(channel_count, 1, 1)
        nn.init.normal_(backbone.cls_token, std=0.02)  # timm's 1e-6 underflows FP16, unlike a trained class token.

    def forward(self, image: Tensor) -> Tensor:
        return self.head(self.backbone.forward_intermediates(image, 1, intermediates_only=True)[0])


class FeaturePyramidNetwork(nn.Module):
    """A `backbone` with a top-down decoder that uses GroupNorm.

    The backbone returns feature maps with `channel_counts` channels, from the largest map to the smallest: as a list
    (timm), or as the attribute `feature_maps` (transformers).
    """

    def __init__(self, backbone: nn.Module, channel_counts: Sequence[int]) -> None:
        super().__init__()
        self.backbone = backbone
        self.laterals = nn.ModuleList(nn.Conv2d(count, PYRAMID_CHANNEL_COUNT, 1) for count in channel_counts)
        self.refinements = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(PYRAMID_CHANNEL_COUNT, PYRAMID_CHANNEL_COUNT, 3, padding=1, bias=False),
                nn.GroupNorm(PYRAMID_GROUP_COUNT, PYRAMID_CHANNEL_COUNT),
                nn.ReLU(),
            )
            for _ in channel_counts[1:]
        )
        self.head = nn.Conv2d(PYRAMID_CHANNEL_COUNT, 1, 1)

    def forward(self, image: Tensor) -> Tensor:
        output = self.backbone(image)
        feature_maps = getattr(output, "feature_maps", output)
        result = self.laterals[-1](feature_maps[-1])
        for index in reversed(range(len(self.refinements))):
            lateral = self.laterals[index](feature_maps[index])
            result = functional.interpolate(result, lateral.shape[-2:], mode="bilinear")
            result = self.refinements[index](lateral + result)
        return self.head(result)


def build_segformer_b2() -> nn.Module:
    """Create SegFormer-B2 from transformers."""
    import transformers

    config = transformers.SegformerConfig(
        depths=[3, 4, 6, 3], hidden_sizes=[64, 128, 320, 512], decoder_hidden_size=768, num_labels=1
    )
    return transformers.SegformerForSemanticSegmentation(config)


def build_deeplabv3_resnet50() -> nn.Module:
    """Create DeepLabV3 with a ResNet-50 backbone from torchvision."""
    from torchvision.models import segmentation

    return segmentation.deeplabv3_resnet50(weights_backbone=None, num_classes=1)


def build_vit_base() -> nn.Module:
    """Create ViT-B/16 for 384 × 384 images from timm, with a linear head."""
    import timm

    return LinearHeadVit(timm.create_model("vit_base_patch16_384", num_classes=0), 768)


def build_convnext_tiny() -> nn.Module:
    """Create ConvNeXt-T from timm, with a feature pyramid."""
    import timm

    # With the default LayerScale of 1e-6, no block affects the output, so `auto` would give all of them few bits.
    backbone = timm.create_model("convnext_tiny", features_only=True, ls_init_value=0.5)
    return FeaturePyramidNetwork(backbone, backbone.feature_info.channels())


def build_lraspp_mobilenet_v3() -> nn.Module:
    """Create LR-ASPP with a MobileNetV3-Large backbone from torchvision."""
    from torchvision.models import segmentation

    return segmentation.lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=1)


def build_swin_tiny() -> nn.Module:
    """Create Swin-T from transformers, with a feature pyramid."""
    import transformers

    backbone = transformers.SwinBackbone(transformers.SwinConfig(out_indices=[1, 2, 3, 4]))
    return FeaturePyramidNetwork(backbone, backbone.channels)


def build_efficientnet_b0() -> nn.Module:
    """Create EfficientNet-B0 from timm, with a feature pyramid on strides 4 to 32."""
    import timm

    backbone = timm.create_model("efficientnet_b0", features_only=True, out_indices=(1, 2, 3, 4))
    return FeaturePyramidNetwork(backbone, backbone.feature_info.channels())


def build_eva02_small() -> nn.Module:
    """Create EVA-02 small for 336 × 336 images from timm, with a linear head."""
    import timm

    return LinearHeadVit(timm.create_model("eva02_small_patch14_336", num_classes=0), 384)


def build_fcn_resnet50() -> nn.Module:
    """Create FCN with a ResNet-50 backbone from torchvision."""
    from torchvision.models import segmentation

    return segmentation.fcn_resnet50(weights_backbone=None, num_classes=1)


def build_mobilevit_deeplabv3() -> nn.Module:
    """Create DeepLabV3 with a MobileViT-S backbone from transformers."""
    import transformers

    return transformers.MobileViTForSemanticSegmentation(transformers.MobileViTConfig(num_labels=1, output_stride=16))
