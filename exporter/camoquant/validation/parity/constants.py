"""Comparison of the constants and attributes of a file's ops with those of the calibrated graph."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from camoquant.ir.allowlist import DATA_MOVEMENT_OPS
from camoquant.ir.graph import Graph
from camoquant.ir.ops import ONNX_OP_TYPES
from camoquant.ir.ops.fused_op import ACTIVATION_OPERAND_NAMES, FusedOp
from camoquant.ir.schemas.code_packing import PACKING
from camoquant.ir.schemas.constants import WEIGHT_TILE_N
from camoquant.ir.schemas.operators.low_bit_matmul import PER_OUTPUT_OPERAND_NAMES
from camoquant.validation.parity.comparators import CheckResult

aten = torch.ops.aten
FOLDING_RTOL = 1e-6
"""Covers the order in which several FP32 factors are multiplied."""


class OpParameters(NamedTuple):
    """The constant operands and the attributes of one op, by stored name."""

    op_type: str
    constants: dict[str, Tensor]
    attributes: dict[str, Any]


def read_op_parameters(graph: Graph, node: fx.Node) -> OpParameters:
    """Return the parameters of `node`, a quantizer or a low-bit matmul of the calibrated `graph`."""
    op = FusedOp.from_op_type(ONNX_OP_TYPES[node.target])
    constants = {
        name: constant
        for name, operand in zip(op.operand_names, node.args, strict=True)
        if name not in ACTIVATION_OPERAND_NAMES and (constant := graph.get_constant(operand)) is not None
    }
    return OpParameters(op.name, constants, op.apply_defaults(node.kwargs))


def compare_op_parameters(actual: OpParameters, expected: OpParameters, layer_name: str) -> list[CheckResult]:
    """Return a failed result for each parameter that differs by more than the rounding to its stored dtype.

    Args:
        actual: The parameters in the file.
        expected: The parameters in the calibrated graph.
        layer_name: The layer to name in the results.
    """
    if actual.op_type != expected.op_type:
        mismatch_counts = {"the op type": 1}
    else:
        mismatch_counts = {
            f"`{name}`": _count_mismatches(actual.constants[name], constant)
            for name, constant in expected.constants.items()
        } | {
            f"`{name}`": int(not np.array_equal(np.float32(actual.attributes[name]), np.float32(value)))
            for name, value in expected.attributes.items()
            if name != PACKING.name  # The compiler selects it, and loading a file checks it.
        }
    return [
        CheckResult(
            measure=f"values of {name} that differ from the directory's {layer_name}", value=mismatch_count, limit=0
        )
        for name, mismatch_count in mismatch_counts.items()
        if mismatch_count
    ]


def slice_output_channels(matmul: OpParameters, start: int, channel_count: int) -> OpParameters:
    """Return the parameters of `channel_count` output channels of `matmul`, from the tile-aligned index `start`."""
    end = start + channel_count
    constants = {name: matmul.constants[name][start:end] for name in PER_OUTPUT_OPERAND_NAMES}
    constants["weights"] = matmul.constants["weights"][start // WEIGHT_TILE_N : -(-end // WEIGHT_TILE_N)]
    return matmul._replace(constants=matmul.constants | constants)


def fold_factor(matmul: OpParameters, factor: Tensor) -> OpParameters:
    """Return the parameters that compute the output of `matmul` times the scalar or per-channel `factor`."""
    constants = {name: matmul.constants[name] * factor for name in ("col_scale", "bias")}
    return matmul._replace(constants=matmul.constants | constants)


def iterate_foldable_factors(graph: Graph, node: fx.Node, channel_count: int) -> Iterator[Tensor]:
    """Yield each cumulative product of the constant factors that the graph applies to the result of a node.

    Args:
        graph: The calibrated graph.
        node: A matmul, or a node between it and a later factor.
        channel_count: The matmul's output channel count. A factor has this many elements, or one.
    """
    for user in node.users:
        if user.target in DATA_MOVEMENT_OPS:
            yield from iterate_foldable_factors(graph, user, channel_count)
        elif user.target in (aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar):
            operand = user.args[user.args[0] is node]
            factor = torch.tensor(float(operand)) if isinstance(operand, int | float) else graph.get_constant(operand)
            if factor is not None and factor.numel() in (1, channel_count):
                factor = factor.flatten() if user.target in (aten.mul.Tensor, aten.mul.Scalar) else 1 / factor.flatten()
                yield factor
                yield from (
                    factor * downstream_factor
                    for downstream_factor in iterate_foldable_factors(graph, user, channel_count)
                )


def collect_float_values(graph: Graph) -> Tensor:
    """Return the sorted values of the FP32 constants that the float operators of `graph` read, with 0 and 1.

    0 and 1 are the values of an omitted bias and an omitted gain.
    """
    constants = [
        graph.constants[node.name].flatten()
        for node in graph.fx_graph.find_nodes(op="get_attr")
        if graph.constants[node.name].dtype == torch.float32
        and any(user.target not in ONNX_OP_TYPES for user in node.users)
    ]
    return torch.cat([torch.tensor([0.0, 1.0]), *constants]).unique()


def compare_float_tables(tables: Mapping[str, Tensor], float_values: Tensor) -> list[CheckResult]:
    """Return a failed result for each FP32 table of a float op that holds a value that is not in the directory.

    Stacking, concatenation and transposition preserve the values. An FP16 table is computed from several constants, so
    only the comparison of the float subgraphs covers it.

    Args:
        tables: The op's constant operands, by name.
        float_values: The result of `collect_float_values`.
    """
    results = []
    for name, table in tables.items():
        if table.dtype == torch.float32:
            indices = torch.searchsorted(float_values, table).clamp(max=len(float_values) - 1)
            if mismatch_count := int((float_values[indices] != table).sum()):
                results.append(
                    CheckResult(measure=f"values of `{name}` not in the directory", value=mismatch_count, limit=0)
                )
    return results


def _count_mismatches(actual: Tensor, expected: Tensor) -> int:
    if actual.shape != expected.shape:
        return max(expected.numel(), 1)
    if not actual.is_floating_point():
        return int((actual != expected).sum())
    # Rounding is monotonic, so the rounded bounds contain the rounding of every value between them.
    bounds = torch.stack([expected * (1 - FOLDING_RTOL), expected * (1 + FOLDING_RTOL)]).to(actual.dtype)
    return int((~((bounds.amin(0) <= actual) & (actual <= bounds.amax(0)))).sum())
