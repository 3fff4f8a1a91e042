"""Benchmark W4A4 layers with each quantizer against cuBLAS and cuDNN in FP16, in one run, using CUDA graphs.

A TSV table has the columns kind (linear, conv1x1 or conv), M, K, N and kernel (such as 3x3s1d1).
"""

import argparse
import csv
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn import functional

from camoquant.backends.native.plugin_library import build_emulator_library
from camoquant.backends.native.tensorrt_headers import resolve_tensorrt_headers
from camoquant.backends.torch.kernel_graph import load_gpu_kernels
from camoquant.backends.torch.kernels import KernelBindings, KernelCall
from camoquant.backends.torch.timing import measure_gpu_microseconds
from camoquant.compiler.passes.quantize_gemm import MAX_QUANTIZE_GEMM_CHANNEL_COUNT
from camoquant.ir.ops.balanced import BalancedQuantizer, rotate_channels
from camoquant.ir.ops.fused_op import FusedOp
from camoquant.ir.ops.packing import pack_weights
from camoquant.ir.ops.quantization_parameters import QuantizationParameters
from camoquant.ir.ops.token_groups import TokenGroupQuantizer
from camoquant.ir.schemas.constants import BALANCED_GROUP_SIZE, ScaleScope
from camoquant.quantization.weight_rounding import compute_min_max_grid

COLUMNS = ("FP16", "balanced", "matmul", "fused", "token groups", "channels", "bands", "band matmul")
"""The timed kernels. `balanced`, `matmul` and `fused` are the default method's quantizer, matmul and their fusion."""
DCT_TILE_SIZE = 12
MAX_RELATIVE_ERROR = 0.25
"""The maximum relative L2 error of W4A4 against FP16 on Gaussian data. Verifies that both compute the same layer."""


class LayerShape(NamedTuple):
    """The dimensions of a convolution, or of a Linear if `kernel_size` is 1."""

    output_size: int
    """The height and width of the output feature map."""
    input_channel_count: int
    output_channel_count: int
    kernel_size: int = 1
    stride: int = 1
    dilation: int = 1


# From each stage of PVTv2 and Swin-B at 384², and from their decoders.
DEFAULT_LAYER_SHAPES = [
    LayerShape(96, 64, 512),
    LayerShape(96, 512, 64),
    LayerShape(48, 128, 1024),
    LayerShape(48, 1024, 128),
    LayerShape(24, 320, 320),
    LayerShape(24, 320, 1280),
    LayerShape(24, 1280, 320),
    LayerShape(24, 512, 2048),
    LayerShape(12, 1280, 320),
    LayerShape(12, 4096, 1024),
    LayerShape(96, 128, 128, 3),
    LayerShape(24, 384, 128, 3),
    LayerShape(12, 1024, 1024, 3),
    LayerShape(96, 128, 1, 3),
]
EMULATOR_LAYER_SHAPES = [LayerShape(12, 48, 20), LayerShape(4, 20, 8, 3, 2, 2)]


def read_shapes(table_path: Path) -> Iterator[LayerShape]:
    """Yield the shape of each Linear and convolution in the TSV file `table_path`."""
    for row in csv.DictReader(table_path.read_text().splitlines(), delimiter="\t"):
        if row["kind"] in ("linear", "conv1x1", "conv"):
            kernel_size, _, stride, dilation = map(int, re.findall(r"\d+", row["kernel"]) or [1] * 4)
            if kernel_size == stride:  # A Linear on patches.
                kernel_size = stride = 1
            yield LayerShape(
                math.isqrt(int(row["M"])), int(row["K"]) // kernel_size**2, int(row["N"]), kernel_size, stride, dilation
            )


def create_gaussian_parameter_table(column_count: int, device: str) -> torch.Tensor:
    """Return a 4-bit quantization parameter table for standard normal values, in which one code unit is 1/6.

    Args:
        column_count: The number of channels or bands.
        device: The device of the table.
    """
    return torch.tensor(QuantizationParameters(-2.5, 3, 15, 2, -15), device=device)[:, None].repeat(1, column_count)


def create_candidates(
    kernels: KernelBindings, shape: LayerShape, batch_size: int
) -> dict[str, list[Callable[[], object]]]:
    """Create the kernel launches for one layer, and exit if an output deviates from the FP16 output.

    Args:
        kernels: The loaded kernel library.
        shape: The layer's dimensions.
        batch_size: The number of images.

    Returns:
        For each applicable name in `COLUMNS`, one launch function per tactic.
    """
    output_size, input_channel_count, output_channel_count, kernel_size, stride, dilation = shape
    padding = kernel_size // 2 * dilation
    device = kernels.device
    activations = torch.randn(
        batch_size, output_size * stride, output_size * stride, input_channel_count, device=device
    ).half()
    weight = torch.randn(output_channel_count, kernel_size, kernel_size, input_channel_count) / (
        kernel_size * input_channel_count**0.5
    )
    weight_grid = compute_min_max_grid(weight.flatten(1), 4)
    packed_weights = pack_weights(
        weight_grid.quantize_weight(weight.flatten(1)).view(output_channel_count, -1, input_channel_count), 4
    )
    cpu_constants = (
        packed_weights,
        weight_grid.zero_point.flatten().int(),
        weight_grid.scale.flatten(),
        torch.zeros(output_channel_count).half(),
    )
    constants = [tensor.to(device) for tensor in cpu_constants]
    weight = weight.half().to(device)
    scope = (ScaleScope.IMAGE if kernel_size > 1 else ScaleScope.TOKEN).value
    rotation_size = math.gcd(input_channel_count, BALANCED_GROUP_SIZE)
    token_group_quantizer = TokenGroupQuantizer(input_channel_count, 4, 32, 18, scope)
    balanced_quantizer = BalancedQuantizer(input_channel_count, 4, rotation_size, 0, scope, 1.0)
    identity_smoothing = torch.tensor([[0.0], [1.0]]).repeat(1, input_channel_count).to(device)
    # Invert the balanced quantizer's rotation in advance, so that all quantizers can share the same weights.
    unrotated_activations = (rotate_channels(activations.float(), rotation_size) / rotation_size).half()
    geometry = {
        "kernel_shape": [kernel_size] * 2,
        "strides": [stride] * 2,
        "pads": [padding] * 4,
        "dilations": [dilation] * 2,
    }

    def run_fp16_layer() -> torch.Tensor:
        if kernel_size == 1:
            return functional.linear(activations, weight.flatten(1), constants[-1])
        output = functional.conv2d(
            activations.movedim(3, 1), weight.movedim(3, 1), constants[-1], stride, padding, dilation
        )
        return output.movedim(1, 3)

    launches = {"FP16": [run_fp16_layer]}

    def register_and_run_kernel(name: str, op_type: str, *operands: torch.Tensor, **attributes: object) -> object:
        call = KernelCall(
            kernels, FusedOp.from_op_type(op_type), operands, attributes | {"channels": input_channel_count}
        )
        launches.setdefault(name, [partial(call.enqueue_kernels, tactic) for tactic in call.tactics])
        return call.enqueue_kernels()

    run_matmul = (
        partial(register_and_run_kernel, "matmul", "LowBitConv", **geometry)
        if kernel_size > 1
        else partial(register_and_run_kernel, "matmul", "LowBitGemm")
    )
    output_by_quantizer = {
        "balanced": run_matmul(
            *register_and_run_kernel(
                "balanced", "BalancedQuantize", unrotated_activations, identity_smoothing, **asdict(balanced_quantizer)
            ),
            *constants,
        ),
        "groups": run_matmul(
            *register_and_run_kernel(
                "token groups", "TokenGroupQuantize", activations, **asdict(token_group_quantizer)
            ),
            *constants,
        ),
        "channels": run_matmul(
            *register_and_run_kernel(
                "channels", "ChannelQuantize", activations, create_gaussian_parameter_table(input_channel_count, device)
            ),
            *constants,
        )
        / 6,
    }
    if kernel_size == 1 and input_channel_count <= MAX_QUANTIZE_GEMM_CHANNEL_COUNT:
        operands = unrotated_activations, identity_smoothing, *constants
        output_by_quantizer["fused"] = register_and_run_kernel(
            "fused", "BalancedQuantize_LowBitGemm", *operands, **asdict(balanced_quantizer)
        )
    if kernel_size == 1 and output_size % DCT_TILE_SIZE == 0:
        band_indices, tile_size = torch.arange(DCT_TILE_SIZE**2).int().to(device), [DCT_TILE_SIZE] * 2
        tables = identity_smoothing, band_indices, create_gaussian_parameter_table(len(band_indices), device)
        codes = register_and_run_kernel("bands", "DctBandQuantize", activations, *tables, tile=tile_size)
        output_by_quantizer["bands"] = register_and_run_kernel(
            "band matmul", "LowBitBandGemm", *codes, *constants, band_indices, tile=tile_size
        )
    expected = run_fp16_layer().float()
    for name, result in output_by_quantizer.items():
        error = ((result.float() - expected).norm() / expected.norm()).item()
        if not error < MAX_RELATIVE_ERROR:
            raise SystemExit(
                f"{name}: the relative error against FP16 is {error:.2f} (limit {MAX_RELATIVE_ERROR}) "
                f"for {shape} at batch_size={batch_size}."
            )
    return launches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", type=Path, metavar="TSV")
    parser.add_argument("--emulate", action="store_true", help="only verify the kernels' outputs, on the emulator")
    options = parser.parse_args()
    if options.emulate:
        # The same emulator library that the kernel tests compile.
        kernels = KernelBindings(build_emulator_library(resolve_tensorrt_headers().directory), "cpu")
        for shape in EMULATOR_LAYER_SHAPES:
            create_candidates(kernels, shape, 2)
        print("All candidates match FP16 on the emulator. Nothing was timed.")
        return

    torch.backends.cudnn.benchmark = True
    kernels = load_gpu_kernels()
    layer_shapes = (
        dict.fromkeys(shape for table_path in options.tables for shape in read_shapes(table_path))
        or DEFAULT_LAYER_SHAPES
    )
    print(f"{torch.cuda.get_device_name()}, µs with each kernel's best tactic")
    print(*(f"{name:>12}" for name in ("batch", "M", "K", "N", *COLUMNS)))
    for batch_size in (1, 16):
        for shape in layer_shapes:
            launches = create_candidates(kernels, shape, batch_size)
            latencies = [
                min(map(measure_gpu_microseconds, launches.get(name, [])), default=math.nan) for name in COLUMNS
            ]
            layer_dimensions = (
                batch_size,
                batch_size * shape.output_size**2,
                shape.kernel_size**2 * shape.input_channel_count,
                shape.output_channel_count,
            )
            print(
                *(f"{dimension:12}" for dimension in layer_dimensions),
                *(f"{microseconds:12.1f}" for microseconds in latencies),
                flush=True,
            )


if __name__ == "__main__":
    main()
