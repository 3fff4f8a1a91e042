"""The quantization points of `axisq`, and the selection of channel or band quantization for each point."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from camoquant._utils.progress import log
from camoquant.ir.analysis.batch_axis import infer_batch_major_shapes
from camoquant.ir.analysis.blocks import MAX_SEGMENT_LAYER_COUNT, Block, find_blocks
from camoquant.ir.analysis.token_grids import infer_token_grid
from camoquant.ir.analysis.token_positions import compute_token_positions
from camoquant.ir.graph import Graph
from camoquant.ir.layers import Layer
from camoquant.quantization.bit_widths import (
    QuantizationCoverage,
    matches_layer_pattern,
    select_bit_widths,
    validate_layer_patterns,
)
from camoquant.quantization.config import STEM_BIT_WIDTH, BitWidths
from camoquant.quantization.lowering import TokenGridLayout
from camoquant.quantization.methods.axisq.config import AxisqConfig
from camoquant.quantization.quantization_points import QuantizationPoint

FIRST_BAND_STAGE = 3
TILE_EXTENTS = range(13, 3, -1)
"""Each grid axis uses the first extent that divides its length: 12 for 384-pixel inputs, 13 for 416 and 7 for 224."""


@dataclass(frozen=True)
class Tiling:
    """The partition of a token grid into DCT tiles."""

    token_layout: TokenGridLayout
    tile_size: tuple[int, int]


@dataclass(frozen=True, eq=False)
class AxisqQuantizationPoint(QuantizationPoint):
    """A quantization point whose layers all belong to one reconstruction block."""

    mean_bit_width: int
    """The mean over the channels or bands."""
    block: Block
    tiling: Tiling | None
    """Set for band quantization, and None for channel quantization."""
    band_fallback_reason: str | None
    """Set if the config selects band quantization but the point falls back to channel quantization."""

    @property
    def is_uniform(self) -> bool:
        """Whether all channels have 8 bits, which leaves no int8 range for multipliers and needs no allocation."""
        return self.mean_bit_width == STEM_BIT_WIDTH

    def convert_to_tokens(self, layer_input: Tensor) -> Tensor:
        """Return `layer_input` in channels-last layout, and for bands as [feature maps, height, width, channels]."""
        tokens = super().convert_to_tokens(layer_input)
        return tokens.reshape(-1, *self.tiling.token_layout.grid_size, tokens.shape[-1]) if self.tiling else tokens


def plan_quantization_points(
    graph: Graph, config: AxisqConfig
) -> tuple[list[AxisqQuantizationPoint], Mapping[Layer, BitWidths], QuantizationCoverage]:
    """Find the quantization points under `config` of `graph`, which must be prepared for quantization.

    Returns:
        The points in block order, each layer's requested bit widths, and the coverage.
    """
    bit_widths, coverage = select_bit_widths(graph, config)
    layers = list(bit_widths)
    validate_layer_patterns("band_layers", config.band_layers, [layer.name for layer in layers])
    shapes, positions = infer_batch_major_shapes(graph), compute_token_positions(graph, layers)
    blocks = find_blocks(graph, layers, shapes)
    if len(largest_block_layers := max((block.layers for block in blocks), key=len)) > 2 * MAX_SEGMENT_LAYER_COUNT:
        log.warning(
            "%d layers starting at %s form one block, because no tensor between them can be stored per image",
            len(largest_block_layers),
            largest_block_layers[0].name,
        )
    points = []
    for block in blocks:
        consumers_by_key: dict[tuple[object, bool, int, bool], list[Layer]] = {}
        for layer in block.layers:
            bit_width = bit_widths[layer].activation_bits
            use_bands = bit_width != STEM_BIT_WIDTH and _is_band_layer(layer, block, config)
            key = (layer.input_node, layer.geometry is None, bit_width, use_bands)
            consumers_by_key.setdefault(key, []).append(layer)
        for (*_, bit_width, use_bands), consumers in consumers_by_key.items():
            first_layer, tiling_or_reason = consumers[0], None
            if use_bands:
                tiling_or_reason = _select_tiling(
                    first_layer, positions[first_layer], shapes.get(first_layer.input_node), config.tile
                )
            tiling, fallback_reason = (
                (None, tiling_or_reason) if isinstance(tiling_or_reason, str) else (tiling_or_reason, None)
            )
            points.append(AxisqQuantizationPoint(consumers, bit_width, block, tiling, fallback_reason))
    return points, bit_widths, coverage


def _is_band_layer(layer: Layer, block: Block, config: AxisqConfig) -> bool:
    if config.bands == "off":
        return False
    if config.band_layers:
        return any(matches_layer_pattern(layer.name, pattern) for pattern in config.band_layers)
    return not layer.is_convolution and (block.stage or 0) >= FIRST_BAND_STAGE


def _select_tiling(
    layer: Layer, positions: Tensor, input_shape: torch.Size | None, tile_size: tuple[int, int] | None
) -> Tiling | str:
    """Return the tiling of the input of `layer`, or the reason why the input cannot be tiled."""
    if layer.geometry:
        return "a convolution that is not a Linear on patches does not commute with the DCT"
    if input_shape is None:
        return "the batch is not the first axis of its input"
    grid_size = infer_token_grid(positions)
    if isinstance(grid_size, str):
        return grid_size
    if tile_size is None:
        height, width = (next((extent for extent in TILE_EXTENTS if length % extent == 0), 0) for length in grid_size)
        if not height or not width:
            return (
                f"no tile with extents of {min(TILE_EXTENTS)} to {max(TILE_EXTENTS)} divides its "
                f"{grid_size[0]}×{grid_size[1]} grid"
            )
        tile_size = height, width
    if grid_size[0] % tile_size[0] or grid_size[1] % tile_size[1]:
        return f"the {tile_size[0]}×{tile_size[1]} tile does not divide its {grid_size[0]}×{grid_size[1]} grid"
    return Tiling(TokenGridLayout(grid_size, tuple(input_shape[1:-1])), tile_size)
