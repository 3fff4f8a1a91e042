"""The schema of BalancedQuantize."""

from dataclasses import replace

from camoquant.ir.schemas.attributes import Attribute, Choice, Float, Integer
from camoquant.ir.schemas.building_blocks import (
    CHANNELS,
    GROUP,
    MAX_MULTIPLIER,
    SCOPE,
    SMOOTHING_TABLE,
    declare_activation,
    declare_quantized_rows,
)
from camoquant.ir.schemas.code_packing import PACKED_BITS_CONSTRAINT, PACKED_CHANNELS_CONSTRAINT, PACKING
from camoquant.ir.schemas.constants import BALANCED_GROUP_SIZE
from camoquant.ir.schemas.op_schema import Constraint, OpKind, OpSchema

BALANCED_QUANTIZER = OpSchema(
    name="BalancedQuantize",
    torch_name="camoquant::balanced_quantize",
    kind=OpKind.TOKEN_QUANTIZER,
    description="Centers and scales each channel, applies a Hadamard rotation, and quantizes each group of 32 channels "
    "with its own step size. Below 8 bits, the signed grid has no zero level. The following layer's weights and bias "
    "invert the smoothing and the rotation. The method `auto` uses it.",
    operands=(declare_activation("..., channels", "The activation."), SMOOTHING_TABLE),
    outputs=declare_quantized_rows("...", has_packing=True),
    attributes=(
        CHANNELS,
        Attribute("bits", Integer(1, 8), "quantizer.groups.bits", "The bit width of a level."),
        Attribute(
            "rotation",
            Integer(1, BALANCED_GROUP_SIZE),
            "quantizer.rotation.size",
            "The channel count of one Hadamard transform. 1 disables the rotation.",
            identifier="rotation_size",
        ),
        Attribute("is_unsigned", Choice((0, 1)), "quantizer.rotation.is_unsigned", "Whether the grid starts at zero."),
        replace(SCOPE, domain=Choice((0, 1)), description="What shares one scale: a token (0) or an image (1)."),
        Attribute(
            "reach",
            Float(exclusive_minimum=0),
            "quantizer.rotation.clip_ratio",
            "The clip radius as a fraction of the group's maximum magnitude.",
            identifier="clip_ratio",
        ),
        PACKING,
    ),
    implied_attributes={GROUP: "BALANCED_GROUP_SIZE", MAX_MULTIPLIER: "MAX_CODE // min((1 << bits) - 1, MAX_CODE)"},
    constraints=(
        Constraint(
            "is_power_of_two(rotation) and channels % rotation == 0",
            "rotation={rotation} must be a power of two that divides channels={channels}",
        ),
        PACKED_CHANNELS_CONSTRAINT,
        PACKED_BITS_CONSTRAINT,
        Constraint(
            "packing in (0, 3 - 2 * is_unsigned)",  # CodePacking.ODD or CodePacking.UNSIGNED.
            "packing={packing} must be 0 or {3 - 2 * is_unsigned} for is_unsigned={is_unsigned}",
        ),
    ),
    native_settings={"quantizer.scheme": "QuantScheme::kBalanced"},
)
