"""Deformable convolution expressed as GridSample followed by a convolution on patches, which is a GEMM."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


def apply_deformable_conv2d(
    feature_map: Tensor,
    offsets: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """Compute a deformable convolution with the semantics of `torchvision.ops.deform_conv2d`.

    Args:
        feature_map: The input, [batch, channels, height, width].
        offsets: The (y, x) displacement of each filter tap in pixels, [batch, 2 × offset groups × taps, output height,
            output width].
        weight: The filters, [output channels, channels / groups, kernel height, kernel width].
        bias: The bias of each output channel, or None.
        stride: The (height, width) stride.
        padding: The (height, width) zero padding on both ends of each axis.
        dilation: The (height, width) distance between filter taps.
        mask: The modulation factor of each tap, [batch, offset groups × taps, output height, output width], or None.

    Returns:
        The output, [batch, output channels, output height, output width].
    """
    _, channel_count, *input_size = feature_map.shape
    kernel_size, output_size = weight.shape[2:], offsets.shape[2:]
    offset_group_count = offsets.shape[1] // (2 * kernel_size[0] * kernel_size[1])
    tap_grid_size = (output_size[0] * kernel_size[0], output_size[1] * kernel_size[1])

    def arrange_taps_as_patches(tap_values: Tensor) -> Tensor:
        """Arrange the taps of each output position as one patch of a map of size `tap_grid_size`."""
        return tap_values.reshape(-1, *kernel_size, *output_size).permute(0, 3, 1, 4, 2).reshape(-1, *tap_grid_size)

    def compute_coordinates(axis: int) -> Tensor:
        """Return each tap's sampling coordinate along `axis`, normalized so that the input spans -1 to 1."""
        starts = torch.arange(output_size[axis], device=feature_map.device) * stride[axis] - padding[axis]
        base_positions = (
            starts[:, None] + torch.arange(kernel_size[axis], device=feature_map.device) * dilation[axis]
        ).flatten()
        pixel_centers = ((2 * base_positions + 1) / input_size[axis] - 1).to(offsets.dtype)
        return arrange_taps_as_patches(offsets[:, axis::2]) * (2 / input_size[axis]) + (
            pixel_centers if axis else pixel_centers[:, None]
        )

    sampling_grid = torch.stack([compute_coordinates(1), compute_coordinates(0)], 3)
    taps = functional.grid_sample(
        feature_map.reshape(-1, channel_count // offset_group_count, *input_size), sampling_grid, align_corners=False
    )
    if mask is not None:
        taps = taps * arrange_taps_as_patches(mask)[:, None]
    patches = taps.reshape(-1, channel_count, *tap_grid_size)
    return functional.conv2d(patches, weight, bias, stride=kernel_size, groups=channel_count // weight.shape[1])
