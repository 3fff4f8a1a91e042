"""The options of `axisq`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from camoquant._utils.options import MAX_TILE_EXTENT, parse_size
from camoquant.quantization.config import (
    STEM_BIT_WIDTH,
    DeviceOption,
    EffortOption,
    MethodConfig,
    OptionSyntax,
    SeedOption,
)
from camoquant.quantization.schedules import RECONSTRUCTION_SCHEDULES, ReconstructionSchedule

MAX_BAND_BIT_WIDTH = 6

TileExtent = Annotated[int, Field(ge=1, le=MAX_TILE_EXTENT)]


class AxisqConfig(MethodConfig):
    """AxisQ: activation bits allocated per channel or per DCT band, then block reconstruction."""

    name = "axisq"
    summary = "AxisQ's per-channel and per-band mixed precision"
    handler = "camoquant.quantization.methods.axisq.calibrate:calibrate_axisq"
    prepares_graph = True
    caches_images = True
    uses_stage_cache = True

    effort: EffortOption = "medium"
    channel_bits: Literal["fisher", "uniform"] = Field(
        default="fisher", description="Whether bits are allocated to channels by their Fisher cost or uniformly."
    )
    bands: Literal["ggn", "error", "off"] = Field(
        default="ggn",
        description="The cost for allocating bits to DCT bands: error is the squared error, and ggn adds its "
        "Gauss-Newton weighting. off quantizes every layer per channel.",
    )
    band_layers: Annotated[
        tuple[str, ...],
        BeforeValidator(lambda patterns: (patterns,) if isinstance(patterns, str) else patterns),
        OptionSyntax("PATTERN", default_text="Linear layers from stage 3 on"),
    ] = Field(default=(), description="The layers that are quantized per band, such as '*.mlp.*'.")
    tile: Annotated[
        tuple[TileExtent, TileExtent] | None,
        BeforeValidator(lambda size: (size, size) if isinstance(size, int) else size),
        OptionSyntax("H[xW]", parse_text=parse_size, default_text="a size that divides the token grid"),
    ] = Field(default=None, description="The tile size of the DCT, in tokens.")
    hessian: Literal["boundary", "plain"] = Field(
        default="boundary", description="Whether the shallow blocks' Hessian gives the object boundary more weight."
    )
    seed: SeedOption = 0
    device: DeviceOption = "cpu"

    @model_validator(mode="before")
    @classmethod
    def _apply_dependent_defaults(cls, options: dict[str, Any]) -> dict[str, Any]:
        schedule = RECONSTRUCTION_SCHEDULES.get(str(options.get("effort", cls.model_fields["effort"].default)))
        return {"images": schedule.image_count} | options if schedule else options

    @model_validator(mode="after")
    def _validate_band_options(self) -> Self:
        if self.bands == "off" and (self.band_layers or self.tile):
            raise ValueError("band_layers and tile have no effect when bands is off")
        if any(bits.endswith("a7") for bits in self.layers.values()):
            raise ValueError(
                f"layers: axisq gives a layer's activations 2 to {MAX_BAND_BIT_WIDTH} bits, or {STEM_BIT_WIDTH}"
            )
        if self.bit_widths.activation_bits > MAX_BAND_BIT_WIDTH:
            raise ValueError(
                f"bits: axisq gives activations at most {MAX_BAND_BIT_WIDTH} bits. For more, use the method auto"
            )
        return self

    @property
    def schedule(self) -> ReconstructionSchedule:
        """The block reconstruction schedule that `effort` selects."""
        return RECONSTRUCTION_SCHEDULES[self.effort]

    @property
    def uses_masks(self) -> bool:
        return self.channel_bits == "fisher"
