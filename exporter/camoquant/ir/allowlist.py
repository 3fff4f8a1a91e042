"""The allowlist of operators that a stored graph may call. Loading a calibrated directory can run no other code."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from camoquant.ir.ops import ONNX_OP_TYPES


def get_aten_operators(names: str) -> frozenset[Any]:
    """Return the ATen overloads in the whitespace-separated `names`: `name.overload`, or `name` for the default."""
    parts = (name.partition(".") for name in names.split())
    return frozenset(getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in parts)


DATA_MOVEMENT_OPS = get_aten_operators("""
    cat constant_pad_nd expand flip gather index.Tensor index_select permute reflection_pad2d repeat
    replication_pad2d reshape roll select.int slice.Tensor slice_scatter select_scatter split_with_sizes
    squeeze.dim squeeze.dims unsqueeze
""")
"""Operators that rearrange the elements of their first argument without arithmetic."""

SPATIAL_OPS = get_aten_operators("""
    adaptive_avg_pool2d avg_pool2d convolution grid_sampler_2d max_pool2d pixel_shuffle pixel_unshuffle
    upsample_bicubic2d.vec upsample_bilinear2d.vec upsample_nearest2d.vec
""")
"""Operators that return channels-first feature maps."""

MATMUL_OPS = get_aten_operators("bmm linear matmul mm scaled_dot_product_attention")

NORMALIZATION_OPS = get_aten_operators("group_norm instance_norm layer_norm log_softmax.int softmax.int")

WIDE_RANGE_OPS = get_aten_operators("""
    acos acosh asin atanh cosh cumsum exp expm1 linalg_vector_norm log log1p mean mean.dim pow.Scalar
    pow.Tensor_Scalar pow.Tensor_Tensor prod.dim_int reciprocal rsqrt sinh sqrt sum.dim_IntList tan var.correction
    var.dim
""")
"""Operators whose results, derivatives or partial sums can exceed the FP16 range."""

POINTWISE_OPS = get_aten_operators("""
    abs add.Scalar add.Tensor asinh atan bitwise_and.Tensor bitwise_not bitwise_or.Tensor ceil clamp clamp.Tensor cos
    div.Scalar div.Tensor div.Tensor_mode elu eq.Scalar eq.Tensor erf floor ge.Scalar ge.Tensor gelu gt.Scalar
    gt.Tensor hardsigmoid hardswish hardtanh le.Scalar le.Tensor leaky_relu logical_and logical_not logical_or
    lt.Scalar lt.Tensor maximum minimum mish mul.Scalar mul.Tensor ne.Scalar ne.Tensor neg prelu relu round
    sigmoid sign silu sin softplus sub.Scalar sub.Tensor tanh where.self
""")

MISCELLANEOUS_OPS = get_aten_operators("""
    _to_copy amax amin arange.start_step copy full full_like max.dim min.dim scatter.src sort sym_size.int topk
""")

SIZE_ARITHMETIC_OPS = (operator.add, operator.floordiv, operator.getitem, operator.mul, operator.sub)

ATEN_OPERATORS = (
    DATA_MOVEMENT_OPS
    | SPATIAL_OPS
    | MATMUL_OPS
    | NORMALIZATION_OPS
    | WIDE_RANGE_OPS
    | POINTWISE_OPS
    | MISCELLANEOUS_OPS
)

OPERATOR_NAMES: dict[Any, str] = {
    **{target: str(target) for target in (*ATEN_OPERATORS, *ONNX_OP_TYPES)},
    **{target: f"operator.{target.__name__}" for target in SIZE_ARITHMETIC_OPS},
}


def bind_arguments(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of an ATen call by parameter name, in schema order and including defaults.

    Args:
        target: The ATen overload whose schema defines the parameters.
        args: The positional arguments of the call.
        kwargs: The keyword arguments of the call.
    """
    defaults = {parameter.name: parameter.default_value for parameter in target._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def is_random_op(target: Any) -> bool:
    """Return whether the operator `target` is tagged as using a random number generator.

    Attention is excluded: it has the tag for its optional dropout, which is checked separately.
    """
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()) and "attention" not in str(target)
