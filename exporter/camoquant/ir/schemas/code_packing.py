"""The attribute that selects how codes are stored, and its constraints. docs/reference/formats.md has the layout."""

from enum import IntEnum
from typing import NamedTuple

from camoquant.ir.schemas.attributes import Attribute, Choice
from camoquant.ir.schemas.op_schema import Constraint, OpSchema

NIBBLE_BIT_WIDTH = 4


class CodePacking(IntEnum):
    """The grid that the nibbles of packed codes index. A code is a grid point times its group's multiplier."""

    NONE = 0
    """One int8 code per byte."""
    UNSIGNED = 1
    SIGNED = 2
    ODD = 3

    @property
    def min_code(self) -> int:
        """The grid point of nibble 0."""
        return {CodePacking.SIGNED: -8, CodePacking.ODD: -15}.get(self, 0)

    @property
    def code_stride(self) -> int:
        """The distance between grid points."""
        return 2 if self == CodePacking.ODD else 1


PACKING = Attribute(
    "packing",
    Choice(tuple(packing.value for packing in CodePacking)),
    "quantizer.packing",
    "How `codes` is stored: one per byte (0), or as nibbles and one multiplier per group of 32 channels. A code is the "
    "multiplier times `nibble` (1), `nibble - 8` (2) or `2 * nibble - 15` (3).",
    default=CodePacking.NONE.value,
)
PACKED_CHANNELS_CONSTRAINT = Constraint(
    "packing == 0 or channels % BALANCED_GROUP_SIZE == 0",
    "packing={packing} requires channels={channels} to be a multiple of {BALANCED_GROUP_SIZE}",
)
PACKED_BITS_CONSTRAINT = Constraint(
    f"packing == 0 or bits <= {NIBBLE_BIT_WIDTH}",
    f"packing={{packing}} requires bits={{bits}} to be at most {NIBBLE_BIT_WIDTH}",
)


class PackingAttributeNames(NamedTuple):
    """The stored names of the attributes that determine the layout of an op's codes."""

    channels: str
    packing: str


def find_packing_attribute_names(op: OpSchema) -> PackingAttributeNames | None:
    """Return the names for `op`, which have a prefix for an output quantizer, or None if its codes cannot be packed."""
    name = next((name for name in op.attribute_names if name.endswith(PACKING.name)), None)
    return PackingAttributeNames(name.removesuffix(PACKING.name) + "channels", name) if name else None
