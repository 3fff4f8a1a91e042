"""Synthetic camouflage images and masks, for running the pipeline without a dataset.

The textures are the CC0 images that scikit-image ships: grass by linolafett, gravel and brick from CC0Textures. An
animal-like shape is filled with the background's texture, at another scale and angle.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage
from skimage import data, draw

IMAGE_EXTENT = 320
TEXTURE_LOADERS = (data.grass, data.gravel, data.brick)
TINT_COLORS = ((0.55, 0.75, 0.35), (0.85, 0.72, 0.5), (0.65, 0.65, 0.6), (0.7, 0.5, 0.35))


def write_synthetic_samples(output_directory: Path, sample_count: int, seed: int) -> None:
    """Write synthetic images and their ground-truth masks as PNG files.

    Args:
        output_directory: The dataset directory. Images are written to `Imgs`, and masks to `GT`.
        sample_count: The number of images.
        seed: The seed of the random number generator.
    """
    for index, image_and_mask in enumerate(generate_synthetic_samples(sample_count, seed)):
        for subdirectory, image in zip(("Imgs", "GT"), image_and_mask, strict=True):
            (output_directory / subdirectory).mkdir(parents=True, exist_ok=True)
            image.save(output_directory / subdirectory / f"scene_{index:03}.png")


def generate_synthetic_samples(sample_count: int, seed: int) -> Iterator[tuple[Image.Image, Image.Image]]:
    """Yield `sample_count` (image, mask) pairs, which are deterministic for a given `seed`."""
    generator = np.random.default_rng(seed)
    textures = [load_texture() / 255 for load_texture in TEXTURE_LOADERS]
    for index in range(sample_count):
        texture = textures[index % len(textures)]
        tint = np.array(TINT_COLORS[generator.integers(len(TINT_COLORS))])
        mask = _generate_animal_mask(generator)
        background = _sample_texture_patch(texture, generator, generator.uniform(1.0, 1.5))[..., None] * tint
        foreground = (
            _sample_texture_patch(texture, generator, generator.uniform(0.45, 0.8))[..., None]
            * tint
            * generator.uniform(0.9, 1.1, 3)
        )
        shading = 0.6 + 0.55 * ndimage.gaussian_filter(mask, 7)[..., None]
        alpha = ndimage.gaussian_filter(mask, 1)[..., None]
        image = 1.4 * (background * (1 - alpha) + foreground * shading * alpha)
        yield _convert_to_image(image), _convert_to_image(mask)


def _convert_to_image(intensities: NDArray[np.float64]) -> Image.Image:
    return Image.fromarray((255 * intensities.clip(0, 1)).astype(np.uint8))


def _sample_texture_patch(
    texture: NDArray[np.float64], generator: np.random.Generator, scale: float
) -> NDArray[np.float64]:
    """Sample `texture` at a random rotation and offset, with `scale` texels per output pixel."""
    angle = generator.uniform(0, 2 * np.pi)
    transform = scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    offset = generator.uniform(0, len(texture), 2)
    return ndimage.affine_transform(texture, transform, offset, (IMAGE_EXTENT, IMAGE_EXTENT), order=1, mode="mirror")


def _generate_animal_mask(generator: np.random.Generator) -> NDArray[np.float64]:
    """Return a binary mask of six ellipses: a body, a head and four thin limbs."""
    mask = np.zeros((IMAGE_EXTENT, IMAGE_EXTENT))
    center = generator.uniform(0.38, 0.62, 2) * IMAGE_EXTENT
    body_radius = generator.uniform(0.16, 0.24) * IMAGE_EXTENT
    orientation = generator.uniform(0, 2 * np.pi)
    ellipses = [(0.0, 0.0, 1.0, 0.55), (1.05, 0.0, 0.38, 0.3)]
    ellipses += [(0.75, angle + generator.normal(0, 0.15), 0.55, 0.1) for angle in (-2.3, -0.9, 0.9, 2.3)]
    for distance, angle, major_radius, minor_radius in ellipses:
        direction = orientation + angle
        row, column = center + distance * body_radius * np.array([np.cos(direction), np.sin(direction)])
        radii = major_radius * body_radius, minor_radius * body_radius
        mask[draw.ellipse(row, column, *radii, mask.shape, direction)] = 1
    return mask
