"""Discovery of nvcc, in a CUDA Toolkit or in NVIDIA's wheels, and its CMake configuration."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from camoquant._utils.errors import UnavailableError
from camoquant._utils.packages import format_install_command

MIN_VERSION = (12, 8)  # The first release that compiles for sm_100 and sm_120.
DEFAULT_TOOLKIT_DIRECTORY = Path("/usr/local/cuda")


@dataclass(frozen=True)
class Nvcc:
    """An nvcc executable, with the installation that provides it and its (major, minor) version."""

    path: Path
    origin: str
    version: tuple[int, int]

    def __str__(self) -> str:
        return f"nvcc {self.version[0]}.{self.version[1]} from {self.origin} ({self.path})"


def resolve_nvcc() -> Nvcc:
    """Return the first nvcc of MIN_VERSION or later in CUDA_HOME, PATH, DEFAULT_TOOLKIT_DIRECTORY or NVIDIA's wheel.

    Raises:
        UnavailableError: No such nvcc exists.
    """
    rejection_reasons = {}
    for origin, search_path in _list_search_paths():
        if not (path := shutil.which("nvcc", path=search_path)):
            continue
        version = _query_version(path)
        if version and version >= MIN_VERSION:
            return Nvcc(Path(path).absolute(), origin, version)
        rejection_reasons[path] = f"is version {version[0]}.{version[1]}" if version else "fails to report its version"
    details = "".join(f"; {path} {reason}" for path, reason in rejection_reasons.items())
    raise UnavailableError(
        f"nvcc {MIN_VERSION[0]}.{MIN_VERSION[1]} or later was not found{details}. "
        f"Run {format_install_command('nvcc')}, or set CUDA_HOME to a CUDA Toolkit."
    )


def find_nvcc() -> Path:
    """Return the path of the nvcc that `resolve_nvcc` selects."""
    return resolve_nvcc().path


def get_nvcc_cmake_options(nvcc: Path) -> list[str]:
    """Return the CMake definitions that select `nvcc` and let it link the static CUDA runtime."""
    options = [f"-DCMAKE_CUDA_COMPILER={nvcc}"]
    # The wheels keep their libraries in lib/, but the nvcc.profile of CUDA 13.0 searches lib64/.
    library_directory = nvcc.parent.parent / "lib"
    if (library_directory / "libcudart_static.a").is_file():
        options.append(f'-DCMAKE_CUDA_FLAGS=-L"{library_directory}"')
    return options


def _list_search_paths() -> Iterator[tuple[str, str | Path | None]]:
    """Yield (origin, search path) in order of preference. None stands for PATH."""
    if toolkit_directory := os.environ.get("CUDA_HOME"):
        yield "CUDA_HOME", Path(toolkit_directory, "bin")
    yield "PATH", None
    yield "the system's CUDA Toolkit", DEFAULT_TOOLKIT_DIRECTORY / "bin"
    for wheel in metadata.distributions(name="nvidia-cuda-nvcc"):
        yield "NVIDIA's wheel", str(wheel.locate_file("nvidia/cu13/bin"))


def _query_version(nvcc_path: str) -> tuple[int, int] | None:
    try:
        process = subprocess.run([nvcc_path, "--version"], check=True, capture_output=True, text=True, errors="replace")
    except (OSError, subprocess.CalledProcessError):
        return None
    match = re.search(r"release (\d+)\.(\d+)", process.stdout)
    return (int(match[1]), int(match[2])) if match else None
