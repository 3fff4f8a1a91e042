"""A wrapper around PyTorch's ONNX exporter."""

import logging
from functools import cache
from typing import Any
from unittest import mock

import onnx_ir as ir
import torch
from torch.onnx._internal.exporter._registration import ONNXRegistry

from camoquant.compiler.onnx.bodies.opset import ONNX_OPSET_VERSION
from camoquant.ir.tracing import suppress_tracing_diagnostics

_get_registry = cache(ONNXRegistry.from_torchlib)
"""The exporter would rebuild its operator registry in every call, which takes about a second."""


def translate_program(program: torch.export.ExportedProgram, **export_options: Any) -> ir.Model:
    """Translate `program` to an unoptimized ONNX model. `export_options` are passed to torch.onnx.export."""
    # Suppresses the warning that torchvision is not installed.
    logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)
    with suppress_tracing_diagnostics(), mock.patch.object(ONNXRegistry, "from_torchlib", staticmethod(_get_registry)):
        onnx_program = torch.onnx.export(
            program, opset_version=ONNX_OPSET_VERSION, optimize=False, verbose=False, **export_options
        )
    assert onnx_program is not None
    return onnx_program.model
