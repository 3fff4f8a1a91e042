"""The base class of each task's metrics record."""

from collections.abc import Mapping
from typing import ClassVar

from camoquant._utils.records import Record


class TaskMetrics(Record):
    """The metrics of a dataset. A subclass adds one field for each metric."""

    labels: ClassVar[Mapping[str, str]]
    """The display name of each metric, by field name."""
    primary_name: ClassVar[str]
    """The metric that `--max-drop` limits and that reports rank by. Higher is better."""

    images: int  # The image count. The field name is a stored JSON key.

    @classmethod
    def get_primary_label(cls) -> str:
        """Return the display name of the primary metric."""
        return cls.labels[cls.primary_name]

    @property
    def primary_value(self) -> float:
        return getattr(self, self.primary_name)
