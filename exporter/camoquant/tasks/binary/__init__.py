"""The task `binary`: one foreground map for each image."""

from camoquant.tasks.binary.task import BinaryTask

__all__ = ["BinaryTask"]
