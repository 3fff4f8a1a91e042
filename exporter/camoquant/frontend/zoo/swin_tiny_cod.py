"""The reference model: a frozen ImageNet Swin-T backbone with a small top-down decoder."""

from collections.abc import Sequence
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor, nn

from camoquant.frontend.zoo.layers import create_conv_bn_relu, upsample_feature_map
from camoquant.frontend.zoo.swin import Swin
from camoquant.frontend.zoo.swin_hub import load_weights_from_hub

BACKBONE_REPOSITORY = "microsoft/swin-tiny-patch4-window7-224"
DECODER_WEIGHTS_PATH = Path(__file__).with_name("swin_tiny_cod_decoder.safetensors")


class Level(nn.Module):
    """A decoder level, which fuses one backbone stage with the output of the coarser level.

    Args:
        input_channel_count: The number of channels of the stage's tokens.
        lateral_channel_count: The number of channels of the lateral projection and of the coarser level's output.
        output_channel_count: The number of output channels.
    """

    def __init__(self, input_channel_count: int, lateral_channel_count: int, output_channel_count: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(input_channel_count)
        self.lateral = create_conv_bn_relu(input_channel_count, lateral_channel_count, 1)
        self.dropout = nn.Dropout2d(0.1)
        self.fuse = nn.Sequential(
            create_conv_bn_relu(lateral_channel_count, output_channel_count, 3),
            create_conv_bn_relu(output_channel_count, output_channel_count, 3),
        )

    def forward(self, tokens: Tensor, coarser_features: Tensor | None) -> Tensor:
        feature_map = self.lateral(self.dropout(self.norm(tokens).permute(0, 3, 1, 2)))
        return self.fuse(
            feature_map if coarser_features is None else feature_map + upsample_feature_map(coarser_features, 2)
        )


class Decoder(nn.Module):
    """A top-down decoder from the tokens of four backbone stages to logits at the input resolution."""

    def __init__(self) -> None:
        super().__init__()
        self.levels = nn.ModuleList([Level(768, 128, 96), Level(384, 96, 64), Level(192, 64, 32), Level(96, 32, 32)])
        self.head = nn.Conv2d(32, 1, 3, padding=1)

    def forward(self, stage_tokens: Sequence[Tensor]) -> Tensor:
        feature_map = None
        for level, tokens in zip(self.levels, reversed(stage_tokens), strict=True):
            feature_map = level(tokens, feature_map)
        return upsample_feature_map(self.head(feature_map), 4)


class SwinTinyCod(nn.Module):
    """The reference model, for 224 × 224 images. The constructor initializes the weights randomly."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = Swin(image_size=224, channel_count=96, depths=(2, 2, 6, 2), window_size=7)
        self.decoder = Decoder()

    def extract_features(self, image: Tensor) -> list[Tensor]:
        """Return each backbone stage's output tokens for `image`, highest resolution first."""
        return [stage.output_tokens for stage in self.backbone.compute_stage_tokens(image)]

    def forward(self, image: Tensor) -> Tensor:
        return self.decoder(self.extract_features(image))


def load_pretrained_model() -> SwinTinyCod:
    """Return the reference model with the Hugging Face backbone weights and the packaged decoder weights."""
    model = SwinTinyCod()
    load_weights_from_hub(model.backbone, BACKBONE_REPOSITORY)
    model.decoder.load_state_dict(load_file(DECODER_WEIGHTS_PATH))
    return model
