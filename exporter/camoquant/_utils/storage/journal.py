"""The write-ahead journal that makes a commit to several files, in several directories, atomic.

Each output directory has a staging directory with the new files and a journal. All staging directories of a commit have
the same name. The commit point is the creation of the last journal. A process that finds all the journals replays them,
and a process that finds only some discards them. A journal names only files in its output directory, so a downloaded
journal cannot affect another directory.
"""

import json
import os
import stat
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

from camoquant._utils.errors import ArtifactError
from camoquant._utils.storage.locks import hold_lock
from camoquant._utils.storage.temporary import (
    JOURNAL_FILENAME,
    get_lock_path,
    list_temporary_paths,
    remove_stale_paths,
    remove_temporary_directory,
)

COMMIT_TIMEOUT_SECONDS = 60.0


@dataclass(frozen=True)
class Journal:
    """The file names that a commit removes from one directory, and those that it renames into that directory."""

    directories: list[str]
    """All output directories of the commit, in order, relative to this journal's output directory."""
    removals: list[str]
    renames: list[str]


def write_journals(filenames: Mapping[Path, Sequence[str]]) -> None:
    """Write a journal to each staging directory. Writing the last journal commits the transaction.

    Old files are removed last to first, and new files are added first to last, so a file never coexists with another
    version of one of its dependencies.

    Args:
        filenames: For each staging directory, the names of the files to replace or, if no new version is staged, to
            delete. Both the keys and the names are in dependency order.
    """
    staged_paths = [
        staging_directory / name
        for staging_directory in filenames
        for name in filenames[staging_directory]
        if (staging_directory / name).exists()
    ]
    for staging_directory in filenames:
        journal = Journal(
            directories=[
                os.path.relpath(commit_directory.parent, staging_directory.parent) for commit_directory in filenames
            ],
            # The first new file has no dependencies, so the rename can replace it without a removal.
            removals=[
                name
                for name in reversed(filenames[staging_directory])
                if staging_directory / name not in staged_paths[:1]
            ],
            renames=[path.name for path in staged_paths if path.parent == staging_directory],
        )
        (draft_path := staging_directory / f"{JOURNAL_FILENAME}.draft").write_text(json.dumps(asdict(journal)))
        flush_path(draft_path)
        draft_path.replace(staging_directory / JOURNAL_FILENAME)
        flush_path(staging_directory)
        flush_path(staging_directory.parent)


def replay_journals(staging_directories: Sequence[Path]) -> None:
    """Apply the journals of `staging_directories` if all exist, then delete the journals.

    The caller must hold the directories' locks. This function is idempotent.
    """
    if all((staging_directory / JOURNAL_FILENAME).is_file() for staging_directory in staging_directories):
        journals = {staging_directory: _read_journal(staging_directory) for staging_directory in staging_directories}
        for staging_directory, journal in reversed(journals.items()):
            for name in journal.removals:
                if name not in journal.renames or (staging_directory / name).exists():
                    (staging_directory.parent / name).unlink(missing_ok=True)
        for staging_directory, journal in journals.items():
            for name in journal.renames:
                if (staging_directory / name).exists():
                    (staging_directory / name).replace(staging_directory.parent / name)
            flush_path(staging_directory.parent)
    for staging_directory in staging_directories:
        (staging_directory / JOURNAL_FILENAME).unlink(missing_ok=True)


def complete_commits(directory: Path) -> None:
    """Finish any interrupted commit to `directory`, and wait for any commit that is in progress."""
    for staging_directory in list_temporary_paths(directory):
        try:
            if _has_trusted_journal(staging_directory):
                _complete_commit(staging_directory.resolve())
        except FileNotFoundError:
            continue  # Another process has completed the commit.
        except (OSError, ValueError, TypeError) as error:
            raise ArtifactError(
                f"Cannot complete the interrupted commit in {staging_directory}: {error}. "
                "Remove the cause, or delete that directory and write the result again."
            ) from error


def recover_directory(directory: Path) -> None:
    """Complete the interrupted commits to `directory`, and remove its stale temporary paths."""
    complete_commits(directory)
    remove_stale_paths(directory)


def flush_path(path: Path) -> None:
    """Flush the file or directory `path` to disk with fsync."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot flush a directory.
            raise
    finally:
        os.close(descriptor)


def _has_trusted_journal(staging_directory: Path) -> bool:
    """Return whether `staging_directory` has a journal that is safe to replay.

    In a sticky directory such as /tmp, another user's journal must not delete this user's files.
    """
    if staging_directory.is_symlink() or not os.access(staging_directory / JOURNAL_FILENAME, os.F_OK):
        return False
    return not staging_directory.parent.stat().st_mode & stat.S_ISVTX or staging_directory.stat().st_uid == os.geteuid()


def _complete_commit(staging_directory: Path) -> None:
    directories = dict.fromkeys(
        (staging_directory.parent / name).resolve() for name in _read_journal(staging_directory).directories
    )
    if staging_directory.parent not in directories:
        raise ValueError(f"the journal does not list its own directory, {staging_directory.parent}")
    staging_directories = [directory / staging_directory.name for directory in directories]
    existing_directories = [path for path in staging_directories if path.is_dir()]
    with ExitStack() as stack:
        for path in existing_directories:
            stack.enter_context(hold_lock(get_lock_path(path), COMMIT_TIMEOUT_SECONDS))
        replay_journals(staging_directories)
        for path in existing_directories:
            remove_temporary_directory(path)


def _read_journal(staging_directory: Path) -> Journal:
    journal = Journal(**json.loads((staging_directory / JOURNAL_FILENAME).read_bytes()))
    for name in (*journal.removals, *journal.renames):
        if Path(name).name != name:
            raise ValueError(f"expected a file name in the journal, but got {name!r}")
    return journal
