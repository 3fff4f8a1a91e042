"""Tests of the depthwise, pooling, resizing and GroupNorm kernels on many geometries and on non-finite values."""

import pytest
import torch
from torch.nn import functional

from support.cases import assert_matches_reference
from support.spatial_cases import SPATIAL_CASES, generate_spatial_case


@pytest.mark.parametrize("case_name", SPATIAL_CASES)
def test_geometry_matches_the_reference(kernels, copy_to_device, case_name):
    fused_op, operands, attributes = generate_spatial_case(case_name)
    device_operands = list(map(copy_to_device, operands))
    tactics = list(kernels.list_tactics(fused_op, device_operands, attributes))
    for tactic in {0, tactics[len(tactics) // 2]}:
        actual = kernels.run_fused_op(fused_op, device_operands, attributes, tactic)
        assert_matches_reference(fused_op, operands, attributes, actual)


@pytest.mark.parametrize(
    "case_name", ["strided maximum", "maximum of a large window", "dilated filter", "groups across tiles"]
)
def test_nan_reaches_exactly_the_outputs_that_read_it(kernels, copy_to_device, case_name):
    fused_op, operands, attributes = generate_spatial_case(case_name)
    operands[0][0, 3, 4, 5] = torch.nan
    actual = kernels.run_fused_op(fused_op, list(map(copy_to_device, operands)), attributes).cpu().isnan()
    assert actual.any() and torch.equal(actual, fused_op(*operands, **attributes).isnan())


def test_maximum_keeps_infinities(kernels, copy_to_device):
    fused_op, [x], attributes = generate_spatial_case("strided maximum")
    x[0, :4], x[1, 2, 2] = -torch.inf, torch.inf
    actual = kernels.run_fused_op(fused_op, [copy_to_device(x)], attributes).cpu()
    assert torch.equal(actual, fused_op(x, **attributes))


def test_group_norm_is_accurate_for_a_large_mean(kernels, copy_to_device):
    fused_op, [x, table], attributes = generate_spatial_case("one group")
    x = (2000 + torch.randn(x.shape)).half()
    expected = functional.group_norm(x.double().movedim(3, 1).contiguous(), 1, *table.double()).movedim(1, 3)
    actual = kernels.run_fused_op(fused_op, [copy_to_device(x), copy_to_device(table)], attributes).cpu()
    torch.testing.assert_close(actual.double(), expected, rtol=1e-3, atol=1e-3)
