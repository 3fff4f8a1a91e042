"""The PyTorch definitions of the ops in `ir.schemas`, which are both the simulation and the reference for the kernels.

Importing this package imports each of its modules, which register their definitions.
"""

import sys
from typing import Any

from torch import fx

from camoquant._utils.discovery import import_submodules
from camoquant.ir.ops.definition import get_definition
from camoquant.ir.schemas.op_schema import OpSchema
from camoquant.ir.schemas.registry import MATMUL_SCHEMAS, OP_SCHEMAS, QUANTIZER_SCHEMAS

import_submodules(sys.modules[__name__])


def get_torch_operator(op_type: str) -> Any:
    """Return the torch operator that calibrated graphs call for the op named `op_type`."""
    return get_definition(OP_SCHEMAS[op_type]).compute_result


TOKEN_GROUP_QUANTIZE = get_torch_operator("TokenGroupQuantize")
BALANCED_QUANTIZE = get_torch_operator("BalancedQuantize")
CHANNEL_QUANTIZE = get_torch_operator("ChannelQuantize")
DCT_BAND_QUANTIZE = get_torch_operator("DctBandQuantize")
LOW_BIT_GEMM = get_torch_operator("LowBitGemm")
LOW_BIT_CONV = get_torch_operator("LowBitConv")
LOW_BIT_BAND_GEMM = get_torch_operator("LowBitBandGemm")

QUANTIZER_OPS: dict[object, str] = {get_torch_operator(op.name): op.name for op in QUANTIZER_SCHEMAS}
"""Each operator takes an activation followed by constants, and returns codes and row scales."""

LOW_BIT_MATMUL_OPS: dict[object, str] = {get_torch_operator(op.name): op.name for op in MATMUL_SCHEMAS}
"""Each operator takes codes and row scales followed by constants, and returns a tensor with the dtype of the bias."""

ONNX_OP_TYPES = QUANTIZER_OPS | LOW_BIT_MATMUL_OPS
"""The ONNX op type and TensorRT plugin name of each operator."""


def get_operator_schema(operator: object) -> OpSchema:
    """Return the schema of the torch `operator`, a key of `ONNX_OP_TYPES`."""
    return OP_SCHEMAS[ONNX_OP_TYPES[operator]]


def get_operand_names(operator: object) -> tuple[str, ...]:
    """Return the operand names of the torch `operator`, a key of `ONNX_OP_TYPES`."""
    return get_operator_schema(operator).operand_names


def get_quantizer_node(matmul_node: fx.Node) -> fx.Node:
    """Return the quantizer whose codes `matmul_node` reads through a getitem node."""
    return matmul_node.all_input_nodes[0].all_input_nodes[0]
