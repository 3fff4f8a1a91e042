"""ctypes bindings that run the compiled nodes on torch tensors. The structures mirror plugins/nodes/node.h.

A GPU library takes CUDA tensors. The emulator library and the CPU library take CPU tensors.
"""

import ctypes
import weakref
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from camoquant.ir.ops.definition import allocate_outputs
from camoquant.ir.ops.fused_op import FusedOp

DATA_TYPE_IDS = {torch.float32: 0, torch.float16: 1, torch.int8: 2, torch.int32: 3}
ATTRIBUTE_TYPE_FLOAT32, ATTRIBUTE_TYPE_INT32 = 1, 5


class TensorDescriptor(ctypes.Structure):
    """The rank, shape, data type and data pointer of a contiguous tensor."""

    _fields_ = (("rank", c_int32), ("sizes", c_int64 * 8), ("type", c_int32), ("data", c_void_p))


class AttributeDescriptor(ctypes.Structure):
    """The name, data type and value array of a node attribute."""

    _fields_ = (("name", c_char_p), ("values", c_void_p), ("type", c_int32), ("length", c_int32))


TaskFunction = ctypes.CFUNCTYPE(None, c_void_p, c_size_t)
ParallelForFunction = ctypes.CFUNCTYPE(None, c_void_p, TaskFunction, c_void_p, c_size_t)


class ThreadPoolDescriptor(ctypes.Structure):
    """The caller's parallel-for callback and grain size, as plugins/cpu/thread_pool.h defines them."""

    _fields_ = (("run_tasks", ParallelForFunction), ("user_data", c_void_p), ("task_size_divisor", c_int32))


def create_tensor_descriptors(tensors: Sequence[Tensor]) -> ctypes.Array[TensorDescriptor]:
    """Return a C array that describes `tensors`. Raises ValueError if a tensor is not contiguous."""
    if not all(tensor.is_contiguous() for tensor in tensors):
        raise ValueError("The kernels need contiguous tensors.")
    descriptors = (
        TensorDescriptor(tensor.ndim, tuple(tensor.shape), DATA_TYPE_IDS[tensor.dtype], tensor.data_ptr())
        for tensor in tensors
    )
    return (TensorDescriptor * len(tensors))(*descriptors)


def create_attribute_descriptors(attributes: Mapping[str, Any]) -> ctypes.Array[AttributeDescriptor]:
    """Return a C array that describes `attributes` and keeps their value arrays alive."""
    descriptors, value_arrays = [], []
    for name, value in attributes.items():
        values = value if isinstance(value, Sequence) else [value]
        element_type, type_id = (
            (c_float, ATTRIBUTE_TYPE_FLOAT32)
            if any(isinstance(item, float) for item in values)
            else (c_int32, ATTRIBUTE_TYPE_INT32)
        )
        value_arrays.append((element_type * len(values))(*values))
        descriptors.append(AttributeDescriptor(name.encode(), ctypes.addressof(value_arrays[-1]), type_id, len(values)))
    descriptor_array = (AttributeDescriptor * len(descriptors))(*descriptors)
    vars(descriptor_array)["value_arrays"] = value_arrays  # The descriptors contain only raw pointers to these arrays.
    return descriptor_array


class KernelBindings:
    """A loaded kernel library, and the allocator for its outputs."""

    def __init__(self, library: Path, device: str) -> None:
        """Load a kernel library.

        Args:
            library: The path of the shared library.
            device: The device of the tensors that the library takes.
        """
        self.library = ctypes.CDLL(str(library))
        self.library.camoquant_create_node.restype = c_void_p
        self.library.camoquant_get_workspace_size.restype = c_size_t
        self.library.camoquant_get_last_error.restype = c_char_p
        self.device = device

    def run_fused_op(
        self, fused_op: FusedOp, operands: Sequence[Tensor], attributes: Mapping[str, Any], tactic: int = 0
    ) -> Any:
        """Compute `fused_op(*operands, **attributes)` on the kernels.

        Args:
            fused_op: The op to run.
            operands: The contiguous input tensors.
            attributes: The node's attributes.
            tactic: One of `KernelCall.tactics`.
        """
        return KernelCall(self, fused_op, operands, attributes).enqueue_kernels(tactic)

    def allocate_tensor(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return an uninitialized tensor of `shape` and `dtype` on the library's device."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def get_last_error(self) -> str:
        """Return the message of the last call to the library on this thread that failed."""
        return self.library.camoquant_get_last_error().decode()


class KernelCall:
    """One node with preallocated outputs and workspace, so that `enqueue_kernels` allocates no tensors."""

    def __init__(
        self, kernels: KernelBindings, fused_op: FusedOp, operands: Sequence[Tensor], attributes: Mapping[str, Any]
    ) -> None:
        """Create the native node and allocate its memory.

        Args:
            kernels: The library to call.
            fused_op: The op to run.
            operands: The contiguous input tensors.
            attributes: The node's attributes.

        Raises:
            ValueError: No kernel supports `fused_op` with `attributes`.
        """
        self._kernels = kernels
        self._operands = operands  # The descriptors contain only raw pointers to these tensors.
        library = kernels.library
        self._node_handle = c_void_p(
            library.camoquant_create_node(
                fused_op.name.encode(), create_attribute_descriptors(attributes), len(attributes)
            )
        )
        if not self._node_handle:
            raise ValueError(kernels.get_last_error())
        weakref.finalize(self, library.camoquant_destroy_node, self._node_handle)
        self._input_descriptors = create_tensor_descriptors(operands)
        self._outputs = allocate_outputs(fused_op, operands, attributes, kernels.allocate_tensor)
        workspace_bytes = library.camoquant_get_workspace_size(self._node_handle, self._input_descriptors)
        self._workspace = kernels.allocate_tensor([workspace_bytes], torch.uint8) if workspace_bytes else None
        self.tactics = range(library.camoquant_get_tactic_count(self._node_handle) + 1)
        """The valid tactics, each a partitioning of the work. With 0, the kernel chooses from the shapes."""

    def select_tactic(self) -> int:
        """Return the fastest tactic, timed once per process and shape. The CPU library does not support this."""
        tactic = c_int32()
        self._call_library(self._kernels.library.camoquant_select_tactic, ctypes.byref(tactic))
        return tactic.value

    def enqueue_kernels(self, tactic: int = 0, thread_pool: ThreadPoolDescriptor | None = None) -> Any:
        """Enqueue the node's kernels on the current stream, and return the output tensors.

        Args:
            tactic: One of `tactics`.
            thread_pool: Runs the tasks of the CPU library. By default, they run on the calling thread.

        Raises:
            RuntimeError: An operand violates the schema or a kernel's limit, or the launch fails.
        """
        self._call_library(self._kernels.library.camoquant_enqueue_node, tactic, thread_pool)
        return self._outputs

    def _call_library(
        self, function: Callable[..., int], tactic: object, thread_pool: ThreadPoolDescriptor | None = None
    ) -> None:
        output_pointers = (c_void_p * 2)(*(tensor.data_ptr() for tensor in pytree.tree_leaves(self._outputs)))
        workspace_pointer = c_void_p(None if self._workspace is None else self._workspace.data_ptr())
        if self._kernels.device == "cuda":
            stream_or_thread_pool = c_void_p(torch.cuda.current_stream().cuda_stream)
        else:
            stream_or_thread_pool = c_void_p(None if thread_pool is None else ctypes.addressof(thread_pool))
        if function(
            self._node_handle,
            self._input_descriptors,
            len(self._input_descriptors),
            output_pointers,
            workspace_pointer,
            tactic,
            stream_or_thread_pool,
        ):
            raise RuntimeError(self._kernels.get_last_error())
