"""CUDA driver queries. Call them before using TensorRT, which can crash on a machine without a GPU."""

import ctypes
from collections.abc import Sequence

from camoquant._utils.errors import UnavailableError

MIN_DRIVER_VERSION = 13000  # CUDA 13.0, first supported by driver 580.
COMPUTE_CAPABILITY_MAJOR, COMPUTE_CAPABILITY_MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*


def get_compute_capability() -> int | None:
    """Return the first visible GPU's compute capability, such as 89, or None without a driver or a device."""
    if (driver := _load_driver()) is None:
        return None
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    error_code = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), COMPUTE_CAPABILITY_MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), COMPUTE_CAPABILITY_MINOR, device)
    )
    return None if error_code else 10 * major.value + minor.value


def get_driver_version() -> int | None:
    """Return the latest CUDA version that the driver supports, as 1000 * major + 10 * minor. None without a driver."""
    if (driver := _load_driver()) is None:
        return None
    version = ctypes.c_int()
    return None if driver.cuDriverGetVersion(ctypes.byref(version)) else version.value or None


def format_cuda_version(version: int) -> str:
    """Format `version`, encoded as 1000 * major + 10 * minor, as "major.minor"."""
    return f"{version // 1000}.{version % 1000 // 10}"


def require_supported_driver() -> None:
    """Raise `UnavailableError` unless the driver supports CUDA 13. TensorRT's `Runtime()` segfaults otherwise."""
    version = get_driver_version()
    if version is not None and version >= MIN_DRIVER_VERSION:
        return
    reason = (
        f"The NVIDIA driver supports only CUDA {format_cuda_version(version)}"
        if version
        else "No NVIDIA driver was found"
    )
    raise UnavailableError(f"{reason}. The CUDA 13 wheels need driver 580 or later; `nvidia-smi` shows its version.")


def select_compatible_architecture(capability: int, architectures: Sequence[int]) -> int | None:
    """Return the newest of `architectures` that runs on a GPU of compute `capability`, or None.

    Machine code also runs on later minor versions of the same major version.
    """
    compatible_architectures = (
        architecture
        for architecture in architectures
        if architecture // 10 == capability // 10 and architecture <= capability
    )
    return max(compatible_architectures, default=None)


def format_architectures(architectures: Sequence[int]) -> str:
    """Format `architectures` as a list such as "sm_80, sm_89"."""
    return ", ".join(f"sm_{architecture}" for architecture in architectures)


def _load_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
