"""Temporary paths with random names. Each is locked, so a later run can detect whether its owner process is running."""

import fcntl
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from camoquant._utils.storage.locks import TEMPORARY_PREFIX, TOKEN_LENGTH, hold_lock

JOURNAL_FILENAME = ".journal"
"""A temporary directory that contains this file belongs to a commit, and only `journal.py` may remove it."""

TEMPORARY_NAME_PATTERN = re.compile(
    rf"({re.escape(TEMPORARY_PREFIX)}[0-9a-f]{{{TOKEN_LENGTH}}}\.(partial|lock)|\.\d+\.\d+\.partial)"
)
"""The second alternative matches the temporary files that release 0.4 writes."""


def generate_temporary_name() -> str:
    """Return a random file name that matches `TEMPORARY_NAME_PATTERN`."""
    return f"{TEMPORARY_PREFIX}{secrets.token_hex(TOKEN_LENGTH // 2)}.partial"


def get_lock_path(temporary_path: Path) -> Path:
    """Return the path of the lock file for `temporary_path`."""
    return temporary_path.with_suffix(".lock")


@contextmanager
def reserve_path(directory: Path, name: str | None = None) -> Iterator[Path]:
    """Lock and yield a path in `directory` for a temporary directory, which is removed on exit.

    The caller creates the temporary directory. Its `name` is random by default.
    """
    path = directory / (name or generate_temporary_name())
    with hold_lock(get_lock_path(path), timeout=-1):
        try:
            yield path
        finally:
            remove_temporary_directory(path)


@contextmanager
def create_temporary_file(directory: Path) -> Iterator[BinaryIO]:
    """Yield an open temporary file in `directory`. The file is deleted on exit unless it was renamed.

    The file itself is locked, because a separate lock file per mask would make `predict`'s writes seven times slower.
    """
    while True:
        path = directory / generate_temporary_name()
        with path.open("xb") as file:
            try:
                with suppress(OSError):  # Without flock on this file system, `remove_stale_paths` skips the file too.
                    fcntl.flock(file, fcntl.LOCK_EX)
                if os.fstat(file.fileno()).st_nlink:  # `remove_stale_paths` may have locked it first.
                    yield file
                    return
            finally:
                path.unlink(missing_ok=True)


@contextmanager
def create_scratch_directory() -> Iterator[Path]:
    """Yield a private directory in the system's temporary directory, after removing those of killed processes."""
    remove_stale_paths(root := Path(tempfile.gettempdir()))
    with reserve_path(root) as path:
        path.mkdir(mode=0o700)
        yield path


def list_temporary_paths(directory: Path) -> list[Path]:
    """Return the temporary paths in `directory` that exist or have a lock file, or [] if it cannot be listed."""
    try:
        names = [name for name in os.listdir(directory) if TEMPORARY_NAME_PATTERN.fullmatch(name)]  # noqa: PTH208  (faster)
    except OSError:
        return []
    return sorted({(directory / name).with_suffix(".partial") for name in names})


def remove_stale_paths(directory: Path) -> None:
    """Remove the temporary paths and lock files in `directory` whose owner processes have exited."""
    for path in list_temporary_paths(directory):
        # Either kind of lock raises an OSError if its owner process is running. Other users' files may be inaccessible.
        with suppress(OSError):
            if path.is_file():
                with path.open("r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()
            else:
                with hold_lock(get_lock_path(path), timeout=0):
                    remove_temporary_directory(path)


def remove_temporary_directory(path: Path) -> None:
    """Remove the directory tree `path`, unless it contains the journal of a pending commit."""
    if not (path / JOURNAL_FILENAME).exists():
        shutil.rmtree(path, ignore_errors=True)
