"""The image counts, batch sizes and iteration counts of each `--effort` level."""

from typing import NamedTuple, Self

from camoquant._utils.options import LARGE_INPUT_PIXEL_COUNT


class ReconstructionSchedule(NamedTuple):
    """The schedule of `axisq`'s block reconstruction."""

    image_count: int
    iteration_count: int
    """The mean per block."""
    batch_size: int
    hessian_image_count: int
    """For every block, each of these images costs a forward and a backward pass through the rest of the graph."""


PAPER_SCHEDULE = ReconstructionSchedule(image_count=1024, iteration_count=4400, batch_size=32, hessian_image_count=1024)

RECONSTRUCTION_SCHEDULES = {
    "low": ReconstructionSchedule(image_count=64, iteration_count=80, batch_size=4, hessian_image_count=8),
    "medium": ReconstructionSchedule(image_count=512, iteration_count=600, batch_size=8, hessian_image_count=32),
    "high": ReconstructionSchedule(image_count=1024, iteration_count=2000, batch_size=16, hessian_image_count=128),
    "paper": PAPER_SCHEDULE,
}


class AutoSchedule(NamedTuple):
    """The schedule of `auto`'s cost measurement, refit and distillation."""

    image_count: int
    cost_image_count: int
    view_count: int
    """The number of original or augmented images on which the layers are refitted."""
    iteration_count: int
    """The number of distillation iterations. 0 disables distillation."""

    def adjust_for_input_size(self, input_size: tuple[int, int]) -> Self:
        """Halve `cost_image_count` and `view_count` if `input_size` exceeds `LARGE_INPUT_PIXEL_COUNT` pixels."""
        if input_size[0] * input_size[1] <= LARGE_INPUT_PIXEL_COUNT:
            return self
        return self._replace(cost_image_count=self.cost_image_count // 2, view_count=self.view_count // 2)


AUTO_SCHEDULES = {
    "low": AutoSchedule(image_count=128, cost_image_count=24, view_count=128, iteration_count=0),
    "medium": AutoSchedule(image_count=1024, cost_image_count=64, view_count=512, iteration_count=320),
    "high": AutoSchedule(image_count=4096, cost_image_count=256, view_count=1024, iteration_count=2000),
}
