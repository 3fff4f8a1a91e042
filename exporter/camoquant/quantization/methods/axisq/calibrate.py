"""Calibration for `axisq`: quantization point planning, range measurement, bit allocation and reconstruction."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from operator import attrgetter

import torch
from torch import Tensor

from camoquant._utils.progress import log
from camoquant.data.samples import Sample, select_evenly_spaced
from camoquant.ir.graph import Graph
from camoquant.quantization.bit_count import compute_effective_bits
from camoquant.quantization.calibration_inputs import CalibrationInputs
from camoquant.quantization.lowering import lower_layers
from camoquant.quantization.methods.axisq.allocation import allocate_channel_bits, allocate_min_cost_bits
from camoquant.quantization.methods.axisq.band_costs import BAND_BIT_WIDTHS, BandCosts, measure_band_costs
from camoquant.quantization.methods.axisq.channel_costs import measure_channel_costs
from camoquant.quantization.methods.axisq.config import AxisqConfig
from camoquant.quantization.methods.axisq.quantization_points import AxisqQuantizationPoint, plan_quantization_points
from camoquant.quantization.methods.axisq.quantizers import (
    BandQuantizer,
    ChannelQuantizer,
    build_band_smoothing_table,
    build_integer_parameters,
    build_symmetric_parameters,
)
from camoquant.quantization.methods.axisq.ranges import ChannelRanges, measure_ranges
from camoquant.quantization.methods.axisq.report import AxisqReport, FisherTargets, build_layer_reports
from camoquant.quantization.recipe import Recipe
from camoquant.quantization.reconstruction.reconstruct import reconstruct_blocks
from camoquant.quantization.reconstruction.stage_cache import StageCache
from camoquant.quantization.reconstruction.student import TrainableQuantizer
from camoquant.quantization.teacher import Teacher
from camoquant.quantization.training_device import resolve_device, retain_freed_memory

RANGE_IMAGE_COUNT, FISHER_IMAGE_COUNT, BAND_IMAGE_COUNT = 128, 64, 16


def calibrate_axisq(graph: Graph, inputs: CalibrationInputs, config: AxisqConfig) -> AxisqReport:
    """Quantize a graph with `axisq`.

    Args:
        graph: The prepared float graph, which is modified in place.
        inputs: The calibration samples, whose masks are optional, and the cache directory.
        config: The method's options.
    """
    processing, samples = inputs.processing, inputs.samples
    device = resolve_device(config.device)
    points, bit_widths, coverage = plan_quantization_points(graph, config)
    cache = StageCache(inputs.cache_directory, graph, samples, processing, config)
    teacher = Teacher(graph, processing, device)
    fisher_targets: FisherTargets | None = None
    if config.channel_bits == "fisher":
        fisher_targets = "masks" if samples[0].mask else "predictions"
    if fisher_targets == "predictions":
        log.info("There are no masks, so the channel costs use the float model's predictions as labels")

    with retain_freed_memory():
        allocations, quantizers = BitAllocator(teacher, points, samples, config, cache).allocate_bits()
        quantizers_by_block = {
            block: [quantizers[point] for point in block_points]
            for block, block_points in groupby(points, attrgetter("block"))
        }
        quantized_layers, block_reports = reconstruct_blocks(
            teacher,
            quantizers_by_block,
            bit_widths,
            samples,
            cache,
            schedule=config.schedule,
            seed=config.seed,
            use_boundary_weights=config.hessian == "boundary",
        )
    if cache.hit_count:
        log.info("Loaded %d cached stages and blocks from %s", cache.hit_count, cache.directory)
    lower_layers(graph, quantized_layers)
    return AxisqReport(
        recipe=Recipe.from_config(config),
        images=len(samples),
        fisher_targets=fisher_targets,
        layers=build_layer_reports(allocations, bit_widths),
        blocks=block_reports,
        effective_bits=compute_effective_bits(graph),
        coverage=coverage,
    )


class BitAllocator:
    """Allocates activation bits to channels and bands, and initializes the trainable quantizers."""

    def __init__(
        self,
        teacher: Teacher,
        points: Sequence[AxisqQuantizationPoint],
        samples: Sequence[Sample],
        config: AxisqConfig,
        cache: StageCache,
    ) -> None:
        """Measure the channel ranges of every quantization point, or load them from the cache.

        Args:
            teacher: The float model.
            points: The result of `plan_quantization_points`.
            samples: The calibration samples, of which each measurement uses an evenly spaced subset.
            config: Provides the seed and the channel and band cost modes.
            cache: Stores the measured ranges and costs.
        """
        self._teacher = teacher
        self._points = points
        self._samples = samples
        self._config = config
        self._cache = cache
        measurements = self._run_cached_stage(
            "ranges",
            points,
            lambda: measure_ranges(teacher, points, select_evenly_spaced(samples, RANGE_IMAGE_COUNT), config.seed),
        )
        self._ranges = {point: ChannelRanges(*tensors) for point, tensors in measurements.items()}

    def allocate_bits(
        self,
    ) -> tuple[dict[AxisqQuantizationPoint, Tensor], dict[AxisqQuantizationPoint, TrainableQuantizer]]:
        """Return each point's bit widths per channel or band, and each point's quantizer."""
        allocations, quantizers = self._allocate_channel_bits(), dict[AxisqQuantizationPoint, TrainableQuantizer]()
        band_costs = self._measure_band_costs()
        for point, ranges in self._ranges.items():
            if point.tiling:
                costs = band_costs[point].combine_errors(use_ggn=self._config.bands == "ggn").cpu()
                bit_budget = point.mean_bit_width * len(costs)
                allocations[point] = allocate_min_cost_bits(costs, BAND_BIT_WIDTHS, bit_budget).to(self._teacher.device)
                band_indices = allocations[point].nonzero()[:, 0]
                parameters = band_costs[point].select_parameters(allocations[point])
                quantizers[point] = BandQuantizer(point, ranges, band_indices, parameters)
            elif point.is_uniform:
                allocations[point] = torch.full_like(ranges.mean, point.mean_bit_width, dtype=torch.long)
                quantizers[point] = ChannelQuantizer(point, ranges, build_symmetric_parameters(ranges))
            else:
                parameters = build_integer_parameters(
                    point, ranges, ranges.select_parameters(allocations[point], point.mean_bit_width)
                )
                quantizers[point] = ChannelQuantizer(point, ranges, parameters)
        return {point: allocations[point] for point in self._points}, quantizers

    def _allocate_channel_bits(self) -> dict[AxisqQuantizationPoint, Tensor]:
        points = [point for point in self._points if not point.tiling and not point.is_uniform]
        uniform_bit_widths = {
            point: torch.full_like(self._ranges[point].mean, point.mean_bit_width, dtype=torch.long) for point in points
        }
        if self._config.channel_bits == "uniform":
            return uniform_bit_widths
        parameters = {
            point: self._ranges[point].select_parameters(uniform_bit_widths[point], point.mean_bit_width)
            for point in points
        }

        def measure_costs() -> Mapping[AxisqQuantizationPoint, Iterable[Tensor]]:
            costs = measure_channel_costs(
                self._teacher, parameters, select_evenly_spaced(self._samples, FISHER_IMAGE_COUNT)
            )
            return {point: [cost] for point, cost in costs.items()}

        measurements = self._run_cached_stage("channel-costs", points, measure_costs)
        return {point: allocate_channel_bits(cost, point.mean_bit_width) for point, [cost] in measurements.items()}

    def _measure_band_costs(self) -> dict[AxisqQuantizationPoint, BandCosts]:
        smoothing_tables = {
            point: build_band_smoothing_table(point, self._ranges[point]) for point in self._points if point.tiling
        }
        measurements = self._run_cached_stage(
            "band-costs",
            list(smoothing_tables),
            lambda: measure_band_costs(
                self._teacher,
                smoothing_tables,
                select_evenly_spaced(self._samples, BAND_IMAGE_COUNT),
                self._create_generator(),
            ),
        )
        return {point: BandCosts(*tensors) for point, tensors in measurements.items()}

    def _run_cached_stage(
        self,
        name: str,
        points: Sequence[AxisqQuantizationPoint],
        measure_points: Callable[[], Mapping[AxisqQuantizationPoint, Iterable[Tensor]]],
    ) -> dict[AxisqQuantizationPoint, list[Tensor]]:
        if not points:
            return {}
        tensor_groups = self._cache.load_or_compute_stage(
            name, lambda: list(map(measure_points().__getitem__, points)), self._teacher.device
        )
        return dict(zip(points, tensor_groups, strict=True))

    def _create_generator(self) -> torch.Generator:
        """Create a new generator, so that a stage's result does not depend on whether an earlier stage was cached."""
        return torch.Generator().manual_seed(self._config.seed)
