"""FusedOp: a sequence of ops that one kernel runs, defined as the composition of the ops' definitions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from camoquant.ir.ops.definition import get_definition
from camoquant.ir.schemas.fused_schema import FusedSchema
from camoquant.ir.schemas.op_schema import OpSchema, TypeRule
from camoquant.ir.schemas.registry import OP_SCHEMAS

QUANTIZED_OPERAND_NAMES = ("codes", "row_scale")
ACTIVATION_OPERAND_NAMES = frozenset(
    operand.name for op in OP_SCHEMAS.values() for operand in op.operands if not operand.is_constant
)
"""The operands that depend on the model input."""


class OpExecution(NamedTuple):
    """The operands, attributes and result of one op in one execution of a `FusedOp`."""

    op: OpSchema
    operands: list[Tensor]
    attributes: dict[str, Any]
    result: Any


class FusedOp(FusedSchema):
    """A callable node target that runs `ops` in sequence, with float32 intermediates.

    The op at `rounding_index` reads its input in the dtype of a float result, as it does when it is a separate node.
    """

    __name__ = "fused_op"  # torch.fx derives node names from the target's __name__.

    def execute_ops(self, operands: Sequence[Tensor], attributes: Mapping[str, Any]) -> Iterator[OpExecution]:
        """Run the definition of each op on `operands` and `attributes`, and yield each op's execution."""
        values_by_name = {
            operand.name: value.float() if operand.type_rule == TypeRule.RESULT and operand.is_constant else value
            for operand, value in zip(self.operands, operands, strict=True)
        }
        attributes = self.apply_defaults(attributes)
        for index, op in enumerate(self.ops):
            if index == self.rounding_index:
                values_by_name["x"] = values_by_name["x"].to(self._get_result_dtype(operands))
            op_operands = [values_by_name[name] for name in op.operand_names]
            op_attributes = {name: attributes[name] for name in op.attribute_names}
            result = get_definition(op).compute_result(*op_operands, **op_attributes)
            values_by_name.update(zip(op.output_names, result if len(op.outputs) > 1 else [result], strict=True))
            yield OpExecution(op, op_operands, op_attributes, result)

    def __call__(self, *operands: Tensor, **attributes: Any) -> Any:
        *_, last_execution = self.execute_ops(operands, attributes)
        if self.has_quantized_output:
            return last_execution.result
        return last_execution.result.to(self._get_result_dtype(operands)).contiguous()

    def _get_result_dtype(self, operands: Sequence[Tensor]) -> torch.dtype:
        return operands[self.operand_names.index(self.dtype_operand_name)].dtype
