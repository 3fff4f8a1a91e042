"""CPU tensors that end at a guard page, so that an out-of-bounds access in an emulated kernel faults."""

import ctypes
import mmap

import torch

from camoquant.ir.ops.packing import round_up_to_multiple


def copy_with_guard_pages(tensor):
    """Return a 16-byte-aligned copy of `tensor` that lies between two guard pages and ends at the second page."""
    aligned_byte_count = round_up_to_multiple(tensor.nbytes, 16)
    accessible_byte_count = round_up_to_multiple(aligned_byte_count, mmap.PAGESIZE)
    memory = torch.frombuffer(mmap.mmap(-1, accessible_byte_count + 2 * mmap.PAGESIZE), dtype=torch.uint8)
    for guard_page_offset in (0, mmap.PAGESIZE + accessible_byte_count):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + guard_page_offset), mmap.PAGESIZE, 0) == 0
    data_offset = mmap.PAGESIZE + accessible_byte_count - aligned_byte_count
    return memory[data_offset : data_offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
