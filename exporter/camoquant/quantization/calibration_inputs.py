"""The data that every method's handler receives."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from camoquant.data.processing import Processing
from camoquant.data.samples import Sample


@dataclass(frozen=True)
class CalibrationInputs:
    """The samples of one calibration, and the locations where the handler may store intermediate results."""

    processing: Processing
    """Defines the image preprocessing and the task."""
    samples: Sequence[Sample]
    """The calibration samples of all processes. They can have masks only if `MethodConfig.uses_masks` is true."""
    held_out_samples: Sequence[Sample]
    """The samples that `MethodConfig.get_held_out_count` requested."""
    scratch_directory: Path
    """The location for anonymous temporary files."""
    cache_directory: Path
    """The root directory for a `StageCache`."""
