"""Fixtures that run the kernels on each backend: CUDA, the emulator and the CPU instruction sets."""

from functools import cache

import pytest
import torch

from camoquant._utils import gpu
from camoquant._utils.errors import UnavailableError
from camoquant.backends.native.cpu_library import load_cpu_library
from camoquant.backends.native.plugin_library import build_emulator_library, build_gpu_library
from support.cases import convert_to_fused_op
from support.guard_pages import copy_with_guard_pages
from support.kernel_bindings import CheckedBindings, CheckedCpuBindings


@cache
def load_kernel_bindings(backend, include_directory):
    """Return the bindings of `backend`. Only the emulator needs the TensorRT headers in `include_directory`."""
    if backend == "cuda":
        return CheckedBindings(build_gpu_library([gpu.get_compute_capability()], None), "cuda")
    try:
        library = build_emulator_library(include_directory) if backend == "emulator" else load_cpu_library().path
    except UnavailableError as error:  # This processor lacks the instruction set.
        pytest.skip(str(error))
    return (CheckedBindings if backend == "emulator" else CheckedCpuBindings)(library, "cpu")


@pytest.fixture
def is_cuda(backend):
    return backend == "cuda"


@pytest.fixture
def copy_to_device(is_cuda):
    """Return a function that copies a tensor to the GPU or, on a CPU backend, into memory with guard pages."""
    return torch.Tensor.cuda if is_cuda else copy_with_guard_pages


@pytest.fixture
def kernels(backend, request, monkeypatch):
    """Return the kernel bindings of `backend`, after requesting the toolchain fixtures that it needs."""
    if backend in ("cuda", "emulator"):
        request.getfixturevalue("nvcc")
    else:
        request.getfixturevalue("cpu_kernels")
        monkeypatch.setenv("CAMOQUANT_CPU_ISA", backend)
    return load_kernel_bindings(
        backend, request.getfixturevalue("tensorrt_include_directory") if backend == "emulator" else None
    )


@pytest.fixture
def run_kernel(kernels, copy_to_device):
    """Return a function that runs the kernel of one quantizer or matmul, identified by its PyTorch operator."""
    return lambda operator, operands, *arguments: kernels.run_fused_op(
        convert_to_fused_op(operator), list(map(copy_to_device, operands)), *arguments
    )
