"""The schema of ChannelQuantize."""

from camoquant.ir.schemas.building_blocks import (
    CHANNELS,
    STATIC_QUANTIZER_ATTRIBUTES,
    declare_activation,
    declare_quant_table,
    declare_quantized_rows,
)
from camoquant.ir.schemas.op_schema import OpKind, OpSchema

CHANNEL_QUANTIZER = OpSchema(
    name="ChannelQuantize",
    torch_name="camoquant::channel_quantize",
    kind=OpKind.TOKEN_QUANTIZER,
    description="Quantizes each channel with its own static bit width, step size and zero point. The step sizes are "
    "folded into the following layer's weights, so every row scale is 1. The method `axisq` uses it.",
    operands=(declare_activation("..., channels", "The activation."), declare_quant_table("channels", "channel")),
    outputs=declare_quantized_rows("..."),
    attributes=(CHANNELS,),
    implied_attributes=STATIC_QUANTIZER_ATTRIBUTES,
    native_settings={"quantizer.scheme": "QuantScheme::kStatic"},
)
