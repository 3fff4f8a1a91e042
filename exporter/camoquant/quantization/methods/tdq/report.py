"""The calibration report of `tdq` and `rtn`."""

from statistics import fmean

from camoquant._utils.records import Record
from camoquant.quantization.methods.tdq.diagnostics import QuantizerDiagnostics
from camoquant.quantization.report import CalibrationSummary


class TdqLayerReport(Record):
    """The bit widths, the DCRP decision and the diagnostics of one layer."""

    name: str
    weight_bits: int
    activation_bits: int
    dcrp: bool
    diagnostics: QuantizerDiagnostics


class CalibrationReport(CalibrationSummary):
    """The result of a `tdq` or `rtn` calibration."""

    trial_images: int
    """The number of images used for the diagnostics and the DCRP decision."""
    layers: list[TdqLayerReport]

    def compute_mean_diagnostic(self, name: str) -> float | None:
        """Return the mean of the diagnostic `name` over the layers that define it, or None if no layer does."""
        values = [value for layer in self.layers if (value := getattr(layer.diagnostics, name)) is not None]
        return fmean(values) if values else None

    def __str__(self) -> str:
        labels = {
            "zero_bin_mass": "zero bin",
            "boundary_zeroed": "zeroed on the boundary",
            "coarse_groups": "coarse groups",
        }
        formatted_means = [
            f"{label} {fraction:.1%}"
            for name, label in labels.items()
            if (fraction := self.compute_mean_diagnostic(name)) is not None
        ]
        return self.format_with_heading(
            f"Quantized {len(self.layers)} layers with {self.recipe.method} {self.recipe.bits} on "
            f"{self.images} images; DCRP in {sum(layer.dcrp for layer in self.layers)}.",
            f"  Mean over layers: {', '.join(formatted_means)}",
        )
