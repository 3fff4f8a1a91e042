"""A quantizer's output error and COD-TDQ diagnostics, measured on float activations with the deployed step size."""

import math
from collections import defaultdict

from torch import Tensor
from torch.nn import functional

from camoquant._utils import process_group
from camoquant._utils.records import Record
from camoquant.ir.analysis.token_positions import compute_cell_indices
from camoquant.ir.layers import Layer
from camoquant.ir.ops.token_groups import TokenGroupQuantizer, compute_group_std
from camoquant.quantization.observers import Observer
from camoquant.quantization.quantization_points import QuantizationPoint
from camoquant.quantization.statistics import compute_relative_error

BOUNDARY_RADIUS_FRACTION = 0.02
"""The half-width of the boundary region, as a fraction of the larger of the prediction's height and width."""


class QuantizerDiagnostics(Record):
    """The statistics of one quantizer on one layer's input."""

    mean_radius: float
    mean_step: float
    coarse_groups: float
    """The fraction of groups whose step size exceeds τσ, where σ is the group's standard deviation."""
    zero_bin_mass: float
    """ρ0: the fraction of values that quantize to code 0."""
    boundary_zeroed: float | None
    """The fraction of the nonzero values on the object boundary that quantize to code 0. None if there are none."""
    output_error: float
    """The relative L2 error in the layer's output that input quantization causes."""


def compute_boundary_mask(probability: Tensor) -> Tensor:
    """Mark the pixels near the predicted object boundary.

    Args:
        probability: The foreground probability, with shape [images, 1, height, width].

    Returns:
        A boolean mask with shape [images, height, width].
    """
    radius = math.ceil(BOUNDARY_RADIUS_FRACTION * max(probability.shape[2:]))
    foreground_mask = (probability > 0.5).float()
    dilated_mask, eroded_mask = (
        sign * functional.max_pool2d(sign * foreground_mask, 2 * radius + 1, 1, radius) for sign in (1, -1)
    )
    return (dilated_mask != eroded_mask)[:, 0]


class QuantizerTrial:
    """Accumulates the diagnostics of one candidate quantizer on one layer, one image at a time."""

    def __init__(self, layer: Layer, quantizer: TokenGroupQuantizer, tau: float) -> None:
        """Initialize empty accumulators.

        Args:
            layer: The layer whose output error is measured.
            quantizer: The candidate quantizer for the layer's input.
            tau: The τ in the definition of `QuantizerDiagnostics.coarse_groups`.
        """
        self.layer = layer
        self.quantizer = quantizer
        self._tau = tau
        self._sums: dict[str, float] = defaultdict(float)
        self._counts_per_token: dict[str, Tensor] = {}

    def accumulate_image(self, tokens: Tensor, output_energy: float) -> None:
        """Accumulate one image's channels-last input `tokens`. `output_energy` is the float output's sum of squares."""
        channel_count = self.quantizer.channels
        scales = self.quantizer.compute_group_scales(tokens)
        padded_values = self.quantizer.compute_codes(scales).mul_(scales.scale)
        dequantized_tokens = padded_values.flatten(2)[..., :channel_count].reshape(tokens.shape)
        group_count = -(-channel_count // self.quantizer.group)  # Any further groups contain only padding.
        step_size = (scales.multiplier * scales.scale)[:, :, :group_count]
        is_coarse = step_size > self._tau * compute_group_std(scales.values, scales.is_valid)[:, :, :group_count]
        nonzero_input_counts = tokens.count_nonzero(-1).flatten()
        nonzero_code_counts = dequantized_tokens.count_nonzero(-1).flatten()
        self._counts_per_token = {
            "boundary_nonzero_count": nonzero_input_counts,
            "boundary_zeroed_count": nonzero_input_counts - nonzero_code_counts,
        }
        self._accumulate_sums(
            group_count=step_size.numel(),
            radius=scales.radius.sum(),
            step_size=step_size.sum(),
            coarse_group_count=is_coarse.sum(),
            element_count=tokens.numel(),
            nonzero_code_count=nonzero_code_counts.sum(),
            squared_error=self.layer.apply_weight(dequantized_tokens - tokens).square_().sum(),
            output_energy=output_energy,
        )

    def accumulate_boundary_counts(self, boundary_mask: Tensor, positions: Tensor) -> None:
        """Accumulate the boundary counts of the image that was last passed to `accumulate_image`.

        Args:
            boundary_mask: The boundary of the float model's prediction for that image, with shape [height, width].
            positions: The image position of each token, or NaN for a token without one.
        """
        has_position = ~positions.isnan()
        is_on_boundary = boundary_mask[compute_cell_indices(positions[has_position], boundary_mask.shape)]
        self._accumulate_sums(
            **{name: counts[has_position][is_on_boundary].sum() for name, counts in self._counts_per_token.items()}
        )

    def all_reduce_statistics(self) -> None:
        """Sum the accumulators of all processes, in place."""
        gathered_sums, self._sums = process_group.all_gather_items([self._sums]), defaultdict(float)
        for sums in gathered_sums:
            self._accumulate_sums(**sums)

    def compute_diagnostics(self) -> QuantizerDiagnostics:
        """Return the diagnostics over all accumulated images."""
        sums = self._sums
        return QuantizerDiagnostics(
            mean_radius=sums["radius"] / sums["group_count"],
            mean_step=sums["step_size"] / sums["group_count"],
            coarse_groups=sums["coarse_group_count"] / sums["group_count"],
            zero_bin_mass=1 - sums["nonzero_code_count"] / sums["element_count"],
            boundary_zeroed=(
                sums["boundary_zeroed_count"] / sums["boundary_nonzero_count"]
                if sums["boundary_nonzero_count"]
                else None
            ),
            output_error=compute_relative_error(sums["squared_error"], sums["output_energy"]),
        )

    def _accumulate_sums(self, **increments: Tensor | float) -> None:
        for name, increment in increments.items():
            self._sums[name] += float(increment)


class TrialObserver(Observer):
    """Runs the trials of all candidate quantizers of one layer, which share the float layer's output energy."""

    def __init__(self, layer: Layer, trials: list[QuantizerTrial]) -> None:
        """Attach `trials` to the input of `layer`."""
        super().__init__(QuantizationPoint([layer]))
        self._layer, self._trials = layer, trials

    def accumulate_image(self, image_index: int, tokens: Tensor) -> None:
        tokens = tokens.contiguous()
        output_energy = self._layer.apply_weight(tokens).square_().sum().item()
        for trial in self._trials:
            trial.accumulate_image(tokens, output_energy)

    def all_reduce_statistics(self) -> None:
        for trial in self._trials:
            trial.all_reduce_statistics()
