"""Lowering of a static-shape graph to allow-listed ops, in forms that ONNX Runtime and TensorRT compute correctly.

A lowering rule is a PyTorch function that computes an operator's result from other operators. Importing a module
registers its rules.
"""

from camoquant.frontend.capture.lowering import (  # noqa: F401  (importing a module registers its rules)
    attention,
    complex_pairs,
    indexing,
    pointwise,
    reductions,
    resampling,
    scatter,
    variable_weights,
)
from camoquant.frontend.capture.lowering.recorder import lower_operators
from camoquant.frontend.capture.lowering.rules import OperatorCall, list_matching_rules

__all__ = ["OperatorCall", "list_matching_rules", "lower_operators"]
