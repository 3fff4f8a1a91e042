"""Conversion of 16-bit images to 8 bits. Sensors with 10, 12 or 14 bits store their samples unscaled in such files."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from camoquant._utils.errors import DataError
from camoquant.data.decoding import DecodedImage

MAX_OUTLIER_FRACTION = 0.01
"""Hot pixels and defective columns may exceed the sensor's range."""


def reduce_to_8_bits(decoded_image: DecodedImage, bit_depth: int | None) -> Image.Image:
    """Map the samples of `decoded_image` from 0..2**bit_depth - 1 to 0..255.

    Raises:
        DataError: The samples exceed `bit_depth`, or `bit_depth` is None and a nonzero image uses fewer than 16 bits.
    """
    if bit_depth in (None, 16):
        is_grayscale = decoded_image.image.mode.startswith("I")
        image = (
            _keep_high_bits(decoded_image.read_16_bit_samples(), 16)
            if is_grayscale
            else decoded_image.image.convert("RGB")
        )
        if bit_depth == 16 or _uses_16_bits(image):
            return image
    samples = decoded_image.read_16_bit_samples()
    if bit_depth is None:
        if samples.any():
            raise DataError(
                f"{decoded_image.path} uses only {_count_used_bits(samples)} of its 16 bits, apart from outliers, so "
                "its white level is unknown. Pass the sensor's depth with --bit-depth, such as 12 or 14, or 16 if the "
                "image is dark."
            )
        return _keep_high_bits(samples, 16)
    if np.count_nonzero(samples >> bit_depth) > MAX_OUTLIER_FRACTION * samples.size:
        raise DataError(
            f"{decoded_image.path} uses {_count_used_bits(samples)} bits, but bit_depth={bit_depth}. "
            "Pass the image's bit depth with --bit-depth."
        )
    return _keep_high_bits(samples.clip(0, 2**bit_depth - 1), bit_depth)


def _uses_16_bits(high_bytes: Image.Image) -> bool:
    """Return whether any sample exceeds 15 bits, and more than `MAX_OUTLIER_FRACTION` of them exceed 14 bits."""
    level_counts = np.reshape(high_bytes.histogram(), (-1, 256)).sum(0)
    return bool(level_counts[2**7 :].any() and level_counts[2**6 :].sum() > MAX_OUTLIER_FRACTION * level_counts.sum())


def _count_used_bits(samples: NDArray[np.uint16]) -> int:
    return int(np.quantile(samples, 1 - MAX_OUTLIER_FRACTION, method="inverted_cdf")).bit_length()


def _keep_high_bits(samples: NDArray[np.uint16], bit_depth: int) -> Image.Image:
    """Keep the top 8 of the `bit_depth` bits of `samples`. Pillow's conversion clips at 255 instead of scaling."""
    return Image.fromarray((samples >> (bit_depth - 8)).astype(np.uint8))
