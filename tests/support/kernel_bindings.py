"""Kernel bindings that make a kernel's memory errors and missing writes visible."""

import torch

from camoquant.backends.torch.kernels import KernelBindings, KernelCall, ParallelForFunction, ThreadPoolDescriptor
from support.guard_pages import copy_with_guard_pages


class CheckedBindings(KernelBindings):
    """Fills each allocation with 0x7F bytes. On the CPU, each allocation also ends at a guard page."""

    def allocate_tensor(self, shape, dtype):
        tensor = super().allocate_tensor(shape, dtype)
        tensor = tensor if tensor.is_cuda else copy_with_guard_pages(tensor)
        tensor.view(torch.uint8).fill_(0x7F)
        return tensor

    def list_tactics(self, fused_op, operands, attributes):
        """Return the tactics that `run_fused_op` accepts for a call."""
        return KernelCall(self, fused_op, operands, attributes).tactics


@ParallelForFunction
def run_tasks_in_reverse(_user_data, task, closure, task_count):
    """Call `task` in descending index order, so that no later task overwrites a write past a task's output range."""
    for index in reversed(range(task_count)):
        task(closure, index)


class CheckedCpuBindings(CheckedBindings):
    """Bindings of the CPU library, which has no tactics.

    Each increment of `tactic` halves the task size, so that small inputs are partitioned like large ones.
    """

    def list_tactics(self, fused_op, operands, attributes):
        return range(8)

    def run_fused_op(self, fused_op, operands, attributes, tactic=0):
        thread_pool = ThreadPoolDescriptor(run_tasks_in_reverse, None, 2**tactic)
        return KernelCall(self, fused_op, operands, attributes).enqueue_kernels(thread_pool=thread_pool)
