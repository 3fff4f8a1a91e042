"""On-demand compilation and caching of a CMake target in plugins/."""

import shutil
import sysconfig
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from camoquant._utils.errors import ArtifactError, BuildError, UnavailableError
from camoquant._utils.files import compute_sha256, get_cache_directory, prepare_output
from camoquant._utils.processes import run_supervised_command
from camoquant._utils.progress import log
from camoquant._utils.storage.journal import flush_path
from camoquant._utils.storage.temporary import reserve_path
from camoquant._utils.threads import CORE_COUNT
from camoquant.backends.native.library_checksum import is_library_intact, write_library_checksum

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[2]
# The sources are inside the package in a wheel, and at the repository root in a checkout.
PLUGIN_SOURCE_DIRECTORY = (
    _PACKAGE_DIRECTORY / "plugins"
    if (_PACKAGE_DIRECTORY / "plugins").is_dir()
    else _PACKAGE_DIRECTORY.parents[1] / "plugins"
)


@dataclass(frozen=True)
class CMakeProject:
    """A library target in plugins/, and the sources that determine its cache key."""

    description: str
    source_directory: Path
    """The directory that contains the project's CMakeLists.txt."""
    library_filename: str
    """The output file name, lib<CMake target>.<suffix>."""
    source_subdirectories: Sequence[str]
    """The directories in plugins/ that the library is compiled from."""

    def build_cached_library(
        self, cache_key_parts: Sequence[bytes], get_definitions: Callable[[], Sequence[str]]
    ) -> Path:
        """Return the path of the cached library, and compile the library first if it is missing or corrupt.

        Args:
            cache_key_parts: Everything besides the sources that the library depends on.
            get_definitions: Returns CMake's -D options. It is called only on a cache miss, so it may require build
                tools.

        Raises:
            UnavailableError: A build tool is missing, or the cache directory is not writable.
            BuildError: Compilation fails.
        """
        source_files = [
            source_path
            for subdirectory in self.source_subdirectories
            for source_path in sorted((PLUGIN_SOURCE_DIRECTORY / subdirectory).rglob("*.*"))
        ]
        hash_inputs = [
            *cache_key_parts,
            *(source_path.read_bytes() for source_path in (self.source_directory / "CMakeLists.txt", *source_files)),
        ]
        library_path = (
            get_cache_directory() / "plugins" / compute_sha256(b"\0".join(hash_inputs))[:16] / self.library_filename
        )
        if is_library_intact(library_path):
            return library_path
        if library_path.exists():
            log.warning("%s is truncated or corrupt, so it is compiled again", library_path)
        cmake = find_cmake()
        cmake_options = get_definitions()
        try:
            prepare_output(library_path)
        except ArtifactError as error:
            raise UnavailableError(f"{error} Set XDG_CACHE_HOME to another directory.") from error
        with FileLock(library_path.with_suffix(".lock")), reserve_path(library_path.parent) as build_directory:
            if not is_library_intact(library_path):  # Another process may have compiled it while holding the lock.
                log.info("Compiling %s; the result is cached for later runs", self.description)
                self.run_command(cmake, "-S", self.source_directory, "-B", build_directory, *cmake_options)
                target = library_path.stem.removeprefix("lib")
                self.run_command(cmake, "--build", build_directory, "--target", target, "--parallel", str(CORE_COUNT))
                flush_path(compiled_path := build_directory / self.library_filename)
                write_library_checksum(library_path, compiled_path.read_bytes())
                compiled_path.replace(library_path)
        return library_path

    def run_command(self, *command: str | Path) -> str:
        """Run `command` and return its stdout. Raises BuildError on a nonzero exit status."""
        result = run_supervised_command(command)
        if result.returncode:
            output_tail = "\n".join((result.stderr or result.stdout).strip().splitlines()[-20:])
            raise BuildError(f"Compiling {self.description} failed:\n{output_tail}")
        return result.stdout


def find_cmake() -> Path:
    """Return the path of CMake, preferring this Python environment's. Raises UnavailableError if there is none."""
    cmake_path = shutil.which("cmake", path=sysconfig.get_path("scripts")) or shutil.which("cmake")
    if not cmake_path:
        raise UnavailableError("CMake was not found. Run `pip install cmake`.")
    return Path(cmake_path)
