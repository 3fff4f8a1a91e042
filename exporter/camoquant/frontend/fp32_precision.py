"""Context managers for torch's process-wide FP32 precision settings, which a model file may change."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from operator import attrgetter

import torch

PRECISION_BACKEND_PATHS = (
    "backends",
    *(f"backends.{name}" for name in ("cudnn", "cudnn.conv", "cudnn.rnn", "cuda.matmul")),
    *(f"backends.mkldnn.{name}" for name in ("conv", "rnn", "matmul")),
)
"""The attributes of `torch` that have an `fp32_precision`. Each backend precedes the backends that inherit from it."""


@contextmanager
def preserve_fp32_precision() -> Iterator[None]:
    """Restore the settings of torch's legacy `allow_tf32` API and its `fp32_precision` API on exit."""
    precisions = _get_precisions()
    matmul_precision, allow_tf32 = "highest", True
    # The legacy getters raise RuntimeError if an `fp32_precision` setting contradicts them.
    with suppress(RuntimeError):
        matmul_precision = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        allow_tf32 = torch.backends.cudnn.allow_tf32
    try:
        yield
    finally:
        if _get_precisions() != precisions:
            torch.set_float32_matmul_precision(matmul_precision)
            torch.backends.cudnn.allow_tf32 = allow_tf32
            _set_precisions(precisions)


@contextmanager
def use_ieee_fp32() -> Iterator[None]:
    """Disable TF32 and BF16 arithmetic for float32 operands, consistently in both APIs."""
    with preserve_fp32_precision():
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False
        _set_precisions(["ieee"] * len(PRECISION_BACKEND_PATHS))
        yield


def resolve_precision_conflict() -> AbstractContextManager[None]:
    """Return a context that enables IEEE FP32 if torch's two precision APIs conflict, which fails torch.export."""
    try:
        _ = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    except RuntimeError:
        return use_ieee_fp32()
    return nullcontext()


def _get_precisions() -> list[str]:
    return [attrgetter(name)(torch).fp32_precision for name in PRECISION_BACKEND_PATHS]


def _set_precisions(precisions: list[str]) -> None:
    for name, precision in zip(PRECISION_BACKEND_PATHS, precisions, strict=True):
        backend = attrgetter(name)(torch)
        if backend.fp32_precision != precision:  # A redundant assignment would stop the setting's inheritance.
            backend.fp32_precision = precision
