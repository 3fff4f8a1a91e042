"""Tests of the token attention kernels: head sizes, masks, addends, rotary positions and overflow."""

import math

import pytest
import torch

from camoquant.ir.ops.fused_op import FusedOp
from support.cases import assert_matches_reference

SEQUENCE_COUNT, HEAD_COUNT = 2, 2
LOWEST_FLOAT32 = torch.finfo(torch.float32).min


def generate_operands(query_count, key_count, head_size):
    """Return random queries, keys and values, and their attributes. The keys and values share one tensor."""
    channel_count = HEAD_COUNT * head_size
    query = 2 * torch.randn(SEQUENCE_COUNT, query_count, channel_count).half()
    key_value = torch.randn(SEQUENCE_COUNT, key_count, 2 * channel_count).half()
    attributes = {"heads": HEAD_COUNT, "head_size": head_size, "starts": [0, 0, channel_count]}
    return [query, key_value, key_value], attributes | {"scale": head_size**-0.5}


@pytest.fixture
def run_and_compare(kernels, copy_to_device):
    """Return a function that compares a kernel with its definition, and returns the kernel's last output."""

    def run_op(op_type, operands, attributes, tactics=(0,)):
        fused_op, device_operands = FusedOp.from_op_type(op_type), list(map(copy_to_device, operands))
        for tactic in tactics or kernels.list_tactics(fused_op, device_operands, attributes):
            output = kernels.run_fused_op(fused_op, device_operands, attributes, tactic)
            assert_matches_reference(fused_op, operands, attributes, output)
        return output.cpu()

    return run_op


@pytest.mark.parametrize(
    "head_size", [pytest.param(size, marks=[] if size % 40 == 8 else pytest.mark.slow) for size in range(8, 129, 8)]
)
def test_every_head_size_matches_the_reference(run_and_compare, head_size):
    run_and_compare("TokenAttention", *generate_operands(19, 101, head_size))


@pytest.mark.slow
def test_largest_head_fits_in_shared_memory_with_every_tactic(run_and_compare):
    run_and_compare("TokenAttention", *generate_operands(180, 49, 128), tactics=None)


@pytest.mark.parametrize(
    ("token_count", "head_size", "pair_distance"), [(5, 24, 1), (161, 32, 16), (50, 64, 8), (101, 80, 40), (17, 128, 1)]
)
def test_rotary_positions_match_the_reference(run_and_compare, token_count, head_size, pair_distance):
    operands, attributes = generate_operands(token_count, token_count, head_size)
    table = (2 * torch.rand(2, token_count, head_size) - 1).half()
    run_and_compare("RotaryTokenAttention", [*operands, table], attributes | {"pair_distance": pair_distance})


@pytest.mark.parametrize(("row_count", "column_count"), [(14, 14), (1, 150), (51, 1), (9, 3), (3, 64)])
def test_grid_bias_matches_the_reference(run_and_compare, row_count, column_count):
    operands, attributes = generate_operands(18, row_count * column_count, 32)
    biases = [2 * torch.randn(SEQUENCE_COUNT, HEAD_COUNT, 18, count).half() for count in (row_count, column_count)]
    run_and_compare("GridBiasTokenAttention", [*operands, *biases], attributes)


@pytest.mark.parametrize("broadcast_shape", [(1, 1), (HEAD_COUNT, 1), (1, 18), (HEAD_COUNT, 18)])
def test_broadcast_addend_matches_the_reference(run_and_compare, broadcast_shape):
    operands, attributes = generate_operands(18, 203, 40)
    addend = 2 * torch.randn(SEQUENCE_COUNT, *broadcast_shape, 203)
    addend[0, ..., :150], addend[1, ..., 60:] = -math.inf, LOWEST_FLOAT32  # Entire blocks of keys are masked.
    run_and_compare("MaskedTokenAttention", [*operands, addend], attributes)


def test_fully_masked_query_outputs_zeros_or_the_mean_value(run_and_compare):
    operands, attributes = generate_operands(3, 50, 32)
    addend = torch.tensor([-math.inf, LOWEST_FLOAT32, -1e20])[:, None].repeat(SEQUENCE_COUNT, 1, 1, 50)
    output = run_and_compare("MaskedTokenAttention", [*operands, addend], attributes)
    assert not output[:, 0].any()
    mean_value = operands[2][..., 64:].float().mean(1, keepdim=True).expand(-1, 2, -1)
    torch.testing.assert_close(output[:, 1:].float(), mean_value, rtol=0, atol=1e-3)


def test_constant_infinite_masks_match_the_reference(run_and_compare):
    operands, attributes = generate_operands(53, 203, 72)
    bias, mask = torch.randn(HEAD_COUNT, 53, 203).half(), torch.zeros(2, 53, 203).half()
    bias[0, :, :150], mask[1, -1, -40:] = -math.inf, -math.inf
    run_and_compare("BiasedTokenAttention", [*operands, bias, mask], attributes)


@pytest.mark.parametrize("magnitude", [1e-3, 30.0, 2000.0])
def test_outlier_channels_and_tokens_match_the_reference(run_and_compare, magnitude):
    """A key channel is large where the queries are small, and a large value belongs to a key of probability 0."""
    (query, key_value, _), attributes = generate_operands(20, 140, 64)
    query[..., 3] /= magnitude
    key_value[..., 3] *= magnitude
    query[..., 5], key_value[:, 7, 5], key_value[:, 7, 128:] = 8, -40, magnitude
    run_and_compare("TokenAttention", [query, key_value, key_value], attributes)


@pytest.mark.parametrize("operand_index", range(3))
@pytest.mark.parametrize("op_type", ["TokenAttention", "MaskedTokenAttention"])
def test_overflow_in_any_operand_propagates(kernels, copy_to_device, op_type, operand_index):
    """An infinite query makes all of its scores -inf, which must not count as a masked row."""
    (query, key_value, _), attributes = generate_operands(40, 50, 32)
    operands = [query, -key_value.abs(), key_value]
    operands[operand_index][0, 1, attributes["starts"][operand_index]] = math.inf
    operands += [torch.zeros(SEQUENCE_COUNT, 1, 1, 50)] * (op_type == "MaskedTokenAttention")
    output = kernels.run_fused_op(FusedOp.from_op_type(op_type), list(map(copy_to_device, operands)), attributes)
    assert not output[0].isfinite().all() and output[1].isfinite().all()
