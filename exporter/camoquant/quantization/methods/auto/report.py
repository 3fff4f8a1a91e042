"""The calibration report of `auto`."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, Self

from camoquant._utils.records import Record
from camoquant.quantization.methods.auto.distillation import DistillationReport
from camoquant.quantization.methods.auto.layer_fit import FittedLayer
from camoquant.quantization.methods.auto.search import SearchReport
from camoquant.quantization.report import CalibrationSummary


class AutoLayerReport(Record):
    """The bit widths and the activation domain of one layer."""

    name: str
    weight_bits: int
    activation_bits: int
    domain: Literal["rotated", "unsigned"]

    @classmethod
    def summarize_layer(cls, fitted_layer: FittedLayer) -> Self:
        """Create the report for `fitted_layer`."""
        config = fitted_layer.quantizer.config
        domain: Literal["rotated", "unsigned"] = "unsigned" if config.is_unsigned else "rotated"
        return cls(
            name=fitted_layer.layer.name,
            weight_bits=fitted_layer.grid.bit_width,
            activation_bits=config.bits,
            domain=domain,
        )


class AutoReport(CalibrationSummary):
    """The result of an `auto` calibration."""

    layers: list[AutoLayerReport]
    distillation: DistillationReport | None
    search: SearchReport | None

    def __str__(self) -> str:
        precision_suffix = "" if self.search else f" {self.recipe.bits}"
        return self.format_with_heading(
            f"Quantized {len(self.layers)} layers with auto{precision_suffix} on {self.images} images.",
            f"  Layers by bits: weights {_format_histogram(layer.weight_bits for layer in self.layers)}; "
            f"activations {_format_histogram(layer.activation_bits for layer in self.layers)}",
            self.distillation,
            self.search,
        )


def _format_histogram(bit_widths: Iterable[int]) -> str:
    return ", ".join(f"{layer_count} at {bit_width}" for bit_width, layer_count in sorted(Counter(bit_widths).items()))
