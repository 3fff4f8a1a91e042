"""Construction of benchmark candidates from float models, the simulation and runners."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from camoquant._utils.progress import log
from camoquant.backends.onnxruntime.runner import NumpyRunner
from camoquant.backends.tensorrt.runner import EngineRunner
from camoquant.backends.torch.cuda_graph import CudaGraphCallable
from camoquant.backends.torch.runner import NamedTensors
from camoquant.benchmark.float_reference import trace_graph_module
from camoquant.benchmark.inputs import convert_to_feed, convert_to_fp16, get_device
from camoquant.benchmark.protocol import BenchmarkCandidate
from camoquant.frontend.fp32_precision import use_ieee_fp32
from camoquant.frontend.models.module_state import copy_module
from camoquant.ir.graph import Graph

TensorFunction = Callable[..., Any]
"""Maps a model's input tensors to a tensor or a tuple of tensors."""


def create_function_candidate(
    name: str, create_function: Callable[[], TensorFunction], inputs: NamedTensors, *, use_cuda_graph: bool = True
) -> BenchmarkCandidate:
    """Return a candidate that calls a PyTorch function, with its GPU memory usage.

    Args:
        name: The candidate's name in reports.
        create_function: Returns the function. It must also move the weights to the device, so that their memory is
            counted.
        inputs: The batch of each input, in positional order and on the benchmark device.
        use_cuda_graph: Whether to capture the function as a CUDA graph. Ignored on the CPU.
    """
    log.info("Preparing %s", name)
    if get_device(inputs).type == "cpu":
        return BenchmarkCandidate(name, partial(torch.no_grad()(create_function()), *inputs.values()))
    initial_bytes = _measure_reserved_bytes()
    function = create_function()
    if use_cuda_graph:
        candidate = BenchmarkCandidate(name, CudaGraphCallable(function, *inputs.values()), torch.cuda.synchronize)
        reserved_bytes = _measure_reserved_bytes()
    else:
        candidate = BenchmarkCandidate(name, partial(function, *inputs.values()), torch.cuda.synchronize)
        candidate.launch_inference()
        reserved_bytes = torch.cuda.memory_reserved()
    return replace(candidate, memory_bytes=reserved_bytes - initial_bytes, uses_cuda_graph=use_cuda_graph)


def create_float_candidates(
    float_model: nn.Module | Graph, inputs: NamedTensors, *, use_torch_compile: bool, use_fp16: bool = True
) -> list[BenchmarkCandidate]:
    """Return the PyTorch float baselines, in the order FP32, FP16, compiled FP16.

    Args:
        float_model: The float module or graph.
        inputs: The batch of each input, in positional order and on the benchmark device.
        use_torch_compile: Whether to include `torch.compile`. Ignored on the CPU.
        use_fp16: Whether to include eager FP16.
    """

    def convert_module(example_inputs: NamedTensors, dtype: torch.dtype) -> nn.Module:
        if isinstance(float_model, Graph):
            return trace_graph_module(float_model, example_inputs, dtype)
        module = copy_module(float_model).to(get_device(example_inputs), dtype)
        is_channels_last = not all(tensor.is_contiguous() for tensor in example_inputs.values())
        return module.to(memory_format=torch.channels_last) if is_channels_last else module

    fp16_inputs = convert_to_fp16(inputs)
    create_fp16_module = partial(convert_module, fp16_inputs, torch.half)
    candidates = [create_function_candidate("FP32", partial(convert_module, inputs, torch.float32), inputs)]
    if use_fp16:
        candidates.append(create_function_candidate("FP16", create_fp16_module, fp16_inputs))
    if use_torch_compile and get_device(inputs).type == "cuda":
        torch.compiler.reset()  # After eight shapes, Dynamo would silently stop compiling.
        candidates.append(
            create_function_candidate(
                "FP16, torch.compile", lambda: torch.compile(create_fp16_module(), dynamic=False), fp16_inputs
            )
        )
    return candidates


def has_cpu_fp16_support() -> bool:
    """Return False on an x86 processor without oneDNN's FP16 kernels, where FP16 is many times as slow as FP32."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return not (is_x86 and torch.backends.mkldnn.is_available()) or torch.ops.mkldnn._is_mkldnn_fp16_supported()


def create_simulation_candidate(graph: Graph, inputs: NamedTensors) -> BenchmarkCandidate:
    """Return a candidate that runs the simulation of the calibrated `graph` on `inputs`, without a CUDA graph."""
    device = get_device(inputs)

    def create_simulation() -> TensorFunction:
        device_graph = graph.to(device)

        def run_simulation(*tensors: Tensor) -> tuple[Tensor, ...]:
            with device:
                return device_graph.compute_outputs(tensors)

        return run_simulation

    return create_function_candidate("simulation", create_simulation, inputs, use_cuda_graph=False)


def create_runner_candidate(name: str, runner: Any, inputs: NamedTensors, exit_stack: ExitStack) -> BenchmarkCandidate:
    """Return a candidate for a runner. GPU timings exclude host copies unless the candidate's name says otherwise.

    Args:
        name: The candidate's name in reports.
        runner: An inactive Polygraphy runner.
        inputs: The batch of each input, in positional order and on the benchmark device.
        exit_stack: Keeps `runner` active until the stack is closed.
    """
    feed = convert_to_feed(inputs)
    exit_stack.enter_context(runner).infer(feed)
    if isinstance(runner, EngineRunner):
        executor = runner.get_executor(feed)
        return BenchmarkCandidate(
            name,
            executor.launch_inference,
            executor.wait_for_completion,
            runner.memory_bytes,
            uses_cuda_graph=executor.uses_cuda_graph,
        )
    if isinstance(runner, NumpyRunner) and (graph := runner.get_graph(feed)):
        return BenchmarkCandidate(name, graph.launch_inference, graph.wait_for_completion, uses_cuda_graph=True)
    is_on_gpu = get_device(inputs).type == "cuda"
    return BenchmarkCandidate(f"{name}, with host copies" if is_on_gpu else name, partial(runner.infer, feed))


def _measure_reserved_bytes() -> int:
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def count_launches(candidate: BenchmarkCandidate) -> int | None:
    """Return the number of GPU launches in `candidate`'s CUDA graph, or None if it has no graph.

    Call this after timing: a profiler that was once attached can slow later launches.
    """
    if not candidate.uses_cuda_graph:
        return None
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        candidate.measure_mean_seconds(1)
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events()) or None


@contextmanager
def use_benchmark_backend_flags() -> Iterator[None]:
    """Disable TF32 and enable cuDNN's algorithm autotuning within the context."""
    with use_ieee_fp32(), torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        yield
