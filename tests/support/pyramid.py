"""Small multi-stage and single-scale models for the axisq tests, and short training schedules."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn

from camoquant.quantization.schedules import (
    AUTO_SCHEDULES,
    RECONSTRUCTION_SCHEDULES,
    AutoSchedule,
    ReconstructionSchedule,
)

INPUT_SIZE = (128, 160)
AXISQ_OPTIONS = {"method": "axisq", "effort": "low", "size": INPUT_SIZE}


@contextmanager
def use_short_schedule(iteration_count=6):
    """Patch axisq's `effort="low"` schedule and auto's default schedule to run `iteration_count` iterations."""
    with (
        mock.patch.dict(
            RECONSTRUCTION_SCHEDULES,
            low=ReconstructionSchedule(
                image_count=64, iteration_count=iteration_count, batch_size=2, hessian_image_count=2
            ),
        ),
        mock.patch.dict(
            AUTO_SCHEDULES,
            medium=AutoSchedule(image_count=1024, cost_image_count=8, view_count=32, iteration_count=iteration_count),
        ),
    ):
        yield


class Transformer(nn.Module):
    """A pre-norm transformer block with single-head attention."""

    def __init__(self, channel_count):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(channel_count), nn.LayerNorm(channel_count)
        self.q, self.k, self.v, self.out = (nn.Linear(channel_count, channel_count) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(channel_count, 70), nn.GELU(), nn.Linear(70, channel_count))

    def forward(self, tokens):
        normalized_tokens = self.norm1(tokens)
        attention_scores = self.q(normalized_tokens) @ self.k(normalized_tokens).transpose(1, 2)
        tokens = tokens + self.out((attention_scores / 6).softmax(-1) @ self.v(normalized_tokens))
        return tokens + self.mlp(self.norm2(tokens))


class Pyramid(nn.Module):
    """Two convolutional stages, a transformer on an 8 x 10 grid, and a decoder with a skip connection."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 12, 7, stride=4, padding=3)
        self.down = nn.Conv2d(12, 20, 3, stride=2, padding=1)
        self.embed = nn.Conv2d(20, 40, 2, stride=2)
        self.block = Transformer(40)
        self.fuse = nn.Conv2d(60, 16, 3, padding=1)
        self.head = nn.Conv2d(16, 1, 1)

    def forward(self, image):
        skip_features = self.down(self.stem(image).relu()).relu()
        feature_map = self.embed(skip_features)
        encoded_features = self.block(feature_map.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(feature_map.shape)
        concatenated_features = torch.cat(
            [nn.functional.interpolate(encoded_features, scale_factor=2), skip_features], 1
        )
        return nn.functional.interpolate(
            30 * self.head(self.fuse(concatenated_features).relu()), scale_factor=8, mode="bilinear"
        )


def create_pyramid_model():
    """Return a `Pyramid` with seeded random weights."""
    torch.manual_seed(2)
    return Pyramid()


class SingleScaleVit(nn.Module):
    """A two-block ViT on 16 x 16 patches. `class_token` prepends one token that has no position in the image."""

    def __init__(self, class_token=False):
        super().__init__()
        self.embed = nn.Conv2d(3, 24, 16, stride=16)
        self.class_tokens = nn.Parameter(torch.randn(1, int(class_token), 24))
        self.blocks = nn.Sequential(Transformer(24), Transformer(24))
        self.head = nn.Conv2d(24, 1, 1)

    def forward(self, image):
        feature_map = self.embed(image)
        tokens = feature_map.flatten(2).transpose(1, 2)
        if self.class_tokens.numel():
            tokens = torch.cat([self.class_tokens.expand(image.shape[0], -1, -1), tokens], 1)
        tokens = self.blocks(tokens)[:, self.class_tokens.shape[1] :]
        return nn.functional.interpolate(self.head(tokens.transpose(1, 2).reshape(feature_map.shape)), scale_factor=16)
