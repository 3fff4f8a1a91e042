"""Per-image random samples that do not depend on how the images are sharded across processes."""

from collections.abc import Callable

import torch
from torch import Tensor


class IndexedRandomSampler:
    """Indexes a sequence of equally shaped random samples. Samples for other shards are generated and discarded."""

    def __init__(self, generator: torch.Generator) -> None:
        """Start the sequence at the current state of `generator`."""
        self._generator, self._next_index = generator, 0

    def sample_at_index(self, index: int, generate_sample: Callable[[torch.Generator], Tensor]) -> Tensor:
        """Return the result of `generate_sample` at position `index`, which must increase from call to call."""
        for _ in range(self._next_index, index):
            generate_sample(self._generator)
        self._next_index = index + 1
        return generate_sample(self._generator)
