"""The schema of TokenGroupQuantize."""

from camoquant.ir.schemas.attributes import Attribute, Float, Integer
from camoquant.ir.schemas.building_blocks import (
    CHANNELS,
    GROUP,
    MAX_MULTIPLIER,
    SCOPE,
    declare_activation,
    declare_quantized_rows,
)
from camoquant.ir.schemas.code_packing import PACKED_BITS_CONSTRAINT, PACKED_CHANNELS_CONSTRAINT, PACKING, CodePacking
from camoquant.ir.schemas.constants import MAX_GROUP_SIZE
from camoquant.ir.schemas.op_schema import Constraint, OpKind, OpSchema

TOKEN_GROUP_QUANTIZER = OpSchema(
    name="TokenGroupQuantize",
    torch_name="camoquant::token_group_quantize",
    kind=OpKind.TOKEN_QUANTIZER,
    description="Quantizes each group of consecutive channels of a token on a symmetric grid, with a clip radius that "
    "is computed from the group. A group's step size is an integer multiple of the shared scale, and a code is the "
    "level times that multiplier. The method `tdq` uses it.",
    operands=(declare_activation("..., channels", "The activation."),),
    outputs=declare_quantized_rows("...", has_packing=True),
    attributes=(
        CHANNELS,
        Attribute("bits", Integer(2, 8), "quantizer.groups.bits", "The bit width of a level."),
        GROUP,
        MAX_MULTIPLIER,
        SCOPE,
        Attribute("fixed_scale", Float(minimum=0), "quantizer.groups.fixed_scale", "The scale if `scope` is 2."),
        Attribute(
            "radius_rank",
            Integer(0, MAX_GROUP_SIZE),
            "quantizer.groups.radius_rank",
            "The 1-based ascending rank of the magnitude that becomes the clip radius. 0 selects the maximum.",
        ),
        Attribute(
            "zero_rank",
            Integer(0, MAX_GROUP_SIZE),
            "quantizer.groups.zero_bin_rank",
            "The maximum number of a group's values that DCRP allows in the zero bin. 0 disables DCRP.",
            identifier="zero_bin_rank",
        ),
        Attribute(
            "tau",
            Float(minimum=0),
            "quantizer.groups.tau",
            "DCRP's maximum step size, in standard deviations of the group.",
        ),
        Attribute(
            "floor",
            Float(minimum=0, maximum=1),
            "quantizer.groups.min_radius_ratio",
            "The minimum fraction of the clip radius that DCRP retains. 0 selects the paper's unguarded rule.",
            identifier="min_radius_ratio",
        ),
        PACKING,
    ),
    constraints=(
        Constraint(
            "max_multiplier * ((1 << (bits - 1)) - 1) <= MAX_CODE",
            "max_multiplier={max_multiplier} must be at most {MAX_CODE // ((1 << (bits - 1)) - 1)} for bits={bits}, "
            "so that the codes fit in int8",
        ),
        Constraint("radius_rank <= group", "radius_rank={radius_rank} must be at most group={group}"),
        Constraint("zero_rank <= group", "zero_rank={zero_rank} must be at most group={group}"),
        PACKED_CHANNELS_CONSTRAINT,
        PACKED_BITS_CONSTRAINT,
        Constraint(f"packing in (0, {CodePacking.SIGNED})", f"packing={{packing}} must be 0 or {CodePacking.SIGNED}"),
        Constraint(
            "packing == 0 or group == BALANCED_GROUP_SIZE",
            "packing={packing} requires group={group} to be {BALANCED_GROUP_SIZE}",
        ),
    ),
    native_settings={"quantizer.scheme": "QuantScheme::kTokenGroups"},
)
