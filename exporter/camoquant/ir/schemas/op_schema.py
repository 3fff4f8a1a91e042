"""`OpSchema`, the declaration of one operator, and its operands and constraints."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum, IntEnum
from functools import cached_property

from camoquant.ir.schemas.attributes import Attribute
from camoquant.ir.schemas.shapes import ShapePattern, parse_shape_pattern


class OpKind(Enum):
    """The role of an op, which decides where it can occur in a fused op. See `fusion_patterns`."""

    TOKEN_QUANTIZER = "Per-token quantizers"
    BAND_QUANTIZER = "Band quantizers"
    MATMUL = "Matrix multiplications"
    TRANSFORM = "Float transforms"
    ACTIVATION = "Activation functions"
    ATTENTION = "Attention"
    OUTPUT_QUANTIZER = "Output quantizers"
    OUTPUT_MATMUL = "Second matrix multiplications"


class TypeRule(Enum):
    """The data types that a tensor can have."""

    INT8 = "int8"
    INT32 = "int32"
    FLOAT16 = "float16"
    FLOAT32 = "float32"
    ANY_FLOAT = "float16 or float32"
    RESULT = "float16 or float32, as the node's result"


class CheckLevel(IntEnum):
    """Where a constraint applies. Each level also checks the constraints of the levels before it."""

    FILE = 0
    """Everywhere: a file that violates the constraint is invalid."""
    KERNELS = 1
    """In the CPU and CUDA kernels, but not in the ONNX function bodies."""
    CUDA = 2


@dataclass(frozen=True)
class Operand:
    """An input or output tensor of an op."""

    name: str
    """The stored name. In a fused op, an output replaces the operand with its name for the following ops."""
    type_rule: TypeRule
    shape: str
    """A shape pattern, as `shapes` defines it."""
    description: str
    _: KW_ONLY
    is_constant: bool = False
    """Whether the tensor is an initializer, as opposed to an activation."""
    identifier: str = ""
    """The name in C++, where the stored name is not the standard term."""

    @property
    def shape_pattern(self) -> ShapePattern:
        return parse_shape_pattern(self.shape)


@dataclass(frozen=True)
class Constraint:
    """A condition on attributes and dimensions."""

    condition: str
    """An expression, as `expressions` defines it."""
    message: str
    """The error message, without a final period. Expressions in braces are replaced with their values."""
    level: CheckLevel = CheckLevel.FILE


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OpSchema:
    """The declaration of an operator. `ir.ops` registers its PyTorch definition and its tolerance rule."""

    name: str
    """The ONNX op type and TensorRT plugin name."""
    kind: OpKind
    description: str
    operands: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    attributes: tuple[Attribute, ...] = ()
    implied_attributes: Mapping[Attribute, str] = field(default_factory=dict)
    """Values that are not stored, as expressions of the attributes. Every quantizer has a `scope`, a `group` and a
    `max_multiplier`, either stored or implied."""
    constraints: tuple[Constraint, ...] = ()
    native_settings: Mapping[str, str] = field(default_factory=dict)
    """C++ enumerators that select this op's code in the kernels, by member of `NodeConfig`."""
    torch_name: str | None = None
    """The name of the torch operator that calibrated directories store. None for an op that only fusion creates."""
    has_reduction_launch: bool = False
    """Whether a reduction over all tokens needs a kernel launch before the main one."""

    @cached_property
    def operand_names(self) -> tuple[str, ...]:
        return tuple(operand.name for operand in self.operands)

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        return tuple(output.name for output in self.outputs)

    @cached_property
    def attribute_names(self) -> tuple[str, ...]:
        return tuple(attribute.name for attribute in self.attributes)

    @property
    def is_quantizer(self) -> bool:
        return self.kind in (OpKind.TOKEN_QUANTIZER, OpKind.BAND_QUANTIZER, OpKind.OUTPUT_QUANTIZER)

    def list_shape_attributes(self, tensor: Operand) -> list[str]:
        """Return the names of the attributes that the shape of `tensor`, an operand or an output, depends on."""
        return [name for name in tensor.shape_pattern.list_variables() if name in self.attribute_names]

    def __repr__(self) -> str:
        return f"OpSchema({self.name})"

    def __deepcopy__(self, memo: object) -> "OpSchema":
        """Return `self`, because schemas are compared by identity."""
        return self
