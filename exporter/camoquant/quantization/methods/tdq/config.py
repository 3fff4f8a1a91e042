"""The options of `tdq`."""

from typing import Literal

from pydantic import Field

from camoquant.quantization.config import MethodConfig


class TdqConfig(MethodConfig):
    """COD-TDQ: dynamic token-group scales, with dual-constraint range projection (DCRP)."""

    name = "tdq"
    summary = "COD-TDQ's token-group quantization"
    handler = "camoquant.quantization.methods.tdq.calibrate:calibrate_tdq"

    group: Literal[8, 16, 32, 64, 128, 256] = Field(
        default=32, description="The number of channels in a group, g: a power of two from 8 to 256."
    )
    percentile: float = Field(
        default=100, gt=0, le=100, description="The percentile of a group's magnitudes that becomes its clip radius."
    )
    dcrp: Literal["auto", "off", "guarded", "literal"] = Field(
        default="auto",
        description="The form of DCRP, which shrinks the clip radius. literal follows the paper, guarded applies "
        "--dcrp-floor, and auto uses guarded in the layers whose output error it reduces.",
    )
    tau: float = Field(default=1.0, gt=0, le=1e6, description="DCRP's maximum step size, τ, in standard deviations.")
    zr: float = Field(default=0.2, gt=0, le=1, description="DCRP's maximum fraction of a group in the zero bin.")
    dcrp_floor: float = Field(
        default=0.75, gt=0, le=1, description="The minimum fraction of the clip radius that guarded DCRP keeps."
    )
    conv_scale: Literal["image", "calibrated"] = Field(
        default="image",
        description="Whether an overlapping convolution's float scale is computed per image or fixed by calibration.",
    )
    rounding: Literal["gptq", "nearest"] = Field(default="gptq", description="The weight rounding algorithm.")
