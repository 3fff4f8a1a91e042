"""Tests of the fused kernels against their PyTorch references: tactics, size limits, overflow and CUDA graphs."""

import pytest
import torch
from torch.utils import _pytree as pytree

from support.cases import assert_matches_reference
from support.fused_op_cases import generate_fused_op_case, get_supported_dtypes
from support.fused_op_parameters import list_fused_op_parameters

REPRESENTATIVE_FUSED_OPS = [
    "Norm_Patches_TokenGroupQuantize",
    "Norm_TokenGroupQuantize",
    "Norm_Patches_BalancedQuantize",
    "Norm_DctBandQuantize",
    "Depthwise",
    "Bilinear",
    "Norm",
    "Depthwise_GeluGate_TokenGroupQuantize",
    "Depthwise_Gelu_ChannelQuantize",
    "Depthwise_Gelu_BalancedQuantize",
    "DepthwiseConv_Norm_BalancedQuantize",
    "GroupNorm_Relu",
    "LowBitGemm_Add",
    "LowBitConv_Relu",
    "LowBitBandGemm_Add",
    "Norm_TokenGroupQuantize_LowBitGemm_Gelu",
    "Norm_BalancedQuantize_LowBitGemm",
    "ChannelQuantize_LowBitGemm_Add",
    "TokenAttention",
    "BiasedTokenAttention",
    "MaskedChannelAttention",
]


def assert_kernel_matches_reference(kernels, copy_to_device, fused_op, operands, attributes, tactics=(0,)):
    """Compare the kernel of `fused_op` with its reference for each of `tactics`, or for all tactics if None."""
    device_operands = [copy_to_device(operand) for operand in operands]
    for tactic in tactics or kernels.list_tactics(fused_op, device_operands, attributes):
        assert_matches_reference(
            fused_op, operands, attributes, kernels.run_fused_op(fused_op, device_operands, attributes, tactic)
        )


@pytest.mark.parametrize("name", list_fused_op_parameters())
def test_every_fused_op_matches_the_reference(kernels, copy_to_device, is_cuda, name):
    for seed in range(6 if is_cuda else 1):
        for index, dtype in enumerate(get_supported_dtypes(name)):
            assert_kernel_matches_reference(
                kernels, copy_to_device, *generate_fused_op_case(name, dtype, 2 * seed + index)
            )


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow) if name == "Norm_DctBandQuantize" else name
        for name in REPRESENTATIVE_FUSED_OPS
    ],
)
def test_every_tactic_matches_the_reference(kernels, copy_to_device, is_cuda, name):
    for seed in range(20, 24 if is_cuda else 21):
        assert_kernel_matches_reference(kernels, copy_to_device, *generate_fused_op_case(name, seed=seed), tactics=None)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("Norm_TokenGroupQuantize", {"channel_count": 1280}),
        ("Norm_Patches_BalancedQuantize", {"feature_map_shape": (1, 4, 4), "channel_count": 1280}),
        ("Depthwise_Gelu_BalancedQuantize", {"feature_map_shape": (1, 2, 3), "channel_count": 6144}),
        pytest.param("Norm_DctBandQuantize", {"channel_count": 1280}, marks=pytest.mark.slow),
        ("Norm_Patches_TokenGroupQuantize", {"feature_map_shape": (1, 4, 4), "channel_count": 1280}),
        ("Depthwise_GeluGate_TokenGroupQuantize", {"feature_map_shape": (1, 3, 2), "channel_count": 3072}),
        ("Depthwise_Gelu_TokenGroupQuantize", {"feature_map_shape": (1, 2, 3), "channel_count": 6144}),
        (
            "Norm_TokenGroupQuantize_LowBitGemm",
            {"feature_map_shape": (1, 1, 3), "channel_count": 1280, "output_channel_count": 1400, "bit_width": 8},
        ),
    ],
)
def test_maximum_fusable_channel_count_matches_the_reference(kernels, copy_to_device, name, sizes):
    assert_kernel_matches_reference(
        kernels, copy_to_device, *generate_fused_op_case(name, token_group_options={}, **sizes)
    )


@pytest.mark.parametrize(
    "name",
    ["Norm_TokenGroupQuantize_LowBitGemm", "Depthwise_Gelu_TokenGroupQuantize", "BalancedQuantize", "TokenAttention"],
)
def test_overflow_propagates_to_the_output(kernels, copy_to_device, name):
    fused_op, operands, attributes = generate_fused_op_case(name, token_group_options={})
    operands[0].view(-1)[3] = torch.inf
    assert (
        not pytree.tree_leaves(kernels.run_fused_op(fused_op, list(map(copy_to_device, operands)), attributes))[-1]
        .isfinite()
        .all()
    )


@pytest.mark.parametrize("quantizer", ["TokenGroupQuantize", "BalancedQuantize"])
@pytest.mark.parametrize("seed", range(4))
def test_overflow_propagates_through_relu(kernels, copy_to_device, quantizer, seed):
    fused_op, operands, attributes = generate_fused_op_case(
        f"{quantizer}_LowBitGemm_Relu", seed=seed, output_channel_count=8, token_group_options={}
    )
    operands[0].view(-1)[3] = torch.inf
    assert kernels.run_fused_op(fused_op, list(map(copy_to_device, operands)), attributes)[0, 0, 0].isnan().all()


@pytest.mark.parametrize("name", REPRESENTATIVE_FUSED_OPS)
def test_cuda_graph_replay_matches_a_direct_launch(kernels, is_cuda, name):
    if not is_cuda:
        pytest.skip("CUDA graphs need a GPU")
    fused_op, operands, attributes = generate_fused_op_case(name)
    operands = [operand.cuda() for operand in operands]
    cuda_graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(cuda_graph):
        replay_output = kernels.run_fused_op(fused_op, operands, attributes)
    operands[0].copy_(operands[0].flip(0))
    cuda_graph.replay()
    torch.testing.assert_close(replay_output, kernels.run_fused_op(fused_op, operands, attributes), rtol=0, atol=0)
