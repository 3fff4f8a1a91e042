"""Layer factories and resize functions that the zoo's networks share."""

from torch import Tensor, nn
from torch.nn import functional


def create_conv(
    input_channel_count: int, output_channel_count: int, kernel_size: int, *, bias: bool = True, dilation: int = 1
) -> nn.Conv2d:
    """Create a convolution whose padding preserves the spatial size.

    Args:
        input_channel_count: The number of input channels.
        output_channel_count: The number of output channels.
        kernel_size: The odd height and width of the kernel.
        bias: Whether to add a learned bias, as in `nn.Conv2d`.
        dilation: The distance between filter taps.
    """
    return nn.Conv2d(
        input_channel_count,
        output_channel_count,
        kernel_size,
        padding=kernel_size // 2 * dilation,
        dilation=dilation,
        bias=bias,
    )


def create_depthwise_conv(channel_count: int, kernel_height: int, kernel_width: int, *, bias: bool) -> nn.Conv2d:
    """Create a depthwise convolution whose padding preserves the spatial size.

    Args:
        channel_count: The number of input and output channels.
        kernel_height: The odd height of the kernel.
        kernel_width: The odd width of the kernel.
        bias: Whether to add a learned bias, as in `nn.Conv2d`.
    """
    return nn.Conv2d(
        channel_count,
        channel_count,
        (kernel_height, kernel_width),
        padding=(kernel_height // 2, kernel_width // 2),
        groups=channel_count,
        bias=bias,
    )


def create_conv_bn_relu(
    input_channel_count: int, output_channel_count: int, kernel_size: int, *, bias: bool = False
) -> nn.Sequential:
    """Create a size-preserving convolution, followed by BatchNorm and ReLU.

    Args:
        input_channel_count: The number of input channels.
        output_channel_count: The number of output channels.
        kernel_size: The odd height and width of the kernel.
        bias: Whether the convolution adds a learned bias, as in `nn.Conv2d`.
    """
    return nn.Sequential(
        create_conv(input_channel_count, output_channel_count, kernel_size, bias=bias),
        nn.BatchNorm2d(output_channel_count),
        nn.ReLU(),
    )


def create_upsample_2x() -> nn.Upsample:
    """Create a bilinear upsampling layer that doubles the height and width."""
    return nn.Upsample(scale_factor=2, mode="bilinear")


def upsample_feature_map(feature_map: Tensor, scale_factor: int) -> Tensor:
    """Upsample `feature_map` bilinearly by `scale_factor`."""
    return functional.interpolate(feature_map, scale_factor=scale_factor, mode="bilinear")


def resize_feature_map(feature_map: Tensor, reference: Tensor) -> Tensor:
    """Resize `feature_map` bilinearly to the spatial size of `reference`, unless the sizes are already equal."""
    output_size = reference.shape[2:]
    return (
        feature_map
        if feature_map.shape[2:] == output_size
        else functional.interpolate(feature_map, output_size, mode="bilinear")
    )
