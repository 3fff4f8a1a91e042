"""A model of the default behavior of PyTorch's CUDA caching allocator, for computing reserved memory."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from camoquant.backends.torch.large_activations import MAX_SMALL_BLOCK_BYTES, MIN_DEDICATED_SEGMENT_BYTES

# The constants of c10/core/AllocatorConfig.h.
BLOCK_ALIGNMENT_BYTES = 512
SMALL_SEGMENT_BYTES, LARGE_SEGMENT_BYTES, SEGMENT_ALIGNMENT_BYTES = 2 * 2**20, 20 * 2**20, 2 * 2**20


@dataclass(frozen=True, order=True)
class Block:
    """A range of a segment. Blocks are ordered as the best-fit search visits them."""

    byte_count: int
    segment_index: int
    offset: int
    pool_key: tuple[Hashable, bool]
    """The allocating stream, and whether the pool is that of the small blocks."""


class CachingAllocator:
    """Allocates the best-fitting free block of a stream's pool, and never releases a segment."""

    def __init__(self) -> None:
        self.segment_sizes: list[int] = []
        self._free_blocks: dict[tuple[Hashable, bool], set[Block]] = defaultdict(set)

    @property
    def reserved_bytes(self) -> int:
        return sum(self.segment_sizes)

    def allocate_block(self, requested_bytes: int, stream: Hashable) -> Block:
        """Return a block of at least `requested_bytes` from a pool of `stream`."""
        byte_count = round_up(requested_bytes, BLOCK_ALIGNMENT_BYTES)
        is_small = byte_count <= MAX_SMALL_BLOCK_BYTES
        free_blocks = self._free_blocks[pool_key := (stream, is_small)]
        block = min((block for block in free_blocks if block.byte_count >= byte_count), default=None)
        if block is None:
            block = Block(compute_segment_size(byte_count), len(self.segment_sizes), 0, pool_key)
            self.segment_sizes.append(block.byte_count)
        free_blocks.discard(block)
        remaining_bytes = block.byte_count - byte_count
        if remaining_bytes > (0 if is_small else MAX_SMALL_BLOCK_BYTES):
            free_blocks.add(Block(remaining_bytes, block.segment_index, block.offset + byte_count, pool_key))
            block = Block(byte_count, block.segment_index, block.offset, pool_key)
        return block

    def free_block(self, block: Block) -> None:
        """Return `block` to its pool, merged with the adjacent free blocks."""
        free_blocks = self._free_blocks[block.pool_key]
        merged_blocks = {block} | {
            other
            for other in free_blocks
            if other.segment_index == block.segment_index
            and (other.offset + other.byte_count == block.offset or other.offset == block.offset + block.byte_count)
        }
        free_blocks -= merged_blocks
        byte_count, offset = sum(part.byte_count for part in merged_blocks), min(part.offset for part in merged_blocks)
        free_blocks.add(Block(byte_count, block.segment_index, offset, block.pool_key))


def compute_segment_size(byte_count: int) -> int:
    """Return the number of bytes that the allocator reserves if no free block has `byte_count` bytes."""
    if byte_count <= MAX_SMALL_BLOCK_BYTES:
        return SMALL_SEGMENT_BYTES
    if byte_count < MIN_DEDICATED_SEGMENT_BYTES:
        return LARGE_SEGMENT_BYTES
    return round_up(byte_count, SEGMENT_ALIGNMENT_BYTES)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
