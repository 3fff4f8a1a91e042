"""The op sequences that have a kernel. A new per-token quantizer or activation function joins them by its kind."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from camoquant.ir.schemas.op_schema import CheckLevel, Constraint, OpSchema
from camoquant.ir.schemas.operators.activation import ACTIVATION
from camoquant.ir.schemas.operators.balanced import BALANCED_QUANTIZER
from camoquant.ir.schemas.operators.bands import BAND_GEMM, DCT_BAND_QUANTIZER
from camoquant.ir.schemas.operators.deformable import DEFORMABLE_PATCHES
from camoquant.ir.schemas.operators.depthwise_conv import DEPTHWISE_CONV
from camoquant.ir.schemas.operators.float_ops import ADD, BILINEAR, DEPTHWISE, GELU, GELU_GATE, NORM, PATCHES, RELU
from camoquant.ir.schemas.operators.group_norm import GROUP_NORM
from camoquant.ir.schemas.operators.interpolate import INTERPOLATE
from camoquant.ir.schemas.operators.low_bit_matmul import CONV, GEMM
from camoquant.ir.schemas.operators.output_gemm import OUTPUT_GEMM, OUTPUT_NORM
from camoquant.ir.schemas.operators.output_quantizers import (
    OUTPUT_DCT_BAND_QUANTIZER,
    OUTPUT_QUANTIZERS_BY_BASE,
    PER_TOKEN_OUTPUT_QUANTIZERS,
    OutputOpSchema,
)
from camoquant.ir.schemas.operators.pointwise import POINTWISE_SCHEMAS
from camoquant.ir.schemas.operators.pools import ADAPTIVE_MEAN, WINDOW_MAX, WINDOW_MEAN
from camoquant.ir.schemas.operators.row_maps import CONCAT_ROWS, GATHER_ROWS, VECTOR_SEGMENT_CONSTRAINT
from camoquant.ir.schemas.operators.scatter_rows import SCATTER_ROWS
from camoquant.ir.schemas.operators.token_groups import TOKEN_GROUP_QUANTIZER
from camoquant.ir.schemas.registry import (
    ACTIVATION_SCHEMAS,
    ATTENTION_SCHEMAS,
    MATMUL_SCHEMAS,
    PER_TOKEN_QUANTIZER_SCHEMAS,
)


@dataclass(frozen=True)
class FusionPattern:
    """A family of op sequences that one kernel runs."""

    name: str
    positions: tuple[tuple[OpSchema | None, ...], ...]
    """The alternatives for each position of the sequence. None makes a position optional."""
    constraints: tuple[Constraint, ...] = ()
    """Conditions on the stored and implied attributes of several ops."""

    def list_sequences(self) -> list[tuple[OpSchema, ...]]:
        """Return every op sequence that matches."""
        return [tuple(op for op in ops if op) for ops in product(*self.positions)]


_OPTIONAL_NORM = (None, NORM)
_DEPTHWISE_POSITIONS = ((DEPTHWISE,), (None, *ACTIVATION_SCHEMAS, GELU_GATE))
_EPILOGUE_POSITIONS = ((None, ADD), (None, *ACTIVATION_SCHEMAS))
_TOKEN_LOCAL_CONSTRAINT = Constraint(
    "scope != ScaleScope.IMAGE", "scope={scope}, a scale per image, is not supported in this fusion", CheckLevel.CUDA
)
_TOKEN_LOCAL_OUTPUT_CONSTRAINT = Constraint(
    "output_scope != ScaleScope.IMAGE",
    "output_scope={output_scope}, a scale per image, is not supported in this fusion",
    CheckLevel.KERNELS,
)
_BLOCK_CONSTRAINT = Constraint(
    "channels <= MAX_PATCH_ELEMENT_COUNT",
    "channels={channels} must be at most {MAX_PATCH_ELEMENT_COUNT}",
    CheckLevel.CUDA,
)
_PATCH_CONSTRAINTS = (
    Constraint(
        "channels % (patch[0] * patch[1]) == 0", "channels={channels} must be a multiple of the size of patch={patch}"
    ),
    _TOKEN_LOCAL_CONSTRAINT,
    Constraint("is_power_of_two(patch[0] * patch[1])", "patch={patch} must consist of powers of two", CheckLevel.CUDA),
    # Neither a group nor a 16-byte copy may span two pixels.
    Constraint(
        "channels % (patch[0] * patch[1] * max(group, CODE_ALIGNMENT)) == 0",
        "channels={channels} must give each pixel of patch={patch} a multiple of {max(group, CODE_ALIGNMENT)} channels",
        CheckLevel.CUDA,
    ),
    Constraint(
        "patch[0] * patch[1] * max(group, CODE_ALIGNMENT) <= QUANTIZE_THREAD_COUNT * VECTOR_SIZE",
        "patch={patch} must have at most {QUANTIZE_THREAD_COUNT * VECTOR_SIZE // max(group, CODE_ALIGNMENT)} pixels",
        CheckLevel.CUDA,
    ),
    _BLOCK_CONSTRAINT,
)
_WARP_CONSTRAINT = Constraint(
    "channels <= MAX_WARP_CHANNEL_COUNT",
    "channels={channels} must be at most {MAX_WARP_CHANNEL_COUNT}",
    CheckLevel.CUDA,
)
# After a Norm, the CUDA kernel holds each of several segments as it holds a pixel of a patch.
_NORMALIZED_SEGMENT_CONSTRAINTS = tuple(
    Constraint(f"segments == 1 or {condition}", "with segments={segments}, " + message, CheckLevel.CUDA)
    for condition, message in (
        (_TOKEN_LOCAL_CONSTRAINT.condition, _TOKEN_LOCAL_CONSTRAINT.message),
        ("is_power_of_two(segments)", "the segment count must be a power of two"),
        (
            "segment_size % max(group, CODE_ALIGNMENT) == 0",
            "segment_size={segment_size} must be a multiple of {max(group, CODE_ALIGNMENT)}",
        ),
        (
            "segments * max(group, CODE_ALIGNMENT) <= QUANTIZE_THREAD_COUNT * VECTOR_SIZE",
            "the segment count must be at most {QUANTIZE_THREAD_COUNT * VECTOR_SIZE // max(group, CODE_ALIGNMENT)}",
        ),
        ("channels <= MAX_PATCH_ELEMENT_COUNT", "channels={channels} must be at most {MAX_PATCH_ELEMENT_COUNT}"),
    )
)
_GEMM_CONSTRAINTS = (_TOKEN_LOCAL_CONSTRAINT, _WARP_CONSTRAINT)
_ROW_MAP_PATTERNS = (
    FusionPattern("gather", ((GATHER_ROWS,), _OPTIONAL_NORM), (VECTOR_SEGMENT_CONSTRAINT,)),
    FusionPattern("norm_gather", ((NORM,), (GATHER_ROWS,))),
    FusionPattern("concat", ((CONCAT_ROWS,), (None, *PER_TOKEN_QUANTIZER_SCHEMAS))),
    FusionPattern("gather_quantize", ((GATHER_ROWS,), _OPTIONAL_NORM, PER_TOKEN_QUANTIZER_SCHEMAS)),
    FusionPattern(
        "norm_gather_quantize", ((NORM,), (GATHER_ROWS,), PER_TOKEN_QUANTIZER_SCHEMAS), _NORMALIZED_SEGMENT_CONSTRAINTS
    ),
    FusionPattern(
        "gather_gemm", ((GATHER_ROWS,), _OPTIONAL_NORM, PER_TOKEN_QUANTIZER_SCHEMAS, (GEMM,)), _GEMM_CONSTRAINTS
    ),
    FusionPattern("gather_gemm_add", ((GATHER_ROWS,), PER_TOKEN_QUANTIZER_SCHEMAS, (GEMM,), (ADD,)), _GEMM_CONSTRAINTS),
    FusionPattern(
        "norm_gather_gemm",
        ((NORM,), (GATHER_ROWS,), PER_TOKEN_QUANTIZER_SCHEMAS, (GEMM,)),
        (_TOKEN_LOCAL_CONSTRAINT, *_NORMALIZED_SEGMENT_CONSTRAINTS),
    ),
)
_BAND_PATTERNS = (
    FusionPattern(
        "gather_band_quantize", ((GATHER_ROWS,), _OPTIONAL_NORM, (DCT_BAND_QUANTIZER,)), (VECTOR_SEGMENT_CONSTRAINT,)
    ),
    FusionPattern(
        "norm_gather_band_quantize",
        ((NORM,), (GATHER_ROWS,), (DCT_BAND_QUANTIZER,)),
        (Constraint("segments == 1", "segments={segments} must be 1 in this fusion", CheckLevel.KERNELS),),
    ),
    FusionPattern("depthwise_band_quantize", ((DEPTHWISE,), ACTIVATION_SCHEMAS, (DCT_BAND_QUANTIZER,))),
    FusionPattern("band_gemm_scatter", ((BAND_GEMM,), (SCATTER_ROWS,), (None, ADD))),
    FusionPattern("band_gemm_quantize", ((BAND_GEMM,), ACTIVATION_SCHEMAS, (OUTPUT_DCT_BAND_QUANTIZER,))),
)
_DYNAMIC_OUTPUT_QUANTIZERS = tuple(OUTPUT_QUANTIZERS_BY_BASE[op] for op in (BALANCED_QUANTIZER, TOKEN_GROUP_QUANTIZER))


def _declare_gemm_depthwise_patterns(output_quantizer: OutputOpSchema) -> Iterator[FusionPattern]:
    """Yield the patterns of a GEMM and a depthwise convolution whose quantizers have the type of `output_quantizer`."""
    quantizer, name = output_quantizer.base, f"{output_quantizer.base.name.lower()}_gemm_depthwise"
    gemm_positions = ((quantizer,), (GEMM,))
    yield FusionPattern(f"norm_{name}", ((NORM,), *gemm_positions, (DEPTHWISE,)), _GEMM_CONSTRAINTS)
    quantized_constraints = (*_GEMM_CONSTRAINTS, _TOKEN_LOCAL_OUTPUT_CONSTRAINT)
    yield FusionPattern(
        f"norm_{name}_quantize",
        ((NORM,), *gemm_positions, (DEPTHWISE,), (GELU, GELU_GATE), (output_quantizer,)),
        quantized_constraints,
    )
    # An inverted residual applies one function twice, so both ops can share its attributes.
    for function in (RELU, ACTIVATION):
        positions = (*gemm_positions, (function,), (DEPTHWISE,), (function,), (output_quantizer,))
        yield FusionPattern(f"{name}_{function.name.lower()}_quantize", positions, quantized_constraints)


FUSION_PATTERNS = (
    FusionPattern("quantize", (_OPTIONAL_NORM, PER_TOKEN_QUANTIZER_SCHEMAS)),
    # No pass emits Patches. Released files contain it.
    FusionPattern("patch_quantize", (_OPTIONAL_NORM, (PATCHES,), PER_TOKEN_QUANTIZER_SCHEMAS), _PATCH_CONSTRAINTS),
    FusionPattern("band_quantize", (_OPTIONAL_NORM, (DCT_BAND_QUANTIZER,))),
    FusionPattern("norm", ((NORM,),)),
    FusionPattern("resize", ((BILINEAR, INTERPOLATE),)),
    FusionPattern("deformable", ((DEFORMABLE_PATCHES,),)),
    FusionPattern("pool", ((WINDOW_MAX, WINDOW_MEAN, ADAPTIVE_MEAN),)),
    FusionPattern("depthwise", _DEPTHWISE_POSITIONS),
    FusionPattern(
        "depthwise_quantize", (*_DEPTHWISE_POSITIONS, PER_TOKEN_QUANTIZER_SCHEMAS), (_TOKEN_LOCAL_CONSTRAINT,)
    ),
    FusionPattern("depthwise_conv", ((DEPTHWISE_CONV,), (None, *ACTIVATION_SCHEMAS))),
    FusionPattern(
        "depthwise_conv_quantize",
        ((DEPTHWISE_CONV,), (None, *ACTIVATION_SCHEMAS, NORM), PER_TOKEN_QUANTIZER_SCHEMAS),
        (_TOKEN_LOCAL_CONSTRAINT,),
    ),
    FusionPattern("group_norm", ((GROUP_NORM,), (None, *ACTIVATION_SCHEMAS))),
    FusionPattern("matmul", (MATMUL_SCHEMAS, *_EPILOGUE_POSITIONS)),
    FusionPattern("matmul_activation_add", ((GEMM, CONV), ACTIVATION_SCHEMAS, (ADD,))),
    FusionPattern(
        "quantize_gemm",
        (_OPTIONAL_NORM, PER_TOKEN_QUANTIZER_SCHEMAS, (GEMM,), *_EPILOGUE_POSITIONS),
        (_TOKEN_LOCAL_CONSTRAINT, _WARP_CONSTRAINT),
    ),
    FusionPattern("conv_quantize", ((CONV,), (None, *ACTIVATION_SCHEMAS), PER_TOKEN_OUTPUT_QUANTIZERS)),
    FusionPattern("gemm_quantize", ((GEMM,), ACTIVATION_SCHEMAS, PER_TOKEN_OUTPUT_QUANTIZERS)),
    *(
        FusionPattern(
            f"{op.base.name.lower()}_gemm_quantize",
            (_OPTIONAL_NORM, (op.base,), (GEMM,), ACTIVATION_SCHEMAS, (op,)),
            (_TOKEN_LOCAL_CONSTRAINT, _WARP_CONSTRAINT),
        )
        for op in PER_TOKEN_OUTPUT_QUANTIZERS
    ),
    *(pattern for op in _DYNAMIC_OUTPUT_QUANTIZERS for pattern in _declare_gemm_depthwise_patterns(op)),
    *(
        FusionPattern(
            f"{op.base.name.lower()}_patch_gemm_output_gemm",
            ((NORM,), (GATHER_ROWS,), (op.base,), (GEMM,), (OUTPUT_NORM,), (op,), (OUTPUT_GEMM,)),
            (
                Constraint("segments > 1", "segments={segments} must be at least 2 in this fusion", CheckLevel.CUDA),
                *_NORMALIZED_SEGMENT_CONSTRAINTS,
                _TOKEN_LOCAL_OUTPUT_CONSTRAINT,
            ),
        )
        for op in _DYNAMIC_OUTPUT_QUANTIZERS
    ),
    FusionPattern("pointwise", (POINTWISE_SCHEMAS,)),
    FusionPattern(
        "pointwise_quantize", (POINTWISE_SCHEMAS, (BALANCED_QUANTIZER, TOKEN_GROUP_QUANTIZER)), (_BLOCK_CONSTRAINT,)
    ),
    FusionPattern("attention", (ATTENTION_SCHEMAS,)),
    *_ROW_MAP_PATTERNS,
    *_BAND_PATTERNS,
)

PATTERNS_BY_SEQUENCE = {ops: pattern for pattern in FUSION_PATTERNS for ops in pattern.list_sequences()}
"""Every op sequence that has a kernel."""
