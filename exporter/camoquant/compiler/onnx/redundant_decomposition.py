"""Skipping the ONNX exporter's decomposition of a program whose operators it can translate directly.

The decomposition traces the whole program a second time, which takes longer than all other steps of an export.
"""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch._export.utils import _is_cia_op, _is_preservable_cia_op

from camoquant.ir.allowlist import ATEN_OPERATORS

aten = torch.ops.aten


@contextmanager
def skip_redundant_decomposition(program: torch.export.ExportedProgram) -> Iterator[None]:
    """Make `program.run_decompositions` return `program` itself, unless an operator needs a decomposition."""
    run_decompositions = program.run_decompositions

    def decompose_if_required(decomposition_table: Any) -> torch.export.ExportedProgram:
        targets = {node.target for node in program.graph.nodes if node.op == "call_function"}
        is_required = any(_needs_decomposition(target, decomposition_table) for target in targets)
        return run_decompositions(decomposition_table) if is_required else program

    with mock.patch.object(program, "run_decompositions", decompose_if_required):
        yield


def _needs_decomposition(target: Any, decomposition_table: Container[Any]) -> bool:
    if not isinstance(target, torch._ops.OpOverload) or target.namespace == "onnx_symbolic":
        return isinstance(target, torch._ops.HigherOrderOperator)
    if target not in ATEN_OPERATORS or target in decomposition_table:
        return True
    # PyTorch decomposes a composite operator that may alias its input, even if the table omits it. `reshape` needs no
    # decomposition, because it has its own translation.
    return (
        _is_cia_op(target)
        and not _is_preservable_cia_op(target)
        and target not in (aten.reshape.default, aten.sym_size.int)
    )
