"""A quantizable Linear or convolution, represented as a matmul over channels-last tokens."""

from dataclasses import astuple, dataclass

from torch import Tensor, fx
from torch.nn import functional

from camoquant.ir.ops.low_bit_matmul import convolve_channels_last, pad_feature_map


@dataclass(frozen=True)
class ConvGeometry:
    """The attributes of a 2-D convolution, named and ordered as in ONNX."""

    kernel_shape: list[int]
    strides: list[int]
    pads: list[int]
    dilations: list[int]


@dataclass(frozen=True, eq=False)
class Layer:
    """A quantizable node with its constant parameters. Instances compare by identity."""

    name: str
    node: fx.Node
    weight: Tensor
    """Shape [output channels, taps, input channels]."""
    bias: Tensor
    geometry: ConvGeometry | None
    """None for a Linear."""
    is_stem: bool
    """Whether the layer reads the model input with no other layer in between."""

    @property
    def input_node(self) -> fx.Node:
        return self.node.all_input_nodes[0]

    @property
    def is_convolution(self) -> bool:
        """Whether the source model defines a convolution here, even if capture rewrote it as a Linear on patches."""
        return self.geometry is not None or self.node.meta.get("on_patches", False)

    @property
    def is_padded(self) -> bool:
        return self.geometry is not None and any(self.geometry.pads)

    def convert_to_channels_last(self, activation: Tensor) -> Tensor:
        """Convert `activation` from the node's layout to channels-last."""
        return activation.movedim(1, 3) if self.geometry else activation

    def convert_from_channels_last(self, tokens: Tensor) -> Tensor:
        """Convert the channels-last `tokens` to the node's layout."""
        return tokens.movedim(3, 1) if self.geometry else tokens

    def extract_patches(self, tokens: Tensor) -> Tensor:
        """Return the patches of `tokens`, one per output position, as [..., kernel height, kernel width, channels]."""
        if self.geometry is None:
            return tokens[..., None, None, :]
        kernel_shape, strides, pads, dilations = astuple(self.geometry)
        patches = pad_feature_map(tokens, pads)
        for axis in range(2):
            patches = patches.unfold(axis + 1, (kernel_shape[axis] - 1) * dilations[axis] + 1, strides[axis])
        return patches[..., :: dilations[0], :: dilations[1]].movedim(3, 5)

    def apply_weight(self, tokens: Tensor, weight: Tensor | None = None) -> Tensor:
        """Apply the float layer to `tokens` without the bias. `weight`, if provided, replaces the layer's weight."""
        weight = self.weight if weight is None else weight
        if self.geometry is None:
            return functional.linear(tokens, weight.squeeze(1))
        kernel = weight.unflatten(1, self.geometry.kernel_shape)
        return convolve_channels_last(
            tokens, kernel, self.geometry.strides, self.geometry.pads, self.geometry.dilations
        )
