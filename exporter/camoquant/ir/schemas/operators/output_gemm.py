"""The schemas of the LayerNorm and the GEMM that follow another GEMM in the same node, around an output quantizer."""

from dataclasses import replace

from camoquant.ir.schemas.op_schema import OpKind, OpSchema, TypeRule
from camoquant.ir.schemas.operators.float_ops import NORM
from camoquant.ir.schemas.operators.low_bit_matmul import GEMM
from camoquant.ir.schemas.operators.output_quantizers import OutputOpSchema, declare_output_op

_FIELDS = {"output_epsilon": "output_epsilon", "output_spacing": "output_level_stride"}
"""The members of `NodeConfig` for the attributes that do not describe the output quantizer's codes."""


def _declare_next_layer_op(base: OpSchema, kind: OpKind, description: str) -> OutputOpSchema:
    op = declare_output_op(base)
    attributes = (replace(attribute, field=_FIELDS.get(attribute.name, attribute.field)) for attribute in op.attributes)
    operands = (
        replace(operand, type_rule=TypeRule.FLOAT16) if operand.name == "x" else operand for operand in op.operands
    )
    return replace(op, kind=kind, description=description, operands=tuple(operands), attributes=tuple(attributes))


OUTPUT_NORM = _declare_next_layer_op(
    NORM, OpKind.TRANSFORM, "Rounds the result of a matmul to float16, and applies `Norm` for the next layer."
)
OUTPUT_GEMM = _declare_next_layer_op(
    GEMM, OpKind.OUTPUT_MATMUL, "Applies `LowBitGemm` to the codes of an output quantizer."
)
