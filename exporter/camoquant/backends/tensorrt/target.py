"""Selection of an engine's builder, GPU architectures and plugin library."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from camoquant._utils import gpu
from camoquant._utils.errors import BuildError, UnavailableError
from camoquant._utils.options import Builder, BuildMode, require_choice
from camoquant._utils.packages import format_install_command
from camoquant._utils.progress import log
from camoquant.backends.native.plugin_library import ARCHITECTURES, build_gpu_library
from camoquant.backends.native.tensorrt_headers import TensorRtHeaders, resolve_tensorrt_headers

TENSORRT_BUILDER: Builder = "tensorrt"
TENSORRT_RTX_BUILDER: Builder = "tensorrt_rtx"
BUILDER_DISPLAY_NAMES = {TENSORRT_BUILDER: "TensorRT", TENSORRT_RTX_BUILDER: "TensorRT-RTX"}
RTX_ARCHITECTURES = (75, 80, 86, 89, 120, 121)


@dataclass(frozen=True)
class BuildTarget:
    """The builder, compute capabilities and plugin library of one engine build."""

    builder: Builder
    architectures: list[int]
    library: Path | None
    """The plugin library, or None for a native engine."""
    native_fallback_reason: str | None = None
    headers: TensorRtHeaders | None = None
    """The headers that `library` was compiled against."""

    @property
    def mode(self) -> Literal["plugin", "native"]:
        return "plugin" if self.library else "native"


def is_builder_installed(builder: Builder) -> bool:
    """Return whether the module `builder` is installed, without importing it."""
    return importlib.util.find_spec(builder) is not None


def choose_target(mode: BuildMode, sm: Sequence[int]) -> BuildTarget:
    """Return the target for `mode` and the compute capabilities `sm`, compiling the plugins if necessary.

    If the plugins cannot be compiled, mode `auto` falls back to a native engine, and mode `plugin` raises the error.
    """
    require_choice("mode", mode, BuildMode)
    builder, architectures = choose_builder(sm)
    if gpu.get_compute_capability() in architectures:
        gpu.require_supported_driver()
    if mode == "native":
        return BuildTarget(builder, architectures, None)
    try:
        headers = resolve_tensorrt_headers()
        return BuildTarget(builder, architectures, build_gpu_library(architectures, headers.directory), headers=headers)
    except (UnavailableError, BuildError) as error:
        if mode == "plugin":
            raise
        return BuildTarget(builder, architectures, None, str(error))


def choose_builder(sm: Sequence[int]) -> tuple[Builder, list[int]]:
    """Return the builder and the architectures for the compute capabilities `sm`, which may be empty.

    TensorRT builds only for the local GPU. TensorRT-RTX requires no GPU, and accepts several architectures.

    Raises:
        UnavailableError: No installed builder supports the architectures.
    """
    local_capability = gpu.get_compute_capability()
    is_local_gpu_supported = local_capability in RTX_ARCHITECTURES or is_builder_installed(TENSORRT_BUILDER)
    portable_architectures = [architecture for architecture in RTX_ARCHITECTURES if architecture in ARCHITECTURES]
    architectures = sorted(set(sm)) or (
        [local_capability] if local_capability and is_local_gpu_supported else portable_architectures
    )
    if architectures == [local_capability] and is_builder_installed(TENSORRT_BUILDER):
        return TENSORRT_BUILDER, architectures
    if not is_builder_installed(TENSORRT_RTX_BUILDER):
        raise UnavailableError(
            f"Building needs TensorRT on a machine with the target GPU ({format_install_command('tensorrt')}), "
            f"or TensorRT-RTX on any machine ({format_install_command('rtx')})."
        )
    if unsupported_architectures := [
        architecture for architecture in architectures if architecture not in RTX_ARCHITECTURES
    ]:
        raise UnavailableError(
            f"TensorRT-RTX builds for {gpu.format_architectures(RTX_ARCHITECTURES)}, "
            f"not for {gpu.format_architectures(unsupported_architectures)}. "
            f"Build with TensorRT ({format_install_command('tensorrt')}) on a machine with that GPU."
        )
    if local_capability and not sm and not is_local_gpu_supported:
        log.warning(
            "This engine will not run on this machine: only TensorRT (%s) builds for sm_%d",
            format_install_command("tensorrt"),
            local_capability,
        )
    return TENSORRT_RTX_BUILDER, architectures
