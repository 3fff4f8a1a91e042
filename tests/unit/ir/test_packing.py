"""Tests of the packed weight layout."""

import itertools

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from camoquant.ir.ops.packing import pack_weights, unpack_weights
from unit.strategies import SEEDS, WEIGHT_BIT_WIDTHS


@settings(max_examples=40)
@given(
    bits=WEIGHT_BIT_WIDTHS,
    shape=st.tuples(st.integers(1, 70), st.sampled_from([1, 2, 9]), st.integers(1, 200)),
    seed=SEEDS,
)
@example(bits=3, shape=(17, 9, 65), seed=0)  # Fields cross byte boundaries, and both tile axes are padded.
def test_unpacking_inverts_packing(bits, shape, seed):
    """`shape` is (output channels, taps, input channels)."""
    torch.manual_seed(seed)
    levels = torch.randint(2**bits, shape)
    assert torch.equal(unpack_weights(pack_weights(levels, bits), *shape).long(), levels)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_packed_size_is_proportional_to_the_bit_width(bits):
    assert pack_weights(torch.zeros(64, 1, 256), bits).nbytes == 64 * 256 * bits // 8


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_packed_layout_matches_the_documentation(bits):
    """Check the position of the level for each output channel `n` and input channel `k`."""
    levels = torch.randint(2**bits, (32, 1, 128))
    words = pack_weights(levels, bits).tolist()
    for n, k in itertools.product(range(32), range(128)):
        lane = 8 * (n % 16 // 4) + 4 * (n % 2) + k % 16 // 4
        field_index = 4 * (k % 64 // 32) + 2 * (n % 4 // 2) + k % 32 // 16
        lane_bytes = bytes(word >> 8 * (k % 4) & 255 for word in words[n // 16][k // 64][lane])
        assert int.from_bytes(lane_bytes, "little") >> field_index * bits & (2**bits - 1) == levels[n, 0, k]
