"""Tests of the GEMM that is fused with a depthwise convolution, against the reference and the unfused kernels."""

import pytest
import torch
from torch.utils import _pytree as pytree

from camoquant.backends.torch.kernels import KernelCall, ParallelForFunction, ThreadPoolDescriptor
from camoquant.ir.ops.fused_op import FusedOp
from camoquant.ir.schemas.operators.output_quantizers import OutputOpSchema, remove_output_prefix
from support.cases import assert_matches_reference
from support.fused_op_cases import generate_fused_op_case
from support.kernel_bindings import CheckedCpuBindings

MLP = "Norm_BalancedQuantize_LowBitGemm_Depthwise_Gelu_OutputBalancedQuantize"
GATED_MLP = "Norm_TokenGroupQuantize_LowBitGemm_Depthwise_GeluGate_OutputTokenGroupQuantize"
PROJECTION = "Norm_BalancedQuantize_LowBitGemm_Depthwise"
INVERTED_RESIDUAL = "BalancedQuantize_LowBitGemm_Activation_Depthwise_Activation_OutputBalancedQuantize"
FLAT_TILE, FLAT_TILE_LARGE_BLOCK, SQUARE_TILE, SQUARE_TILE_LARGE_BLOCK, TWO_KERNELS, LAST_TACTIC = 1, 2, 3, 4, 5, 58


def generate_case(op_type, feature_map_shape, k, n, bit_width=4):
    return generate_fused_op_case(
        op_type,
        feature_map_shape=feature_map_shape,
        channel_count=k,
        output_channel_count=n,
        bit_width=bit_width,
        token_group_options={},
    )


def run_unfused_kernels(kernels, fused_op, operands, attributes):
    """Run the GEMM and the depthwise convolution of `fused_op` as two nodes."""
    gemm, filter_ops = FusedOp(fused_op.ops[: fused_op.rounding_index]), fused_op.ops[fused_op.rounding_index :]
    operand_count = len(gemm.operands)
    hidden = kernels.run_fused_op(
        gemm, operands[:operand_count], {name: attributes[name] for name in gemm.attribute_names}
    )
    depthwise = FusedOp(tuple(op.base if isinstance(op, OutputOpSchema) else op for op in filter_ops))
    filter_attributes = remove_output_prefix({name: attributes[name] for name in FusedOp(filter_ops).attribute_names})
    return kernels.run_fused_op(depthwise, [hidden, *operands[operand_count:]], filter_attributes)


@pytest.mark.parametrize(
    ("op_type", "feature_map_shape", "k", "n", "bit_width", "tactics"),
    [
        (MLP, (1, 7, 7), 96, 160, 4, [SQUARE_TILE]),
        (GATED_MLP, (2, 3, 2), 32, 160, 3, [FLAT_TILE]),
        (PROJECTION, (1, 2, 7), 64, 32, 8, [SQUARE_TILE, TWO_KERNELS]),
        (INVERTED_RESIDUAL, (1, 3, 3), 32, 64, 2, [FLAT_TILE, LAST_TACTIC]),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (GATED_MLP, (2, 7, 7), 160, 288, 4, [FLAT_TILE, SQUARE_TILE_LARGE_BLOCK]),
                (GATED_MLP, (1, 2, 2), 512, 2048, 8, [SQUARE_TILE]),
                (MLP, (1, 5, 6), 320, 1280, 4, [FLAT_TILE_LARGE_BLOCK, SQUARE_TILE]),
                (PROJECTION, (2, 6, 6), 128, 384, 4, [0, SQUARE_TILE]),
                (MLP, (1, 2, 2), 32, 2080, 4, [SQUARE_TILE]),
                (MLP, (1, 3, 3), 224, 64, 4, [SQUARE_TILE]),
            ]
        ),
    ],
)
def test_tactics_match_the_reference_and_the_unfused_kernels(
    kernels, copy_to_device, op_type, feature_map_shape, k, n, bit_width, tactics
):
    fused_op, operands, attributes = generate_case(op_type, feature_map_shape, k, n, bit_width)
    device_operands = list(map(copy_to_device, operands))
    expected, *_ = pytree.tree_leaves(run_unfused_kernels(kernels, fused_op, device_operands, attributes))
    for tactic in [0, 7] if isinstance(kernels, CheckedCpuBindings) else tactics:
        result = kernels.run_fused_op(fused_op, device_operands, attributes, tactic)
        assert_matches_reference(fused_op, operands, attributes, result)
        # A tactic changes only the order of float sums, which can flip a rounding tie.
        assert (pytree.tree_leaves(result)[0] == expected).float().mean() > 0.99, tactic


@ParallelForFunction
def run_tasks_in_triples(_user_data, task, closure, task_count):
    """Call `task` for runs of 3 ascending indices, and for the runs in descending order."""
    for index in sorted(range(task_count), key=lambda index: -(index // 3)):
        task(closure, index)


@pytest.mark.parametrize("op_type", [GATED_MLP, PROJECTION])
@pytest.mark.parametrize("height", [2, 9])
def test_cpu_bands_that_reuse_a_halo_give_identical_results(kernels, copy_to_device, op_type, height):
    if not isinstance(kernels, CheckedCpuBindings):
        pytest.skip("Only the CPU kernel has bands")
    fused_op, operands, attributes = generate_case(op_type, (2, height, 5), 32, 64)
    operands = list(map(copy_to_device, operands))
    thread_pool = ThreadPoolDescriptor(run_tasks_in_triples, None, 2**12)
    actual = KernelCall(kernels, fused_op, operands, attributes).enqueue_kernels(thread_pool=thread_pool)
    torch.testing.assert_close(actual, run_unfused_kernels(kernels, fused_op, operands, attributes), rtol=0, atol=0)


def test_overflow_reaches_exactly_the_neighboring_pixels(kernels, copy_to_device):
    fused_op, operands, attributes = generate_case(MLP, (1, 3, 8), 32, 64)
    operands[0][0, 0, 6, 3] = torch.inf
    _, scales = kernels.run_fused_op(fused_op, list(map(copy_to_device, operands)), attributes)
    expected = torch.zeros(3, 8, dtype=torch.bool)
    expected[:2, 5:] = True
    assert torch.equal(~scales.cpu().isfinite().view(3, 8), expected)
