"""Tests of the kernels' SASS and the emulator's fragment layouts, using cuobjdump and CuTe. They need no GPU."""

import importlib.metadata
import re
import subprocess

import pytest

from camoquant._utils.errors import UnavailableError
from camoquant.backends.native.cmake_project import PLUGIN_SOURCE_DIRECTORY
from camoquant.backends.native.plugin_library import ARCHITECTURES, build_gpu_library

REQUIRED_INSTRUCTIONS_BY_KERNEL = {
    "compute_tiled_gemm": ("IMMA.16832.S8.S8", "LDGSTS", "LDSM"),
    "compute_quantize_gemm": ("IMMA.16832.S8.S8", "LDGSTS", "LDSM"),
    "compute_gemm_quantize": ("IMMA.16832.S8.S8", "LDGSTS", "LDSM"),
    "compute_gemm_depthwise": ("IMMA.16832.S8.S8", "LDGSTS", "LDSM"),
    "compute_patch_gemm": ("IMMA.16832.S8.S8", "LDGSTS", "LDSM"),
    "compute_band_gemm": ("IMMA.16832.S8.S8", "LDGSTS", "LDSM", "HMMA.1688.F32.TF32"),
    "quantize_bands": ("HMMA.1688.F32.TF32",),
    "compute_token_attention": ("HMMA.16816.F32", "LDGSTS", "LDSM"),
    "compute_gram_matrices": ("HMMA.16816.F32",),
    "compute_channel_attention": ("HMMA.16816.F32",),
    "apply_channel_weights": ("HMMA.16816.F32",),
}
INT4_KERNEL_PATTERN = r"compute_tiled_gemm.*AddressingELb1E"
"""The mangled names of the kernels with the 4-bit mma, which are empty from sm_90 on."""
NON_TENSOR_CORE_KERNELS = (
    "quantize_tokens",
    "compute_image_radii",
    "quantize_images",
    "normalize_tokens",
    "compute_depthwise_conv",
    "filter_strips",
    "resize_bilinear",
    "pool_windows",
    "sample_patches",
    "sum_channels",
    "normalize_groups",
    "gather_rows",
    "compute_program_radii",
    "compute_program",
    "quantize_program",
)
KERNEL_NAMES = (*REQUIRED_INSTRUCTIONS_BY_KERNEL, *NON_TENSOR_CORE_KERNELS)
DEFAULT_ARCHITECTURES = [80]
"""The engine tests compile the library for the same architecture, so they share its cache entry."""


def find_distribution_file(distribution, pattern):
    return next(
        package_path.locate() for package_path in importlib.metadata.files(distribution) if package_path.match(pattern)
    )


def run_cuobjdump(library_path, architecture, *options):
    """Return the output of cuobjdump with `options`, for the code of `architecture` in `library_path`."""
    executable_path = find_distribution_file("nvidia-cuda-cuobjdump", "bin/cuobjdump")
    command = [executable_path, *options, "-arch", f"sm_{architecture}", library_path]
    environment = {"NVDISASM_PATH": str(find_distribution_file("nvidia-cuda-nvdisasm", "bin/nvdisasm").parent)}
    output = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    return "".join(section for section in output.split("arch = sm_") if section.startswith(f"{architecture}\n"))


@pytest.fixture(scope="module", autouse=True)
def compile_only_sm_80():
    """Override the fixture in tests/integration/conftest.py, so that each architecture gets its own code."""


@pytest.mark.parametrize(
    ("architecture", "instantiations"),
    [
        *((architecture, "sampled") for architecture in DEFAULT_ARCHITECTURES),
        *(pytest.param(architecture, "all", marks=pytest.mark.slow) for architecture in ARCHITECTURES),
    ],
)
def test_kernels_use_tensor_cores_and_async_copies_without_register_spills(
    tensorrt_include_directory, architecture, instantiations
):
    """Every instantiation is checked for spills. Disassembly is slow, so "sampled" disassembles one of each kernel."""
    library = build_gpu_library(
        DEFAULT_ARCHITECTURES
        if architecture in DEFAULT_ARCHITECTURES
        else sorted({*ARCHITECTURES} - {*DEFAULT_ARCHITECTURES}),
        tensorrt_include_directory,
    )
    resource_usage = run_cuobjdump(library, architecture, "-res-usage")
    stack_bytes_by_symbol = dict(re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", resource_usage))
    assert [symbol for symbol, stack_bytes in stack_bytes_by_symbol.items() if int(stack_bytes)] == []
    kernel_name_by_symbol = {
        symbol: next(name for name in KERNEL_NAMES if name in symbol) for symbol in sorted(stack_bytes_by_symbol)
    }
    symbol_by_kernel_name = {name: symbol for symbol, name in kernel_name_by_symbol.items()}
    assert set(symbol_by_kernel_name) == set(KERNEL_NAMES)
    symbols = set(kernel_name_by_symbol if instantiations == "all" else symbol_by_kernel_name.values())
    architecture_sass = run_cuobjdump(library, architecture, "-sass", "-fun", ",".join(symbols))
    sass_by_symbol = dict(re.findall(r"Function : (\S+)(.*?)\.{10}", architecture_sass, re.DOTALL))
    assert set(sass_by_symbol) == symbols
    for symbol, sass in sass_by_symbol.items():
        assert not re.search(r"\b(LDL|STL)\b", sass), symbol
        if re.search(INT4_KERNEL_PATTERN, symbol):
            assert ("IMMA.16832.U4.U4" in sass) == ("IMMA" in sass) == (architecture < 90), symbol
            continue
        assert all(
            instruction in sass
            for instruction in REQUIRED_INSTRUCTIONS_BY_KERNEL.get(kernel_name_by_symbol[symbol], ())
        ), symbol
        # From sm_90, programmatic dependent launch requires griddepcontrol.wait, which compiles to ACQBULK.
        assert ("ACQBULK" in sass) == (architecture >= 90), symbol
        for block in sass.split("BRA"):
            assert "IMMA" not in block or not re.search(r"\b(FFMA|FMUL|FADD|I2F)", block), symbol


def test_cluster_kernel_compiles_with_the_instructions_of_sm_90(nvcc, tmp_path):
    """The default run compiles the library for sm_80 only, so this covers the other branches of gpu.cuh."""
    include_options = [f"-I{PLUGIN_SOURCE_DIRECTORY / name}" for name in ("common", "kernels", "kernels/cuda")]
    source_path, output_path = PLUGIN_SOURCE_DIRECTORY / "kernels" / "channel_attention.cu", tmp_path / "kernel.fatbin"
    options = ["-std=c++17", "--expt-relaxed-constexpr", "-arch=sm_90", "-fatbin", *include_options]
    subprocess.run([nvcc, *options, source_path, "-o", output_path], check=True)
    sass = run_cuobjdump(output_path, 90, "-sass")
    assert "ACQBULK" in sass
    assert "UCGABAR" in sass  # The cluster barrier.


def test_emulator_fragment_layouts_match_cute(nvcc, tmp_path):
    cutlass_include_directory = find_distribution_file("nvidia-cutlass", "cute/tensor.hpp").parents[1]
    source_path = PLUGIN_SOURCE_DIRECTORY / "emulator" / "check_fragments.cpp"
    subprocess.run(
        [nvcc, "-std=c++17", "-I", cutlass_include_directory, source_path, "-o", tmp_path / "check"], check=True
    )
    assert subprocess.check_output([tmp_path / "check"], text=True) == "3008 compared, 0 different\n"


def test_unsupported_architecture_error_lists_the_supported_architectures():
    with pytest.raises(UnavailableError, match="sm_75, only on sm_80, sm_86, sm_87, sm_89, sm_90, sm_100, sm_110"):
        build_gpu_library([75], None)
