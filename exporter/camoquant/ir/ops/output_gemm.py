"""The definitions of OutputNorm and OutputLowBitGemm, which call those of Norm and LowBitGemm."""

from camoquant.ir.ops import float_ops, low_bit_matmul  # noqa: F401  Registers the definitions that this module reads.
from camoquant.ir.ops.definition import OpDefinition, get_definition, register_definition
from camoquant.ir.ops.output_quantizers import accept_output_attributes, create_result_function
from camoquant.ir.schemas.operators.output_gemm import OUTPUT_GEMM, OUTPUT_NORM

register_definition(
    OUTPUT_NORM,
    OpDefinition(
        create_result_function(OUTPUT_NORM),
        propagate_magnitudes=accept_output_attributes(get_definition(OUTPUT_NORM.base).propagate_magnitudes),
    ),
)
register_definition(OUTPUT_GEMM, OpDefinition(create_result_function(OUTPUT_GEMM)))
