"""The base class of the calibration reports of all methods."""

from camoquant._utils.records import Record
from camoquant.quantization.bit_count import EffectiveBits
from camoquant.quantization.bit_widths import QuantizationCoverage
from camoquant.quantization.recipe import Recipe
from camoquant.tasks.fidelity import Fidelity


class CalibrationSummary(Record):
    """The report fields that all methods share."""

    recipe: Recipe
    images: int
    """The number of calibration images."""
    effective_bits: EffectiveBits
    coverage: QuantizationCoverage
    weights_source: str | None = None
    """The origin of the float weights. `quantize` sets this field and `fidelity` after the method has run."""
    fidelity: Fidelity | None = None

    def format_with_heading(self, *heading: object) -> str:
        """Format the method-specific `heading` lines, followed by the shared fields. Empty entries are omitted."""
        source_line = self.weights_source and f"  Float weights: {self.weights_source}"
        lines = (*heading, source_line, self.effective_bits, self.coverage, self.fidelity)
        return "\n".join(str(line) for line in lines if line)
