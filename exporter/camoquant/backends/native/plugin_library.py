"""Compilation of the CUDA kernel and TensorRT plugin library, for GPU architectures or for the CPU emulator."""

from collections.abc import Sequence
from pathlib import Path

from camoquant._utils.errors import UnavailableError
from camoquant._utils.gpu import format_architectures, select_compatible_architecture
from camoquant.backends.native.cmake_project import PLUGIN_SOURCE_DIRECTORY, CMakeProject
from camoquant.backends.native.toolchain import find_nvcc, get_nvcc_cmake_options

ARCHITECTURES = (80, 86, 87, 89, 90, 100, 110, 120)
PLUGIN_LIBRARY_FILENAME, KERNELS_ARCHIVE_FILENAME = "libcamoquant_plugins.so", "libcamoquant_kernels.a"


def match_architecture(capability: int) -> int:
    """Return the architecture to compile for `capability`. Raises UnavailableError for an unsupported GPU."""
    if (architecture := select_compatible_architecture(capability, ARCHITECTURES)) is None:
        raise UnavailableError(
            f"The kernels do not run on sm_{capability}, only on {format_architectures(ARCHITECTURES)}."
        )
    return architecture


def build_gpu_library(capabilities: Sequence[int], headers: Path | None) -> Path:
    """Compile the library for the compute `capabilities`, and return its cached path.

    If `headers`, TensorRT's include directory, is None, the library contains the kernels and their ONNX Runtime
    operators, but no plugins.
    """
    architectures = sorted(set(map(match_architecture, capabilities)))
    return _build_library(
        f"-DCAMOQUANT_ARCHITECTURES={';'.join(map(str, architectures))}",
        headers,
        format_architectures(architectures),
        (),
    )


def build_emulator_library(headers: Path | None) -> Path:
    """Compile the same sources for the CPU emulator, and return the library's cached path.

    With `headers`, TensorRT's include directory, the library also contains the plugins and their test harness.
    """
    return _build_library("-DCAMOQUANT_EMULATOR=ON", headers, "the emulator", ("emulator",))


def _build_library(
    definition: str, header_directory: Path | None, target_description: str, extra_subdirectories: Sequence[str]
) -> Path:
    nvcc = find_nvcc()
    kernels_project = CMakeProject(
        f"the kernels for {target_description}",
        PLUGIN_SOURCE_DIRECTORY,
        KERNELS_ARCHIVE_FILENAME,
        ("common", "kernels", *extra_subdirectories),
    )
    cache_key_parts = [definition.encode(), kernels_project.run_command(nvcc, "--version").encode()]
    cmake_options = [definition, *get_nvcc_cmake_options(nvcc)]
    subdirectories = (*kernels_project.source_subdirectories, "nodes", "onnxruntime", "tensorrt")
    plugins_project = CMakeProject(
        f"the {'plugins' if header_directory else 'operators'} for {target_description}",
        PLUGIN_SOURCE_DIRECTORY,
        PLUGIN_LIBRARY_FILENAME,
        subdirectories,
    )
    header_contents = [
        header_path.read_bytes()
        for header_path in sorted(header_directory.glob("NvInfer*.h") if header_directory else ())
    ]

    def list_definitions() -> list[str]:
        archive_path = kernels_project.build_cached_library(cache_key_parts, lambda: cmake_options)
        include_directory = header_directory.resolve() if header_directory else ""
        return [
            *cmake_options,
            f"-DCAMOQUANT_KERNELS_ARCHIVE={archive_path}",
            f"-DTENSORRT_INCLUDE_DIR={include_directory}",
        ]

    return plugins_project.build_cached_library([*cache_key_parts, *header_contents], list_definitions)
