"""Artifacts that only one of a test session's pytest-xdist workers creates."""

import os
import pickle
import shutil

from filelock import FileLock


def copy_shared_artifacts(tmp_path_factory, name, write_artifacts):
    """Return this worker's copy of the directory that `write_artifacts` wrote, and the result of that call.

    Args:
        tmp_path_factory: The fixture of that name.
        name: The artifacts' name, unique within the test session.
        write_artifacts: Fills the directory that it is passed. Only the first worker to request `name` calls it.
    """
    directory = tmp_path_factory.mktemp(name)
    if "PYTEST_XDIST_WORKER" not in os.environ:
        return directory, write_artifacts(directory)
    shared_directory = tmp_path_factory.getbasetemp().parent / f"shared-{name}"
    result_path = shared_directory.with_suffix(".pickle")
    with FileLock(shared_directory.with_suffix(".lock")):
        if result_path.exists():
            shutil.copytree(shared_directory, directory, dirs_exist_ok=True)
            return directory, pickle.loads(result_path.read_bytes())
        result = write_artifacts(directory)
        shutil.copytree(directory, shared_directory, dirs_exist_ok=True)
        result_path.write_bytes(pickle.dumps(result))
    return directory, result
