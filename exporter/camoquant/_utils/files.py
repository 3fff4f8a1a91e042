"""File utilities: output validation, atomic writes, checksums and the cache directory."""

import hashlib
import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

from camoquant._utils.errors import ArtifactError
from camoquant._utils.storage.journal import recover_directory
from camoquant._utils.storage.temporary import create_temporary_file
from camoquant._utils.storage.transaction import copy_mode, reject_directory, wrap_write_errors


def prepare_output(path: Path, suffix: str | None = None) -> None:
    """Create the parent directory of the output file `path`, and fail early if the file cannot be written.

    This function also scans the directory to recover from killed runs, so call it only once per directory.

    Args:
        path: The output file, which is not created.
        suffix: The extension that `path` must have, including the dot. None accepts any extension.
    """
    if suffix and path.suffix != suffix:
        raise ArtifactError(f"The output path must end in {suffix}, but got {path}.")
    reject_directory(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise ArtifactError(f"Cannot write to {path.parent}: {error.strerror}.") from error
    recover_directory(path.parent)
    require_disk_space(path.parent, 1)


def require_disk_space(directory: Path, byte_count: int) -> None:
    """Raise `ArtifactError` unless the file system of `directory` has at least `byte_count` bytes free."""
    if (free_bytes := shutil.disk_usage(directory).free) < byte_count:
        requirement = f", and at least {byte_count / 1e6:,.1f} MB are needed" if free_bytes else ""
        raise ArtifactError(f"The disk of {directory} is too full: {free_bytes / 1e6:,.1f} MB are free{requirement}.")


def write_files(contents: dict[Path, bytes]) -> None:
    """Write each path's bytes in `contents` to a temporary file, then rename all the temporary files.

    Replaced files keep their modes. Each rename is atomic, but the set of renames is not, and there is no fsync. Use
    `open_transaction` for those guarantees.
    """
    # Closing a file whose write failed raises that error again.
    with wrap_write_errors(next(iter(contents))), ExitStack() as stack:
        temporary_paths = {}
        for path, content in contents.items():
            with wrap_write_errors(path):
                file = stack.enter_context(create_temporary_file(path.parent))
                file.write(content)
                file.flush()
                temporary_paths[path] = Path(file.name)
                copy_mode(path, temporary_paths[path])
        for path, temporary_path in temporary_paths.items():
            with wrap_write_errors(path):
                temporary_path.replace(path)


def read_artifact(path: Path) -> bytes:
    """Return the content of the file `path`, or raise `ArtifactError` if the file is unreadable."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise ArtifactError(f"Cannot read {path}: {error.strerror}.") from error


def compute_sha256(content: bytes) -> str:
    """Return the SHA-256 digest of `content` in hexadecimal."""
    return hashlib.sha256(content).hexdigest()


def get_cache_directory() -> Path:
    """Return camoquant's cache directory, under `XDG_CACHE_HOME` or `~/.cache`. The directory may not exist."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "camoquant")
