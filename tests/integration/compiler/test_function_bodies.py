"""Tests of each ONNX function body, as a single node in stock ONNX Runtime, against its PyTorch reference."""

from dataclasses import asdict

import onnxruntime
import pytest
import torch

from camoquant.ir.ops import (
    BALANCED_QUANTIZE,
    CHANNEL_QUANTIZE,
    DCT_BAND_QUANTIZE,
    LOW_BIT_BAND_GEMM,
    LOW_BIT_CONV,
    LOW_BIT_GEMM,
    TOKEN_GROUP_QUANTIZE,
)
from support.cases import (
    BAND_CASES,
    CHANNEL_INPUT_SHAPES,
    CONV_CASES,
    assert_matches_reference,
    generate_balanced_case,
    generate_band_case,
    generate_edge_case_activations,
    generate_matmul_operands,
    generate_quantization_table,
    generate_token_group_quantizer,
)
from support.fused_op_cases import generate_fused_op_case, get_supported_dtypes
from support.fused_op_parameters import list_fused_op_parameters
from support.single_node_model import build_single_node_model, run_onnx_session


def assert_body_matches_reference(operator, inputs, attributes):
    """Run the function body of `operator` on `inputs` with `attributes` and compare it with the reference."""
    model, feed = build_single_node_model(operator, inputs, attributes)
    assert_matches_reference(operator, inputs, attributes, run_onnx_session(onnxruntime.InferenceSession(model), feed))


@pytest.mark.parametrize("seed", range(42))
def test_token_group_quantize_body_matches_the_reference(seed):
    quantizer = generate_token_group_quantizer(seed)
    token_shape = [(57,), (3, 19), (2, 5, 7)][seed // 3 % 3]
    x = generate_edge_case_activations(*token_shape, quantizer.channels).to(
        torch.float16 if seed % 5 == 0 else torch.float32
    )
    assert_body_matches_reference(TOKEN_GROUP_QUANTIZE, [x], asdict(quantizer))


@pytest.mark.parametrize("seed", range(32))
def test_balanced_quantize_body_matches_the_reference(seed):
    assert_body_matches_reference(BALANCED_QUANTIZE, *generate_balanced_case(seed))


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("case", [None, *CONV_CASES])
def test_gemm_and_conv_bodies_match_the_reference(case, bits):
    input_shape, channel_count, output_channel_count, geometry = CONV_CASES.get(case, ((3, 7), 330, 37, {}))
    dtype = torch.float16 if bits == 3 else torch.float32
    tap_count = torch.Size(geometry.get("kernel_shape", [])).numel()
    operands, _ = generate_matmul_operands(input_shape, channel_count, output_channel_count, bits, tap_count, dtype)
    assert_body_matches_reference(
        LOW_BIT_CONV if case else LOW_BIT_GEMM,
        operands,
        {"channels": channel_count, "spacing": 1 + (bits < 4), **geometry},
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("shape", CHANNEL_INPUT_SHAPES)
def test_channel_quantize_body_matches_the_reference(shape, dtype):
    operands = generate_edge_case_activations(*shape).to(dtype), generate_quantization_table(shape[-1], [1, 2, 3, 5, 7])
    assert_body_matches_reference(CHANNEL_QUANTIZE, operands, {"channels": shape[-1]})


@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 2), (torch.float16, 3)])
@pytest.mark.parametrize("case", BAND_CASES)
def test_band_quantize_and_gemm_bodies_match_the_reference(case, dtype, bits):
    quantize_operands, gemm_operands, attributes = generate_band_case(case, dtype, bits)
    assert_body_matches_reference(DCT_BAND_QUANTIZE, quantize_operands, attributes)
    assert_body_matches_reference(LOW_BIT_BAND_GEMM, gemm_operands, attributes)


@pytest.mark.parametrize("name", list_fused_op_parameters())
def test_every_fused_op_body_matches_the_reference(name):
    assert_body_matches_reference(*generate_fused_op_case(name, get_supported_dtypes(name)[-1], seed=5))
