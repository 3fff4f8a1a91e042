"""A file-backed tensor buffer, which keeps memory use independent of the number of calibration images."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from camoquant._utils.errors import ArtifactError


class DiskBuffer:
    """Stores one tensor per image, all with the same shape and dtype."""

    def __init__(self, directory: Path) -> None:
        """Create an anonymous file in `directory`, which is deleted even if the process is killed."""
        self._directory = directory
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115  (closed in __del__)
        self._meta_tensor = torch.empty(0, device="meta")

    def append_batch(self, batch: Tensor, image_count: int) -> None:
        """Append `batch`, whose first axis divides evenly among `image_count` images."""
        self._meta_tensor = batch[: len(batch) // image_count].to("meta")
        try:
            self._file.write(batch.cpu().contiguous().numpy().data)
            self._file.flush()
        except OSError as error:
            raise ArtifactError(
                f"Cannot write the activations to {self._directory}: {error.strerror}. "
                "A lower --effort needs less disk space."
            ) from error

    def read_batch(self, image_indices: Sequence[int]) -> Tensor:
        """Return the tensors at `image_indices`, concatenated along the first axis."""
        batch = torch.empty((len(image_indices), *self._meta_tensor.shape), dtype=self._meta_tensor.dtype)
        for destination, image_index in zip(batch, image_indices, strict=True):
            os.preadv(self._file.fileno(), [destination.numpy().data], image_index * destination.nbytes)
        return batch.flatten(0, 1)

    def __del__(self) -> None:
        with suppress(OSError, AttributeError):  # close() flushes, which retries a failed write.
            self._file.close()
