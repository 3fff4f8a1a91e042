"""The base class of the method configs, and the options that several methods share. Configs must not import torch."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, PositiveInt

from camoquant._utils.options import CALIBRATION_IMAGE_COUNT, LARGE_INPUT_PIXEL_COUNT
from camoquant._utils.records import Record

if TYPE_CHECKING:
    from camoquant.ir.graph import Graph
    from camoquant.quantization.calibration_inputs import CalibrationInputs
    from camoquant.quantization.report import CalibrationSummary

STEM_BIT_WIDTH = 8
FLOAT_PRECISION = "float"
SUPPORTED_BIT_WIDTHS = {
    f"w{weight_bits}a{activation_bits}" for weight_bits in (2, 3, 4, 8) for activation_bits in range(2, 9)
}


@dataclass(frozen=True)
class OptionSyntax:
    """Optional `Annotated` metadata of a config field: how the option is written as text."""

    metavar: str | None = None
    flag: str | None = None
    """Defaults to the field's name, with hyphens."""
    parse_text: Callable[[str], Any] | None = None
    """Converts a command-line value or a TOML string. Raises `ValueError` for an invalid one."""
    default_text: str | None = None
    """Replaces the field's default in the help text."""


class BitWidths(NamedTuple):
    """The bit widths of a layer's weights and input activations."""

    weight_bits: int
    activation_bits: int

    @classmethod
    def parse_string(cls, bits: str) -> Self:
        """Parse `bits`, which has the form "w4a4"."""
        return cls(*map(int, bits.removeprefix("w").split("a")))


def _normalize_bits(bits: str) -> str:
    if bits.lower() not in SUPPORTED_BIT_WIDTHS:
        raise ValueError(f"expected the form w4a4, with 2, 3, 4 or 8 for w and 2 to 8 for a, but got {bits}")
    return bits.lower()


def _normalize_layer_bits(layers: dict[str, str]) -> dict[str, str]:
    return {
        pattern: FLOAT_PRECISION if bits.lower() == FLOAT_PRECISION else _normalize_bits(bits)
        for pattern, bits in layers.items()
    }


Effort = Literal["medium", "low", "high", "paper"]
EffortOption = Annotated[
    Effort,
    Field(description="The image and iteration counts. low takes minutes. paper is AxisQ's schedule, for a GPU."),
]
SeedOption = Annotated[int, Field(ge=0, lt=2**32, description="The seed of all random sampling in the calibration.")]
DeviceOption = Annotated[
    str,
    Field(description="The PyTorch device to train on, such as cuda. In deploy, cpu also runs the ONNX file there."),
    OptionSyntax("DEVICE"),
]


class MethodConfig(Record):
    """The options of one quantization method, and the properties of the method that its callers depend on.

    Each field is a command-line option, a TOML key and a Python keyword, and its description is the help text. Methods
    that share an option must declare it with the same type and constraints.
    """

    name: ClassVar[str]
    """The value of `--method`."""
    summary: ClassVar[str]
    """A noun phrase for the help text of `--method`."""
    handler: ClassVar[str]
    """The calibration function, as `module:function`. It is imported only when the method runs."""
    prepares_graph: ClassVar[bool] = False
    """Whether the handler receives the graph after `prepare_graph_for_quantization`, which affects layer names."""
    caches_images: ClassVar[bool] = False
    """Whether the handler stores the preprocessed images on disk."""
    uses_stage_cache: ClassVar[bool] = False
    """Whether the handler resumes from a `StageCache` in the calibrated directory."""

    bits: Annotated[str, AfterValidator(_normalize_bits), OptionSyntax("wWaA")] = Field(
        default="w4a4", description="The bit widths: W is 2, 3, 4 or 8 for weights, and A is 2 to 8 for activations."
    )
    layers: Annotated[
        dict[str, str], AfterValidator(_normalize_layer_bits), OptionSyntax("PATTERN=BITS", flag="--layer")
    ] = Field(
        default={},
        description="The bit widths of the layers that match a pattern, such as 'decoder.*=w8a8' or 'head=float'. "
        "The last matching pattern takes precedence.",
    )
    images: Annotated[
        PositiveInt,
        OptionSyntax(default_text=f"set by --effort; else {CALIBRATION_IMAGE_COUNT}, or half that for large inputs"),
    ] = Field(default=CALIBRATION_IMAGE_COUNT, description="The maximum number of calibration images.")
    allow_collapse: bool = Field(
        default=False, description="Write the result even if its masks no longer match the float model's."
    )

    @property
    def bit_widths(self) -> BitWidths:
        """The parsed form of `bits`."""
        return BitWidths.parse_string(self.bits)

    @property
    def budget_label(self) -> str:
        """The size or accuracy target, as it appears in the default name of a `deploy` result."""
        return self.bits

    @property
    def uses_masks(self) -> bool:
        """Whether the handler reads the calibration images' masks, if there are any."""
        return False

    @property
    def may_collapse(self) -> bool:
        """Whether a result is written even if its masks have collapsed."""
        return self.allow_collapse

    def get_held_out_count(self, image_count: int) -> int:
        """Return how many of `image_count` available images the handler needs as a held-out set."""
        return 0

    def adjust_for_input_size(self, input_size: tuple[int, int]) -> Self:
        """Halve `images` for a large `input_size`, unless the user or a subclass's validator has set it."""
        if "images" in self.model_fields_set or input_size[0] * input_size[1] <= LARGE_INPUT_PIXEL_COUNT:
            return self
        return self.model_copy(update={"images": self.images // 2})

    @classmethod
    def load_handler(cls) -> "Callable[[Graph, CalibrationInputs, Self], CalibrationSummary]":
        """Import the method's handler, which quantizes a float graph in place and returns the method's report."""
        return pkgutil.resolve_name(cls.handler)
