"""Helpers that simulate SIGKILL before each file system write."""

import itertools
import os
import shutil
import sys
import traceback
import warnings
from pathlib import Path

RELEASED_ARTIFACTS_DIRECTORY = Path(__file__).parents[1] / "released"
KILLED_EXIT_STATUS = 9
WRITE_EVENTS = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.chmod", "os.symlink")


def read_tree(root_directory):
    """Map each relative path in `root_directory`, hidden or not, to its content, or to None for a directory."""
    return {
        str(path.relative_to(root_directory)): path.read_bytes() if path.is_file() else None
        for path in root_directory.rglob("*")
    }


def kill_at_every_write(function, initial_directory):
    """Yield a directory in each distinct state that killing `function(directory)` can leave.

    Each run starts from a copy of `initial_directory`, in a child process that exits without cleanup before its
    n-th write. n increases until `function` returns.
    """
    directory, previous_signature = initial_directory.with_name("killed"), None
    for write_index in itertools.count():
        shutil.rmtree(directory, ignore_errors=True)
        shutil.copytree(initial_directory, directory)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Other threads are idle.
            process_id = os.fork()
        if process_id == 0:
            _run_until_write(function, directory, write_index)
        exit_status = os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
        if exit_status != KILLED_EXIT_STATUS:
            assert exit_status == 0 and write_index > 0
            return
        # Temporary names are random, but have a fixed length.
        directory_signature = sorted(map(len, read_tree(directory)))
        if directory_signature != previous_signature:
            yield directory
        previous_signature = directory_signature


def _run_until_write(function, directory, write_index):
    write_counter = itertools.count()

    def exit_at_write(event, arguments):
        is_write = event in WRITE_EVENTS or (event == "open" and arguments[2] & os.O_CREAT)
        if event == "os.mkdir" and Path(arguments[0]).exists():
            return
        if is_write and next(write_counter) == write_index:
            os._exit(KILLED_EXIT_STATUS)

    try:
        sys.addaudithook(exit_at_write)
        function(directory)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
