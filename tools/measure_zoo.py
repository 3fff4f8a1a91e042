"""Measure the time and peak memory to convert each published network from a checkpoint to a verified plugin engine.

The weights are random, so the results do not measure accuracy. Each command runs in a separate process.
"""

import json
import os
import pkgutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click
import torch
from safetensors.torch import save_file
from tables import print_header, print_row

from camoquant.frontend.zoo import ZOO

PUBLISHED_MODEL_NAMES = [name for name, entry in ZOO.items() if entry.checkpoint_instructions]
MIN_RELATIVE_VARIANCE = 0.25
"""The minimum variance of a BatchNorm's channel, as a fraction of the mean over its channels."""


class CommandResult(NamedTuple):
    """The duration, peak resident memory and JSON output of one camoquant command."""

    seconds: float
    peak_gigabytes: float
    output: dict[str, Any]


def run_command(*arguments: object, source_directory: Path | None = None) -> CommandResult:
    """Run the camoquant CLI in a subprocess, and measure its duration and peak memory.

    Args:
        *arguments: The command and its options.
        source_directory: The directory that contains the package to run. None runs the installed package.
    """
    environment = os.environ | ({"PYTHONPATH": str(source_directory)} if source_directory else {})
    start_time = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "camoquant", *map(str, arguments), "--json"], stdout=subprocess.PIPE, env=environment
    ) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, resource_usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1):
        sys.exit(f"camoquant {arguments[0]} failed with exit code {os.waitstatus_to_exitcode(status)}.")
    return CommandResult(time.perf_counter() - start_time, resource_usage.ru_maxrss * 1024 / 1e9, json.loads(output))


def write_random_weights(factory: Callable[[], torch.nn.Module], image_size: int, path: Path) -> None:
    """Write a checkpoint with PyTorch's default initialization and matching BatchNorm statistics.

    Args:
        factory: The callable that creates the network.
        image_size: The height and width of the random input from which the statistics are computed.
        path: The .safetensors file to write.
    """
    torch.manual_seed(0)
    network = factory()
    # A BatchNorm after global pooling gets one value per image. If its variance were near 0, the activations of any
    # other image would exceed the FP16 range, and the export would keep them in FP32.
    torch.optim.swa_utils.update_bn([torch.randn(2, 3, image_size, image_size) + torch.randn(2, 3, 1, 1)], network)
    for name, buffer in network.named_buffers():
        if name.endswith("running_var"):
            buffer.clamp_(min=MIN_RELATIVE_VARIANCE * buffer.mean())
    save_file(network.state_dict(), path)


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.argument("data_directory", metavar="DATA", type=click.Path(exists=True, path_type=Path))
@click.argument("quantize_options", nargs=-1, type=click.UNPROCESSED)
@click.option(
    "--model", "model_names", type=click.Choice(PUBLISHED_MODEL_NAMES), multiple=True, default=PUBLISHED_MODEL_NAMES
)
@click.option(
    "--parity-images",
    "parity_image_count",
    default=8,
    show_default=True,
    help="The image count for validate. 0 skips validate.",
)
@click.option("--keep", "output_directory", type=click.Path(path_type=Path), help="A directory for the results.")
def main(
    data_directory: Path,
    quantize_options: tuple[str, ...],
    model_names: tuple[str, ...],
    parity_image_count: int,
    output_directory: Path | None,
) -> None:
    column_titles = (
        "quantize, s",
        "export, s",
        "build, s",
        "peak, GB",
        "ONNX, MB",
        "engine, MB",
        "GMACs",
        "in low bits",
    )
    print_header("Network", *column_titles, "validate, s", "validate peak, GB", "parity")
    for name in model_names:
        with tempfile.TemporaryDirectory() as temporary_directory:
            model_directory = (output_directory or Path(temporary_directory)) / name
            weights_path, onnx_path = Path(temporary_directory, "weights.safetensors"), model_directory / "model.onnx"
            write_random_weights(pkgutil.resolve_name(ZOO[name].factory), ZOO[name].options["size"], weights_path)
            results = [
                run_command(
                    "quantize",
                    name,
                    "--weights",
                    weights_path,
                    "--calib",
                    data_directory,
                    "-o",
                    model_directory,
                    *quantize_options,
                ),
                run_command("export", model_directory, "-o", onnx_path),
                run_command("build", onnx_path, "-o", model_directory / "model.engine", "--mode", "plugin"),
            ]
            parity_cells = ["", "", "not run"]
            if parity_image_count:
                validation_result = run_command(
                    "validate", model_directory, onnx_path, "--data", data_directory, "--images", parity_image_count
                )
                parity_status = "passed" if validation_result.output["passed"] else "FAILED"
                parity_cells = [
                    f"{validation_result.seconds:.0f}",
                    f"{validation_result.peak_gigabytes:.1f}",
                    parity_status,
                ]
        calibration_report, export_report, build_report = (result.output for result in results)
        print_row(
            name,
            *(f"{result.seconds:.0f}" for result in results),
            f"{max(result.peak_gigabytes for result in results):.1f}",
            f"{export_report['file_bytes'] / 1e6:.1f}",
            f"{build_report['engine_bytes'] / 1e6:.1f}",
            f"{calibration_report['coverage']['multiply_accumulates'] / 1e9:.1f}",
            f"{calibration_report['coverage']['low_bit_share']:.1%}",
            *parity_cells,
        )


if __name__ == "__main__":
    main()
