"""The networks that bench_zoo.py times, and their random weights and minimal calibrations."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from measure_zoo import PUBLISHED_MODEL_NAMES, write_random_weights
from untuned_networks import DEVELOPMENT_IMAGE_SIZES, HELD_OUT_IMAGE_SIZES

from camoquant._utils.options import ModelOptions
from camoquant._utils.records import Record
from camoquant.benchmark.timing_calibration import calibrate_for_timing
from camoquant.frontend.capture.capture import capture_graph
from camoquant.frontend.float_model import FloatModel
from camoquant.frontend.models import load_model
from camoquant.frontend.zoo import REFERENCE_MODEL_NAME, ZOO
from camoquant.quantization.methods.auto.layer_fit import FittedLayer
from camoquant.quantization.methods.auto.quantization_points import AutoQuantizationPoint
from camoquant.quantization.methods.auto.quantizers import ActivationQuantizer
from camoquant.quantization.recipe_file import split_options
from camoquant.quantization.schedules import RECONSTRUCTION_SCHEDULES, ReconstructionSchedule
from camoquant.quantization.teacher import Teacher
from camoquant.quantization.weight_rounding import compute_midrise_grid
from camoquant.serialization.calibrated_directory import MANIFEST_FILENAME

NETWORKS: dict[str, tuple[str, ModelOptions]] = {
    # The class instead of the zoo's factory, which would download weights from Hugging Face.
    REFERENCE_MODEL_NAME: ("camoquant.frontend.zoo.swin_tiny_cod:SwinTinyCod", ZOO[REFERENCE_MODEL_NAME].options),
    **{name: (ZOO[name].factory, ZOO[name].options) for name in PUBLISHED_MODEL_NAMES},
    **{
        name: (f"untuned_networks:build_{name.replace('-', '_')}", {"size": size})
        for name, size in (DEVELOPMENT_IMAGE_SIZES | HELD_OUT_IMAGE_SIZES).items()
    },
}
DEFAULT_BITS = "w4a4"
MINIMAL_RECONSTRUCTION_SCHEDULE = ReconstructionSchedule(
    image_count=1, iteration_count=4, batch_size=1, hessian_image_count=1
)
"""A block gets at least a quarter of the mean iteration count, and needs one iteration."""


@dataclass(frozen=True)
class BenchmarkCase:
    """A network, a quantization method and bit widths, whose artifacts are stored under `root_directory`."""

    root_directory: Path
    network_name: str
    method: str
    bits: str = DEFAULT_BITS

    def __str__(self) -> str:
        return f"{self.network_name}-{self.method}" + ("" if self.bits == DEFAULT_BITS else f"-{self.bits}")

    @property
    def directory(self) -> Path:
        return self.root_directory / str(self)

    @property
    def onnx_path(self) -> Path:
        return self.root_directory / f"{self}.onnx"

    @property
    def weights_path(self) -> Path:
        return self.root_directory / f"{self.network_name}.safetensors"

    def write_weights(self) -> None:
        """Write a checkpoint of random weights, unless it exists."""
        factory, options = NETWORKS[self.network_name]
        if not self.weights_path.exists():
            write_random_weights(pkgutil.resolve_name(factory), options["size"], self.weights_path)

    def load_float_model(self) -> FloatModel:
        """Load the network with the checkpoint of `write_weights`."""
        factory, options = NETWORKS[self.network_name]
        return load_model(factory, weights=self.weights_path, **options)

    def calibrate_model(self, device: str) -> None:
        """Calibrate on one image, unless the calibrated directory exists. `axisq` trains on `device`.

        The graph and the bit widths come from the method's own cost measurement. The weights are barely fitted.
        """
        if (self.directory / MANIFEST_FILENAME).exists():
            return
        options = {"rounding": "nearest"} if self.method == "tdq" else {"effort": "low", "device": device}
        config, _ = split_options({"method": self.method, "bits": self.bits, "images": 1, **options})
        with (
            mock.patch("camoquant.quantization.methods.auto.calibrate.refit_layers", round_layers),
            mock.patch.dict(RECONSTRUCTION_SCHEDULES, low=MINIMAL_RECONSTRUCTION_SCHEDULE),
        ):
            float_model = self.load_float_model()
            calibrate_for_timing(float_model, capture_graph(float_model), config, self.directory)

    def save_result(self, label: str, result: Record) -> None:
        """Write `result` as JSON to the results directory, with `label` in the file name."""
        (self.root_directory / "results" / f"{self}-{label}.json").write_text(result.model_dump_json())


def round_layers(
    teacher: Teacher,
    quantizers: Mapping[AutoQuantizationPoint, ActivationQuantizer],
    weight_bit_widths: Mapping[AutoQuantizationPoint, int],
    *unused_arguments: object,
) -> list[FittedLayer]:
    """Round the weights of all layers to nearest. This takes the arguments of `auto`'s `refit_layers`."""
    fitted_layers = []
    for point, quantizer in quantizers.items():
        for layer in point.layers:
            weight, bias = quantizer.fold_into_weights(layer)
            grid = compute_midrise_grid(weight, weight_bit_widths[point])
            levels = grid.quantize_weight(weight).byte()
            fitted_layers.append(FittedLayer(layer, quantizer, grid, levels, bias, torch.ones_like(bias)))
    return sorted(fitted_layers, key=lambda fitted_layer: fitted_layer.layer.node)
