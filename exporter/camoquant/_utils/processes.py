"""Subprocess execution that kills the child's process group when this process exits, even on SIGKILL."""

import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

WATCHDOG_COMMAND = ("/bin/sh", "-c", "read line; kill -s KILL 0")
"""The group leader, which kills the group on EOF from its stdin, a pipe that only this process keeps open.
PR_SET_PDEATHSIG would not reach grandchildren, such as the compilers that make starts."""


@contextmanager
def create_supervised_process_group() -> Iterator[int]:
    """Yield the ID of a new process group, whose processes are killed when the context or this process exits."""
    with subprocess.Popen(WATCHDOG_COMMAND, stdin=subprocess.PIPE, process_group=0) as watchdog_process:
        yield watchdog_process.pid


def run_supervised_command(
    command: Sequence[str | Path], environment: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Run `command` to completion, and capture its output as text. With `environment=None`, inherit the environment."""
    with create_supervised_process_group() as process_group_id:
        return subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            process_group=process_group_id,
        )
