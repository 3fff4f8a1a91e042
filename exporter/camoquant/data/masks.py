"""Conversion of a mask file's pixels to gray levels from 0 (background) to 255 (foreground)."""

from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from camoquant._utils.errors import DataError
from camoquant.data.decoding import DecodedImage

MAX_BACKGROUND_LEVEL = 128
MAX_LABEL = 20
"""PASCAL VOC's last class index. Soft labels start above this index: one vote out of 12 is gray level 21."""

MAX_NOISE_FRACTION = 0.05
MAX_BORDER_WIDTH = 6
"""The maximum width, in pixels, of an ignore region that outlines an object."""

MAX_GRAY_CHANNEL_DIFFERENCE = 32
"""The maximum difference between the channels of a gray pixel, even after JPEG compression."""

MAX_MASK_COLOR_COUNT = 16
MIN_BLACK_AND_WHITE_FRACTION = 0.9
"""Color channels encode a mask, not a natural image, if they have few colors or are mostly pure black and white."""

_MAX_LISTED_LABEL_COUNT = 8


def convert_to_mask(decoded_image: DecodedImage) -> NDArray[np.uint8]:
    """Convert `decoded_image` to a [height, width] mask. A single nonzero label or color becomes 255.

    Raises:
        DataError: The foreground is ambiguous, for example because the file has several labels or colors.
    """
    path, image = decoded_image.path, decoded_image.image
    stored_samples: NDArray | None = None
    if image.has_transparency_data and not image.mode.startswith("I"):
        image = _apply_alpha(image, path)
    if decoded_image.is_16_bit and image is decoded_image.image:
        stored_samples = decoded_image.read_16_bit_samples()
        image = _reduce_16_bit_levels(stored_samples)
    mask = _convert_to_grayscale(image, decoded_image)
    histogram = np.array(Image.fromarray(mask).histogram())
    levels = np.flatnonzero(histogram[1:]) + 1
    if not len(levels):
        return mask
    is_dark = levels[-1] <= MAX_BACKGROUND_LEVEL
    if is_dark and len(levels) == 1:
        return (mask > 0) * np.uint8(255)
    if is_dark or _has_labels_and_ignore_value(mask, histogram, levels):
        labels = _format_labels(mask if stored_samples is None else stored_samples)
        raise DataError(
            f"{path} contains several labels: {labels}. The file does not specify which are foreground and which are "
            "ignored. Save the foreground as 255 and the background as 0."
        )
    return mask


def _has_labels_and_ignore_value(mask: NDArray[np.uint8], histogram: NDArray, levels: NDArray) -> bool:
    """Return whether the levels below the maximum are class indices, rather than soft labels or antialiasing."""
    max_level = levels[-1]
    if len(levels) == 1 or levels[-2] >= max_level - MAX_LABEL:  # Antialiasing or compression noise near the maximum.
        return False
    if label_pixel_count := histogram[1 : MAX_LABEL + 1].sum():
        max_noise_pixel_count = MAX_NOISE_FRACTION * histogram[1:].sum()
        return label_pixel_count > max_noise_pixel_count or _has_square((mask > 0) & (mask <= MAX_LABEL), 3)
    # Higher labels resemble soft labels, except that the maximum level forms only a thin border around them.
    is_mostly_dark = histogram[1 : MAX_BACKGROUND_LEVEL + 1].sum() > histogram[MAX_BACKGROUND_LEVEL + 1 :].sum()
    return is_mostly_dark and not _has_square(mask == max_level, MAX_BORDER_WIDTH + 1)


def _has_square(region: NDArray[np.bool_], extent: int) -> bool:
    """Return whether `region` contains a filled square of `extent` by `extent` pixels."""
    return bool(cv2.erode(region.view(np.uint8), np.ones((extent, extent), np.uint8), borderValue=0).any())


def _format_labels(samples: NDArray) -> str:
    labels = [str(label) for label in np.unique(samples) if label]
    if len(labels) > _MAX_LISTED_LABEL_COUNT:
        labels[_MAX_LISTED_LABEL_COUNT - 1 : -1] = ["..."]
    return ", ".join(labels)


def _reduce_16_bit_levels(samples: NDArray[np.uint16]) -> Image.Image:
    """Reduce `samples` to 8 bits. Nonzero samples stay nonzero, so labels beside an ignore value of 65535 remain."""
    levels = np.maximum(samples >> 8, samples > 0) if samples.max() > 255 else samples
    return Image.fromarray(levels.astype(np.uint8))


def _apply_alpha(image: Image.Image, path: Path) -> Image.Image:
    """Return the alpha channel if it is the mask, else the colors over black, or `image` if alpha is unused."""
    rgba = image.convert("RGBA")
    alpha = rgba.getchannel("A")
    min_alpha, max_alpha = alpha.getextrema()
    if min_alpha == max_alpha != 0:
        return image
    colors = rgba.convert("RGB")
    visible_region = alpha if max_alpha else None
    histogram = np.reshape(colors.histogram(visible_region), (3, 256))
    is_black_and_white = histogram[:, [0, 255]].sum() >= MIN_BLACK_AND_WHITE_FRACTION * histogram.sum()
    if not is_black_and_white and colors.getcolors(MAX_MASK_COLOR_COUNT) is None:
        return alpha
    if not max_alpha:
        return image
    if not histogram[:, 1:].any():
        raise DataError(
            f"{path} is black and transparent, and either could be the foreground. Save the foreground as white."
        )
    if np.count_nonzero(histogram) == 3:  # One visible color.
        return alpha
    return Image.alpha_composite(Image.new("RGBA", rgba.size, "black"), rgba).convert("RGB")


def _convert_to_grayscale(image: Image.Image, decoded_image: DecodedImage) -> NDArray[np.uint8]:
    if image.mode in ("1", "L"):
        return np.asarray(image.convert("L"))
    rgb = image.convert("RGB")
    channels = np.asarray(rgb).transpose(2, 0, 1).copy()
    if channels.max() <= MAX_GRAY_CHANNEL_DIFFERENCE:  # Class indices, possibly in only one channel.
        return channels.max(0)
    if not (np.ptp(channels, 0) > MAX_GRAY_CHANNEL_DIFFERENCE).any():
        return np.asarray(rgb.convert("L"))
    is_foreground = channels.any(0)
    if np.ptp(channels[:, is_foreground], 1).any():
        labels = (
            f", for the labels {_format_labels(np.asarray(decoded_image.image))}"
            if decoded_image.image.mode == "P"
            else ""
        )
        raise DataError(
            f"{decoded_image.path} contains several colors{labels}. "
            "Save the foreground as white and the background as black."
        )
    return np.where(is_foreground, np.uint8(255), np.uint8(0))
