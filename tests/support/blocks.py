"""A small model with every pattern that the fusion passes match, in the variants that model authors write."""

import torch
from torch import nn
from torch.nn import functional

from camoquant.frontend.zoo.camoformer import Transformer
from camoquant.frontend.zoo.pvt import Block, StageConfig
from camoquant.frontend.zoo.swin import Block as SwinBlock

INPUT_SIZE = (32, 32)


class TokenListBlock(nn.Module):
    """A transformer block on [batch, tokens, channels], with separate projections and an explicit softmax."""

    def __init__(self, channel_count):
        super().__init__()
        self.norm = nn.LayerNorm(channel_count, elementwise_affine=False)
        self.q, self.k, self.v, self.out, self.up, self.down = (
            nn.Linear(channel_count, channel_count) for _ in range(6)
        )
        self.depthwise = nn.Conv2d(channel_count, channel_count, 3, padding=1, groups=channel_count)
        self.layer_scale = nn.Parameter(torch.randn(channel_count))

    def forward(self, tokens, height, width):
        batch_size, token_count, channel_count = tokens.shape
        normalized_tokens = self.norm(tokens)
        q, k, v = (
            layer(normalized_tokens).view(batch_size, token_count, -1, 32).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        attention_output = (q @ k.transpose(-2, -1) / 32**0.5).softmax(-1) @ v
        tokens = tokens + self.layer_scale * self.out(
            attention_output.transpose(1, 2).reshape(batch_size, token_count, channel_count)
        )
        feature_map = self.depthwise(self.up(tokens).transpose(1, 2).view(batch_size, channel_count, height, width))
        return tokens + self.down(feature_map.relu().flatten(2).transpose(1, 2))


class BlocksNet(nn.Module):
    """A segmentation model with one PVT, Swin and token-list block, and masked and unmasked channel attention."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 64, 7, 4, 3), nn.LayerNorm(64)
        self.pvt = Block(StageConfig(64, 1, 2, 2))
        self.swin = SwinBlock(64, 2, 8, 4, is_shifted=True)
        self.token_block = TokenListBlock(64)
        self.downsample, self.skip = nn.Conv2d(64, 128, 3, 2, 1), nn.Conv2d(64, 128, 2, 2)
        self.mask, self.masked, self.unmasked = nn.Conv2d(128, 1, 1), Transformer(), Transformer()
        self.head = nn.Conv2d(256, 1, 3, padding=1)

    def forward(self, image):
        tokens = self.swin(self.pvt(self.norm(self.stem(image).permute(0, 2, 3, 1))))
        feature_map = self.token_block(tokens.flatten(1, 2), 8, 8).transpose(1, 2).unflatten(2, (8, 8))
        feature_map = (self.downsample(feature_map) + self.skip(feature_map)).relu()
        branch_outputs = [self.masked(feature_map, self.mask(feature_map).sigmoid()), self.unmasked(feature_map)]
        concatenated_features = functional.interpolate(torch.cat(branch_outputs, 1), (7, 9), mode="bilinear")
        return functional.interpolate(5 * self.head(concatenated_features), INPUT_SIZE, mode="bilinear")


def create_blocks_model():
    """Return a seeded `BlocksNet` whose vectors, temperatures and bias tables are perturbed from their defaults."""
    torch.manual_seed(3)
    model = BlocksNet()
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or name.endswith(("temperature", "bias_table")):
            parameter.data += torch.randn_like(parameter) / 4
    return model
