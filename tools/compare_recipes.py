"""Compare the accuracy of tdq's options on the reference model.

    python tools/compare_recipes.py CAMO              the documented table, on CAMO/test
    python tools/compare_recipes.py CAMO --held-out   the alternatives to the defaults, on held-out training images

Both calibrate on CAMO/train, never on held-out images, and score the exported FP16 file in ONNX Runtime.
"""

import tempfile
from pathlib import Path

import click
from camo_split import link_samples, split_training_set
from tables import print_header, print_row

import camoquant
from camoquant.data.samples import find_split
from camoquant.frontend.zoo import REFERENCE_MODEL_NAME

DOCUMENTED_RECIPES = {
    "rtn": {"method": "rtn"},
    "DSTG alone": {"dcrp": "off"},
    "literal DCRP": {"dcrp": "literal"},
    "default": {},
    "default, nearest rounding": {"rounding": "nearest"},
    "default, W4A8": {"bits": "w4a8"},
}
ALTERNATIVE_RECIPES = {
    "default": {},
    "DSTG alone": {"dcrp": "off"},
    "guarded DCRP everywhere": {"dcrp": "guarded"},
    "calibrated convolution scale": {"conv_scale": "calibrated"},
    "percentile 96": {"percentile": 96},
    "groups of 16": {"group": 16},
    "nearest rounding": {"rounding": "nearest"},
    "2 calibration images": {"images": 2},
}
METRIC_TITLES = {"s_alpha": "Sα", "weighted_f": "weighted F", "mean_e": "mean E", "max_f": "max F", "mae": "MAE"}
DIAGNOSTIC_TITLES = {
    "zero_bin_mass": "zero bin",
    "boundary_zeroed": "boundary zeroed",
    "coarse_groups": "step > τσ",
}


def compute_metric_cells(source: str | Path, data_directory: Path) -> list[str]:
    """Evaluate the model `source` on `data_directory`, and return one table cell per metric."""
    metrics = camoquant.evaluate(source, data_directory).metrics
    return [f"{getattr(metrics, name):.3f}" for name in METRIC_TITLES]


@click.command(help=__doc__)
@click.argument("camo_directory", metavar="CAMO", type=click.Path(exists=True, path_type=Path))
@click.option("--held-out", "use_held_out", is_flag=True, help="Evaluate the alternatives on held-out training images.")
def main(camo_directory: Path, use_held_out: bool) -> None:
    with tempfile.TemporaryDirectory() as directory_name:
        temporary_directory = Path(directory_name)
        training_samples, held_out_samples = split_training_set(find_split(camo_directory, "train"))
        calibration_directory = link_samples(training_samples, temporary_directory / "calibration")
        data_directory = (
            link_samples(held_out_samples, temporary_directory / "held-out")
            if use_held_out
            else find_split(camo_directory, "test")
        )
        print_header("Recipe", *METRIC_TITLES.values(), *DIAGNOSTIC_TITLES.values())
        print_row("float", *compute_metric_cells(REFERENCE_MODEL_NAME, data_directory), *[""] * len(DIAGNOSTIC_TITLES))
        for label, options in (ALTERNATIVE_RECIPES if use_held_out else DOCUMENTED_RECIPES).items():
            report = camoquant.quantize(
                REFERENCE_MODEL_NAME,
                calibration_directory,
                temporary_directory / "calibrated",
                **{"method": "tdq"} | options,
            )
            onnx_path = camoquant.export(temporary_directory / "calibrated", temporary_directory / "model.onnx").path
            print_row(
                label,
                *compute_metric_cells(onnx_path, data_directory),
                *(f"{report.compute_mean_diagnostic(key):.1%}" for key in DIAGNOSTIC_TITLES),
            )


if __name__ == "__main__":
    main()
