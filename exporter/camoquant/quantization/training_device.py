"""Device selection, matmul precision and memory allocator tuning for calibration."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from camoquant._utils.errors import SettingError

# Values for glibc's M_TRIM_THRESHOLD (-1) and M_MMAP_THRESHOLD (-3). The defaults are the upper limits of glibc's
# dynamic threshold adjustment.
TRAINING_MALLOC_THRESHOLDS = {-1: 2**31 - 1, -3: 2**31 - 1}
DEFAULT_MALLOC_THRESHOLDS = {-1: 2**26, -3: 2**25}


def resolve_device(name: str) -> torch.device:
    """Return the device `name`, or raise `SettingError` if a tensor cannot be allocated on that device."""
    try:
        torch.ones(1, device=name).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SettingError(f"device: cannot use {name}: {str(error).splitlines()[0]}") from error
    return torch.device(name)


def select_matmul_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` supports it natively, otherwise float32.

    bfloat16 represents every int8 code exactly and is several times faster with hardware support.
    """
    if device.type == "cuda":
        has_native_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_native_bfloat16 = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if has_native_bfloat16 else torch.float32


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Make glibc reuse freed memory within the context.

    By default glibc returns each large allocation to the kernel, and the page faults cost more than the computation.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    try:
        for setting in TRAINING_MALLOC_THRESHOLDS.items():
            libc.mallopt(*setting)
        yield
    finally:
        for setting in DEFAULT_MALLOC_THRESHOLDS.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)
