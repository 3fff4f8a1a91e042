"""Tests of the ChannelQuantize, DctBandQuantize and LowBitBandGemm kernels against their PyTorch references."""

import re

import pytest
import torch

from camoquant.ir.ops import CHANNEL_QUANTIZE, DCT_BAND_QUANTIZE, LOW_BIT_BAND_GEMM
from camoquant.ir.ops.fused_op import FusedOp
from camoquant.ir.schemas.operators.output_quantizers import remove_output_prefix
from support.cases import (
    BAND_CASES,
    CHANNEL_INPUT_SHAPES,
    assert_matches_reference,
    generate_band_case,
    generate_edge_case_activations,
    generate_quantization_table,
)
from support.fused_op_cases import generate_fused_op_case

parametrize_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])


@parametrize_dtype
@pytest.mark.parametrize("shape", CHANNEL_INPUT_SHAPES, ids=lambda shape: f"channels{shape[-1]}")
def test_channel_quantize_is_bit_exact(run_kernel, shape, dtype):
    operands = generate_edge_case_activations(*shape).to(dtype), generate_quantization_table(shape[-1], [1, 2, 3, 5, 7])
    outputs = run_kernel(CHANNEL_QUANTIZE, operands, {"channels": shape[-1]})
    for actual, expected in zip(outputs, CHANNEL_QUANTIZE(*operands, channels=shape[-1]), strict=True):
        assert torch.equal(actual.cpu(), expected)


@parametrize_dtype
@pytest.mark.parametrize("case", BAND_CASES)
def test_dct_band_quantize_matches_the_reference(run_kernel, case, dtype):
    operands, _, attributes = generate_band_case(case, dtype)
    assert_matches_reference(
        DCT_BAND_QUANTIZE, operands, attributes, run_kernel(DCT_BAND_QUANTIZE, operands, attributes)
    )


@parametrize_dtype
@pytest.mark.parametrize("bits", [2, 3, 4])
@pytest.mark.parametrize("case", BAND_CASES)
def test_band_gemm_matches_the_reference(run_kernel, case, bits, dtype):
    _, operands, attributes = generate_band_case(case, dtype, bits)
    assert_matches_reference(
        LOW_BIT_BAND_GEMM, operands, attributes, run_kernel(LOW_BIT_BAND_GEMM, operands, attributes)
    )


@pytest.mark.parametrize("tile", [[7, 3], [17, 1], [1, 1]], ids=["does not divide", "too large", "too few bands"])
def test_invalid_tiles_are_rejected(run_kernel, tile):
    operands = torch.randn(1, 119, 7, 4), torch.ones(2, 4), torch.arange(2).int(), generate_quantization_table(2, [2])
    with pytest.raises((ValueError, RuntimeError), match=re.escape(f"DctBandQuantize: tile={tile} must")):
        run_kernel(DCT_BAND_QUANTIZE, operands, {"channels": 4, "tile": tile})


def generate_tiled_case(op_type, tile, tile_counts=(2, 2, 1), k=40, n=40, dtype=torch.float16):
    """Return a case of `op_type` with `tile`, whose feature map has (batch size, rows, columns) `tile_counts`."""
    shape = tile_counts[0], tile_counts[1] * tile[0], tile_counts[2] * tile[1]
    return generate_fused_op_case(
        op_type, dtype, feature_map_shape=shape, channel_count=k, output_channel_count=n, bit_width=4, tile_size=tile
    )


@pytest.mark.parametrize("extent", range(1, 9))
def test_every_tile_extent_matches_the_reference(run_kernel, extent):
    for op_type in ("DctBandQuantize", "LowBitBandGemm"):
        fused_op, operands, attributes = generate_tiled_case(op_type, [extent, 17 - extent], (1, 1, 1), 8, 8)
        assert_matches_reference(fused_op, operands, attributes, run_kernel(fused_op, operands, attributes))


@pytest.mark.parametrize(
    ("op_type", "tile", "tile_counts", "k"),
    [
        ("Norm_GatherRows_DctBandQuantize", [7, 7], (2, 2, 1), 96),
        ("GatherRows_Norm_DctBandQuantize", [8, 8], (2, 1, 2), 40),
        ("Depthwise_Gelu_DctBandQuantize", [7, 7], (2, 2, 2), 40),
        ("LowBitBandGemm_ScatterRows_Add", [7, 7], (2, 2, 2), 40),
        ("LowBitBandGemm_Gelu_OutputDctBandQuantize", [8, 8], (1, 1, 5), 40),
        # Several ranges of staged tiles on the CPU.
        pytest.param("Depthwise_Relu_DctBandQuantize", [12, 12], (1, 1, 3), 520, marks=pytest.mark.slow),
    ],
)
def test_fused_band_op_matches_the_reference_on_square_tiles(run_kernel, op_type, tile, tile_counts, k):
    fused_op, operands, attributes = generate_tiled_case(op_type, tile, tile_counts, k, 72)
    assert_matches_reference(fused_op, operands, attributes, run_kernel(fused_op, operands, attributes))


def test_band_gemm_falls_back_from_a_shape_that_exceeds_shared_memory(run_kernel):
    # k=400 needs all four stages of the 144 x 32 shape (tactic 2), which leaves too few bytes for the output tables.
    op_type = "LowBitBandGemm_Gelu_OutputDctBandQuantize"
    fused_op, operands, attributes = generate_tiled_case(op_type, [9, 9], (1, 1, 1), k=400, n=40)
    assert_matches_reference(fused_op, operands, attributes, run_kernel(fused_op, operands, attributes, 2))


@parametrize_dtype
@pytest.mark.parametrize(
    ("op_type", "n"),
    [
        ("LowBitBandGemm_Relu_OutputDctBandQuantize", 75),
        ("LowBitConv_Relu_OutputChannelQuantize", 48),
        pytest.param("Norm_ChannelQuantize_LowBitGemm_Relu_OutputChannelQuantize", 48, marks=pytest.mark.slow),
    ],
)
def test_static_output_quantizer_equals_the_separate_node(kernels, copy_to_device, run_kernel, op_type, n, dtype):
    fused_op, operands, attributes = generate_tiled_case(op_type, [7, 7], (2, 1, 1), 32, n, dtype)
    matmul, quantizer = FusedOp(fused_op.ops[:-1]), fused_op.ops[-1]
    operand_count = len(matmul.operands)
    result = run_kernel(matmul, operands[:operand_count], {name: attributes[name] for name in matmul.attribute_names})
    expected = run_kernel(
        FusedOp((quantizer.base,)),
        [result.cpu(), *operands[operand_count:]],
        remove_output_prefix({name: attributes[name] for name in quantizer.attribute_names}),
    )
    for tactic in kernels.list_tactics(fused_op, list(map(copy_to_device, operands)), attributes):
        torch.testing.assert_close(run_kernel(fused_op, operands, attributes, tactic), expected, rtol=0, atol=0)


def test_corrupt_row_destinations_stay_within_the_output(run_kernel):
    fused_op, operands, attributes = generate_tiled_case("LowBitBandGemm_ScatterRows_Add", [2, 3], (1, 2, 1))
    expected = run_kernel(fused_op, operands, attributes)
    table = operands[fused_op.operand_names.index("row_destinations")]
    for invalid_row in (-1, len(table), 2**31 - 1):
        table[(table < 0) | (table >= len(table) - 1)] = invalid_row  # The kernels clamp it to the last row.
        assert torch.equal(run_kernel(fused_op, operands, attributes), expected)
