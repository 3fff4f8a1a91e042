"""Tests of the kernels that read through a row map, at the sizes that select each of their code paths."""

import pytest
import torch

from camoquant.ir.ops.fused_op import FusedOp
from camoquant.ir.schemas.constants import ROW_MAP_SOURCE_STRIDE, ScaleScope
from support.cases import assert_matches_reference
from support.fused_op_cases import generate_fused_op_case

IMAGE_SCALE = {"scope": ScaleScope.IMAGE.value}


def generate_case(name, segment_count, segment_size, dtype, options):
    """Return the first random case of the fused op `name` whose rows have `segment_count` segments."""
    cases = (
        generate_fused_op_case(
            name, dtype, seed, feature_map_shape=(2, 3, 3), channel_count=segment_size, token_group_options=options
        )
        for seed in range(100)
    )
    return next(case for case in cases if case[2]["segments"] == segment_count)


@pytest.mark.parametrize(
    ("name", "segment_count", "segment_size", "dtype", "options"),
    [
        ("GatherRows", 3, 3000, torch.half, {}),
        ("ConcatRows", 3, 8, torch.half, {}),
        ("Norm_GatherRows", 3, 96, torch.half, {}),
        ("GatherRows_Norm_BalancedQuantize", 4, 96, torch.half, {}),
        ("Norm_GatherRows_BalancedQuantize", 4, 320, torch.half, {}),
        ("Norm_GatherRows_TokenGroupQuantize", 1, 96, torch.half, IMAGE_SCALE),
        ("ConcatRows_BalancedQuantize", 3, 64, torch.half, IMAGE_SCALE),
        ("ConcatRows_TokenGroupQuantize", 3, 3600, torch.half, {}),
        ("GatherRows_BalancedQuantize", 3, 1, torch.float, IMAGE_SCALE),
        ("GatherRows_TokenGroupQuantize", 4, 36, torch.half, {}),
        ("GatherRows_ChannelQuantize", 2, 100, torch.half, {}),
        ("GatherRows_TokenGroupQuantize", 2, 16, torch.float, {}),
        ("Norm_GatherRows_BalancedQuantize_LowBitGemm", 1, 128, torch.half, {}),
        ("GatherRows_ChannelQuantize_LowBitGemm", 4, 16, torch.half, {}),
    ],
)
def test_row_map_matches_the_reference(kernels, copy_to_device, name, segment_count, segment_size, dtype, options):
    fused_op, operands, attributes = generate_case(name, segment_count, segment_size, dtype, options)
    device_operands = list(map(copy_to_device, operands))
    for tactic in list(kernels.list_tactics(fused_op, device_operands, attributes))[:4]:
        actual = kernels.run_fused_op(fused_op, device_operands, attributes, tactic)
        assert_matches_reference(fused_op, operands, attributes, actual)


def test_scalar_segments_leave_the_fast_path(kernels, copy_to_device):
    """64 FP16 channels would take the fast path, which loads whole vectors."""
    fused_op, operands, attributes = generate_case("GatherRows_TokenGroupQuantize_LowBitGemm", 4, 16, torch.half, {})
    operands[:2] = operands[0].view(2, -1, 1), torch.randint(100, (9, 64), dtype=torch.int32)
    attributes |= {"segments": 64, "segment_size": 1}
    actual = kernels.run_fused_op(fused_op, list(map(copy_to_device, operands)), attributes)
    assert_matches_reference(fused_op, operands, attributes, actual)


@pytest.mark.parametrize("plane_indices", [[0, 1, 2], [2, -1, 0]])
def test_channels_first_image_matches_the_reference(kernels, copy_to_device, plane_indices):
    fused_op, operands, attributes = generate_case("GatherRows_BalancedQuantize", 3, 1, torch.float, {})
    row_map = torch.tensor([plane_indices], dtype=torch.int32)
    operands[:2] = torch.randn(2, 3 * 150, 1), (150 * row_map).clamp(min=-1)
    attributes |= {"grid": [10, 15], "period_stride": 1}
    actual = kernels.run_fused_op(fused_op, list(map(copy_to_device, operands)), attributes)
    assert_matches_reference(fused_op, operands, attributes, actual)


def test_entries_outside_the_source_select_zeros(kernels, copy_to_device):
    x = torch.arange(1, 33).half().view(2, 2, 8)
    row_map = torch.tensor([[1], [2], [ROW_MAP_SOURCE_STRIDE], [2**31 - 1], [-(2**31)]], dtype=torch.int32)
    attributes = {"grid": [1, 5], "segments": 1, "segment_size": 8, "period_stride": 0}
    actual = kernels.run_fused_op(FusedOp.from_op_type("GatherRows"), [*map(copy_to_device, (x, row_map))], attributes)
    assert torch.equal(actual[:, 0].cpu(), torch.cat([x[:, 1:], x.new_zeros(2, 4, 8)], 1))
