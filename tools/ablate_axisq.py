"""Run AxisQ's ablation at W2A2, and its five bit width settings, on the reference model.

Calibrates on CAMO/train and evaluates the simulated quantization on CAMO/test. Each ablation row runs with several
seeds, whose standard deviation estimates the noise.
"""

import math
import statistics
import tempfile
from pathlib import Path
from typing import get_args

import click
from camo_split import link_samples, split_training_set
from tables import print_header, print_row

import camoquant
from camoquant.data.samples import find_split
from camoquant.frontend.zoo import REFERENCE_MODEL_NAME
from camoquant.quantization.config import Effort
from camoquant.tasks.metrics import BinaryMetrics

ABLATION_RECIPES = {
    "uniform bits": {"channel_bits": "uniform", "bands": "off", "hessian": "plain"},
    "channels only": {"bands": "off", "hessian": "plain"},
    "bands only": {"channel_bits": "uniform", "bands": "error", "hessian": "plain"},
    "both": {"bands": "error", "hessian": "plain"},
    "both, with GGN": {"hessian": "plain"},
    "both, with GGN and boundary weights": {},
}
ADDITIONAL_BIT_WIDTHS = ("w2a3", "w2a4", "w3a3", "w4a4")
METRIC_TITLES = {"s_alpha": "Sα", "weighted_f": "weighted F", "mae": "MAE"}


def print_result(label: str, bit_widths: str, run_metrics: list[BinaryMetrics]) -> None:
    """Print one table row.

    Args:
        label: The recipe's name.
        bit_widths: The bit widths, such as `w2a2`.
        run_metrics: The metrics for each seed. The row shows their means and each run's weighted F-measure.
    """
    mean_cells = (f"{statistics.fmean(getattr(run, name) for run in run_metrics):.3f}" for name in METRIC_TITLES)
    print_row(label, bit_widths.upper(), *mean_cells, ", ".join(f"{run.weighted_f:.3f}" for run in run_metrics))


@click.command(help=__doc__)
@click.argument("camo_directory", metavar="CAMO", type=click.Path(exists=True, path_type=Path))
@click.option("--effort", type=click.Choice(get_args(Effort)), default="low", show_default=True)
@click.option("--seeds", "seed_count", type=click.IntRange(2), default=3, show_default=True)
@click.option("--device", default="cpu", show_default=True)
@click.option(
    "--keep",
    "output_directory",
    type=click.Path(path_type=Path),
    help="A directory for the calibrations, so that an interrupted run can resume.",
)
def main(camo_directory: Path, effort: str, seed_count: int, device: str, output_directory: Path | None) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        calibration_directory = link_samples(
            split_training_set(find_split(camo_directory, "train"))[0], Path(temporary_directory, "calibration")
        )
        test_directory = find_split(camo_directory, "test")
        calibrated_directory = output_directory or Path(temporary_directory, "calibrated")

        def evaluate_recipe(**options: object) -> BinaryMetrics:
            camoquant.quantize(
                REFERENCE_MODEL_NAME,
                calibration_directory,
                calibrated_directory,
                method="axisq",
                effort=effort,
                device=device,
                **options,
            )
            return camoquant.evaluate(calibrated_directory, test_directory).metrics

        print_header("Recipe", "Bits", *METRIC_TITLES.values(), "weighted F of each run")
        print_result("float", "", [camoquant.evaluate(REFERENCE_MODEL_NAME, test_directory).metrics])
        runs_by_recipe = []
        for label, options in ABLATION_RECIPES.items():
            runs_by_recipe.append([evaluate_recipe(bits="w2a2", seed=seed, **options) for seed in range(seed_count)])
            print_result(label, "w2a2", runs_by_recipe[-1])
        for bit_widths in ADDITIONAL_BIT_WIDTHS:
            print_result("both, with GGN and boundary weights", bit_widths, [evaluate_recipe(bits=bit_widths)])

    print("\nStandard deviation of one run at W2A2, pooled over the rows:")
    for name, title in METRIC_TITLES.items():
        variance = statistics.fmean(statistics.variance(getattr(run, name) for run in runs) for runs in runs_by_recipe)
        print(f"  {title} {math.sqrt(variance):.3f}")


if __name__ == "__main__":
    main()
