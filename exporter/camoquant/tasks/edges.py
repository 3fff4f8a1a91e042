"""Detection of object boundaries in a probability map."""

from torch import Tensor
from torch.nn import functional


def compute_edge_strength(probability: Tensor, kernel_size: int) -> Tensor:
    """Return |box_blur(p) − p| for `probability`, [batch, channels, height, width], and an odd `kernel_size`.

    The border of the image does not count as an edge.
    """
    blurred_probability = functional.avg_pool2d(probability, kernel_size, 1, kernel_size // 2, count_include_pad=False)
    return (blurred_probability - probability).abs()
