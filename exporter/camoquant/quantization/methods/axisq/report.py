"""The calibration report of `axisq`."""

from collections.abc import Mapping
from typing import Literal

from torch import Tensor

from camoquant._utils.records import Record
from camoquant.ir.layers import Layer
from camoquant.quantization.bit_widths import format_layers_by_reason
from camoquant.quantization.config import BitWidths
from camoquant.quantization.methods.axisq.quantization_points import AxisqQuantizationPoint
from camoquant.quantization.reconstruction.reconstruct import BlockReport
from camoquant.quantization.report import CalibrationSummary

FisherTargets = Literal["masks", "predictions"]


class AxisqLayerReport(Record):
    """The bit allocation of one layer."""

    name: str
    stage: int | None
    weight_bits: int
    activation_bits: float
    """The mean of the bit widths in `bits`."""
    axis: Literal["channels", "bands"]
    bits: str
    """The activation bit widths, as one digit per channel, or per band in row-major order."""
    grid: tuple[int, int] | None
    tile: tuple[int, int] | None
    why_no_bands: str | None
    """The reason for a fallback from band to channel quantization."""


class AxisqReport(CalibrationSummary):
    """The result of an `axisq` calibration."""

    fisher_targets: FisherTargets | None
    """The labels for the channel costs. None with uniform channel bit widths."""
    layers: list[AxisqLayerReport]
    blocks: list[BlockReport]

    def __str__(self) -> str:
        band_bit_widths = [layer.bits for layer in self.layers if layer.axis == "bands"]
        lines = [
            f"Quantized {len(self.layers)} layers with axisq {self.recipe.bits} on {self.images} images: "
            f"{len(self.layers) - len(band_bit_widths)} by channel, {len(band_bit_widths)} by band.",
            f"  Reconstructed {len(self.blocks)} blocks in {sum(block.steps for block in self.blocks):,} iterations.",
        ]
        if band_bit_widths:
            bit_width_digits = "".join(band_bit_widths)
            lines.append(
                f"  Bands at 0 bits, never computed: {bit_width_digits.count('0') / len(bit_width_digits):.0%}"
            )
        if self.fisher_targets == "predictions":
            lines.append("  There were no masks: the channel costs use the float model's own predictions.")
        fallback_reasons = {layer.name: layer.why_no_bands for layer in self.layers if layer.why_no_bands}
        lines += format_layers_by_reason("Channels instead of bands", fallback_reasons)
        return self.format_with_heading(*lines)


def build_layer_reports(
    allocations: Mapping[AxisqQuantizationPoint, Tensor], requested_bit_widths: Mapping[Layer, BitWidths]
) -> list[AxisqLayerReport]:
    """Build one report per layer, in forward order.

    Args:
        allocations: The bit width of each channel or band of each quantization point.
        requested_bit_widths: Provides each layer's weight bit width.
    """
    reports = {
        layer.node: AxisqLayerReport(
            name=layer.name,
            stage=point.block.stage,
            weight_bits=requested_bit_widths[layer].weight_bits,
            activation_bits=int(bit_widths.sum()) / len(bit_widths),
            axis="bands" if point.tiling else "channels",
            bits="".join(map(str, bit_widths.tolist())),
            grid=point.tiling.token_layout.grid_size if point.tiling else None,
            tile=point.tiling.tile_size if point.tiling else None,
            why_no_bands=point.band_fallback_reason,
        )
        for point, bit_widths in allocations.items()
        for layer in point.layers
    }
    return [reports[node] for node in sorted(reports)]
