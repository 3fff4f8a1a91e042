"""Advisory locks. The kernel releases them when a process is killed, and a release deletes the lock file."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from camoquant._utils.errors import ArtifactError

TEMPORARY_PREFIX = ".camoquant-"
TOKEN_LENGTH = 16
OUTPUT_TIMEOUT_SECONDS = 1.0
"""The timeout is nonzero because `remove_stale_paths` holds a stale lock while deleting the lock file."""

_held_locks: set[tuple[int, Path]] = set()
"""The thread ID and the path of each output lock of this process."""


@contextmanager
def hold_lock(lock_path: Path, timeout: float) -> Iterator[None]:
    """Hold the lock file `lock_path` for the duration of the context, then delete the file.

    filelock retries if the file that it has locked was deleted concurrently.

    Raises:
        filelock.Timeout: The lock was not acquired within `timeout` seconds. A negative `timeout` never expires.
    """
    with FileLock(lock_path, timeout=timeout):
        try:
            yield
        finally:
            with suppress(OSError):
                lock_path.unlink()


@contextmanager
def lock_output(path: Path) -> Iterator[None]:
    """Exclude other processes and threads from writing `path`. The lock is reentrant.

    Parent directories are created, and are removed again if they remain empty.
    """
    name_digest = hashlib.sha256(path.name.encode(errors="surrogateescape")).hexdigest()[:TOKEN_LENGTH]
    directory = path.parent.resolve()
    lock_path = directory / f"{TEMPORARY_PREFIX}{name_digest}.lock"
    key = (threading.get_ident(), lock_path)
    with ExitStack() as stack:
        if key not in _held_locks:
            try:
                for parent in reversed((directory, *directory.parents)):
                    if not parent.exists():
                        stack.callback(_remove_empty_directory, parent)
                directory.mkdir(parents=True, exist_ok=True)
                stack.enter_context(hold_lock(lock_path, OUTPUT_TIMEOUT_SECONDS))
            except Timeout as error:
                raise ArtifactError(
                    f"Another camoquant run is writing {path}. Wait until it ends, or choose another output or --name."
                ) from error
            except OSError as error:
                raise ArtifactError(f"Cannot write to {path.parent}: {error.strerror}.") from error
            _held_locks.add(key)
            stack.callback(_held_locks.remove, key)
        yield


def _remove_empty_directory(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
