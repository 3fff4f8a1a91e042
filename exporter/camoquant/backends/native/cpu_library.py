"""Compilation and loading of the CPU custom-operator library in plugins/cpu."""

import ctypes
import os
import platform
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

from camoquant._utils.errors import UnavailableError
from camoquant.backends.native.cmake_project import PLUGIN_SOURCE_DIRECTORY, CMakeProject

CPU_CMAKE_PROJECT = CMakeProject(
    "the CPU kernels", PLUGIN_SOURCE_DIRECTORY / "cpu", "libcamoquant_cpu.so", ("common", "nodes", "onnxruntime", "cpu")
)


class CpuLibrary(NamedTuple):
    """The compiled CPU kernel library, and the instruction set that it selects on this processor."""

    path: Path
    instruction_set: str


def load_cpu_library() -> CpuLibrary:
    """Compile the CPU kernel library if necessary, and check that this processor can run it.

    One file contains every instruction set, so different machines can share a cache.

    Raises:
        UnavailableError: The platform or the processor is unsupported, or a build tool is missing.
    """
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise UnavailableError("The CPU kernels require Linux on x86-64.")
    path = CPU_CMAKE_PROJECT.build_cached_library([repr(platform.libc_ver()).encode()], _get_cmake_definitions)
    try:
        query_instruction_set = ctypes.CDLL(str(path)).camoquant_get_instruction_set
    except OSError as error:
        raise UnavailableError(
            f"Cannot load {error}. Delete the file, or set XDG_CACHE_HOME to another directory."
        ) from error
    query_instruction_set.restype = ctypes.c_bool
    text_pointer = ctypes.c_char_p()
    is_supported = query_instruction_set(ctypes.byref(text_pointer))
    instruction_set_or_error = (text_pointer.value or b"").decode(errors="replace")
    if not is_supported:
        raise UnavailableError(instruction_set_or_error)
    return CpuLibrary(path, instruction_set_or_error)


def _get_cmake_definitions() -> list[str]:
    """Check for the build tools, and return CMake's -D options.

    CMake reads CXX itself. CXXFLAGS is overridden, because -march or -ffast-math would invalidate a cached library.
    """
    for tool in (*shlex.split(os.environ.get("CXX") or "c++")[:1], "make"):
        if not shutil.which(tool):
            raise UnavailableError(
                f"{tool} was not found. Install make and g++ 11 or later, as with `apt install make g++`, or set CXX."
            )
    return ["-DCMAKE_CXX_FLAGS="]
