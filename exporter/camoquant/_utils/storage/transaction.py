"""Atomic replacement of a set of files: lock, stage, commit."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from camoquant._utils.errors import ArtifactError
from camoquant._utils.storage.journal import flush_path, recover_directory, replay_journals, write_journals
from camoquant._utils.storage.locks import lock_output
from camoquant._utils.storage.temporary import generate_temporary_name, reserve_path


class Transaction:
    """A set of staged files that `commit` applies atomically. Create one with `open_transaction`."""

    def __init__(self, staging_directories: Mapping[Path, Path]) -> None:
        """Store `staging_directories`, the staging directory of each resolved output directory, in dependency order."""
        self._staging_directories = staging_directories

    def get_staged_path(self, path: Path) -> Path:
        """Return the path for the new version of `path`, with the same file name and on the same file system."""
        return self._staging_directories[path.parent.resolve()] / path.name

    def stage_bytes(self, path: Path, content: bytes) -> None:
        """Stage `content` as the new version of `path`."""
        with wrap_write_errors(path):
            self.get_staged_path(path).write_bytes(content)

    def commit(self, paths: Sequence[Path]) -> None:
        """Replace each of `paths`, in dependency order, with its staged version. Delete the paths that have none."""
        filenames_by_directory: dict[Path, list[str]] = {
            staging_directory: [] for staging_directory in self._staging_directories.values()
        }
        for path in dict.fromkeys(paths):
            reject_directory(path)
            staged_path = self.get_staged_path(path)
            filenames_by_directory[staged_path.parent].append(path.name)
            with wrap_write_errors(path):
                if staged_path.exists():
                    flush_path(staged_path)
                    copy_mode(path, staged_path)
        with wrap_write_errors(paths[-1]):
            write_journals(filenames_by_directory)
            replay_journals(list(filenames_by_directory))


@contextmanager
def open_transaction(output_paths: Sequence[Path]) -> Iterator[Transaction]:
    """Lock `output_paths`, which are in dependency order, recover their directories, and yield a transaction.

    The output files do not change until `Transaction.commit` is called.
    """
    with ExitStack() as stack:
        for path in output_paths:
            stack.enter_context(lock_output(path))
            reject_directory(path)
        staging_name = generate_temporary_name()
        staging_directories = {}
        for directory in dict.fromkeys(path.parent.resolve() for path in output_paths):
            recover_directory(directory)
            with wrap_write_errors(directory):
                staging_directories[directory] = stack.enter_context(reserve_path(directory, staging_name))
                staging_directories[directory].mkdir()
        yield Transaction(staging_directories)


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` to an `ArtifactError` that reports a failed write to `path`."""
    try:
        yield
    except OSError as error:
        raise ArtifactError(f"Cannot write {path}: {error.strerror or error}.") from error


def reject_directory(path: Path) -> None:
    """Raise `ArtifactError` if the output file `path` is an existing directory."""
    with wrap_write_errors(path):
        if path.is_dir():
            raise ArtifactError(f"Cannot write {path}: it is a directory.")


def copy_mode(source_path: Path, destination_path: Path) -> None:
    """Copy the file mode of `source_path`, if that file exists, to `destination_path`.

    An equal mode is not set again, because some file systems have one mode for all files and reject chmod.
    """
    if source_path.exists() and source_path.stat().st_mode != destination_path.stat().st_mode:
        shutil.copymode(source_path, destination_path)
