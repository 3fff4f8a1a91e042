"""Tests of packed codes: the layout, the pass, the function bodies, the comparator and the native lowering."""

import operator
import random
from collections import Counter
from dataclasses import asdict

import onnx
import onnxruntime
import pytest
import torch

from camoquant._utils.errors import ArtifactError
from camoquant.backends.tensorrt.integer_matmul import lower_to_integer_matmuls
from camoquant.compiler.cost_model import count_activation_bytes
from camoquant.compiler.onnx.conversion import convert_to_onnx
from camoquant.compiler.passes.packed_codes import pack_codes as pack_codes_pass
from camoquant.ir.example_inputs import create_random_inputs
from camoquant.ir.ops.balanced import BalancedQuantizer
from camoquant.ir.ops.packed_codes import pack_codes, unpack_codes
from camoquant.ir.ops.token_groups import TokenGroupQuantizer
from camoquant.ir.passes.graph_pass import PassManager
from camoquant.ir.schemas.validation import find_violation
from camoquant.serialization.attributes import CustomNode, validate_custom_node
from camoquant.serialization.onnx_file import DOMAIN, list_custom_nodes
from camoquant.serialization.onnx_validation import validate_graph
from support.cases import assert_matches_reference, generate_matmul_operands
from support.graph_builder import GraphBuilder
from support.packed_cases import generate_packed_case, generate_packed_codes
from support.single_node_model import build_single_node_model, run_onnx_session

aten = torch.ops.aten


def add_layer(builder, source, quantizer, output_channel_count, reader_count=1, has_reshape=False):
    """Append `quantizer`, a dataclass of attributes, and the sum of `reader_count` GEMMs that read its codes."""
    k = quantizer.channels
    tables = [torch.rand(2, k) + 0.5] if isinstance(quantizer, BalancedQuantizer) else []
    op_type = "BalancedQuantize" if tables else "TokenGroupQuantize"
    node = builder.add_fused_op(op_type, source, *tables, **asdict(quantizer))
    codes, row_scale = (builder.add_call(operator.getitem, node, index) for index in range(2))
    result = None
    for index in range(reader_count):
        (_, _, *constants), _ = generate_matmul_operands((1,), k, output_channel_count, 4)
        operand = builder.add_reshape(codes, -1, 3, k) if has_reshape and index else codes
        gemm = builder.add_fused_op("LowBitGemm", operand, row_scale, *constants, channels=k)
        result = builder.add_call(aten.add.Tensor, result, gemm) if result else gemm
    return result


def build_graph(*quantizers, **options):
    builder = GraphBuilder(3, quantizers[0].channels)
    result = builder.input_node
    for quantizer, channel_count in zip(quantizers, [*(item.channels for item in quantizers[1:]), 8], strict=True):
        result = add_layer(builder, result, quantizer, channel_count, **options)
    return builder.finish_graph(result)


def apply_packing(graph):
    packed_graph = graph.copy()
    PassManager([pack_codes_pass]).run(packed_graph)
    return packed_graph


def list_packings(graph):
    return [node.kwargs["packing"] for node in graph.nodes if "packing" in node.kwargs]


@pytest.mark.parametrize("packing", [1, 2, 3])
@pytest.mark.parametrize(("channel_count", "bit_width"), [(32, 2), (96, 4), (544, 3)])
def test_definition_has_the_documented_layout(packing, channel_count, bit_width):
    rows, codes = generate_packed_codes((2, 3), channel_count, packing, bit_width)
    multipliers = rows[..., channel_count // 2 : channel_count // 32 * 17].float()
    assert torch.equal(unpack_codes(rows, channel_count, packing), codes)
    assert torch.equal(pack_codes(codes, multipliers, packing), rows)


@pytest.mark.parametrize("seed", range(24))
def test_pass_packs_exactly_the_eligible_codes_and_keeps_the_output(seed):
    generator = random.Random(seed)
    k, bits = generator.choice([32, 64, 80, 96, 512, 512]), generator.choice([2, 3, 4, 4, 5])
    is_unsigned, group_size = generator.choice([0, 1]), generator.choice([16, 32, 32, 32])
    if seed % 2:
        quantizer, packing = BalancedQuantizer(k, bits, 1, is_unsigned, seed // 2 % 2, 0.875), 1 if is_unsigned else 3
    else:
        quantizer, packing = TokenGroupQuantizer(k, bits, group_size, 8, seed // 2 % 2), 2 * (group_size == 32)
    packing *= bits <= 4 and k in (64, 96, 512)
    graph = build_graph(quantizer, reader_count=2)
    packed_graph, inputs = apply_packing(graph), create_random_inputs(graph.signature, 2)
    assert list_packings(packed_graph) == [packing] * 3
    assert torch.equal(packed_graph.run(*inputs), graph.run(*inputs))
    saved_byte_count = count_activation_bytes(graph, "fp16") - count_activation_bytes(packed_graph, "fp16")
    assert saved_byte_count == (3 * 3 * {64: 16, 96: 32, 512: 240}[k] if packing else 0)


@pytest.mark.parametrize(("output_channel_count", "expected_packing"), [(384, 2), (385, 0)])
def test_codes_of_a_wide_gemm_are_not_packed(output_channel_count, expected_packing):
    builder = GraphBuilder(3, 64)
    result = add_layer(builder, builder.input_node, TokenGroupQuantizer(64, 4, 32, 18), output_channel_count)
    assert list_packings(apply_packing(builder.finish_graph(result))) == [expected_packing] * 2


def test_codes_that_a_standard_node_reads_are_not_packed():
    graph = build_graph(TokenGroupQuantizer(64, 4, 32, 18), reader_count=2, has_reshape=True)
    assert list_packings(apply_packing(graph)) == [0, 0, 0]


@pytest.mark.parametrize(
    ("op_type", "changes", "expected"),
    [
        ("BalancedQuantize", {"bits": 5}, "requires bits=5 to be at most 4"),
        ("BalancedQuantize", {"packing": 1, "is_unsigned": 0}, "packing=1 must be 0 or 3 for is_unsigned=0"),
        ("TokenGroupQuantize", {"packing": 3}, "packing=3 must be 0 or 2"),
        ("TokenGroupQuantize", {"group": 16}, "requires group=16 to be 32"),
        ("LowBitGemm", {"channels": 80}, "requires channels=80 to be a multiple of 32"),
    ],
)
def test_schema_rejects_codes_that_do_not_fit(op_type, changes, expected):
    fused_op, _, attributes = generate_packed_case(op_type)
    assert expected in find_violation(fused_op, attributes | changes, {})


def test_static_output_quantizer_does_not_inherit_the_packing_of_its_input():
    attributes = {"channels": 64, "packing": 2, "output_channels": 96}
    quantizer = CustomNode("fc1", "LowBitGemm_Relu_OutputChannelQuantize", attributes, [])
    reader = CustomNode("fc2", "LowBitGemm", {"channels": 96}, [None] * 6, quantizer=quantizer)
    validate_custom_node("model.onnx", reader)
    with pytest.raises(ArtifactError, match="has packing=2, but expected the packing=0"):
        validate_custom_node("model.onnx", reader._replace(attributes={"channels": 96, "packing": 2}))


@pytest.mark.parametrize(("byte_index", "mask"), [(5, 0x01), (20, 0x10), (33, 0x01)], ids=["low", "high", "multiplier"])
def test_comparator_rejects_one_incorrect_nibble_or_multiplier(byte_index, mask):
    fused_op, operands, attributes = generate_packed_case("BalancedQuantize")
    codes, row_scale = fused_op(*operands, **attributes)
    codes[0, 0, 0, byte_index] ^= mask
    with pytest.raises(AssertionError, match="not rounding ties"):
        assert_matches_reference(fused_op, operands, attributes, (codes, row_scale))


@pytest.mark.parametrize(
    ("op_type", "seed"),
    [
        ("Norm_BalancedQuantize", 1),
        ("LowBitGemm_Add", 2),
        ("LowBitConv_OutputBalancedQuantize", 0),
        ("TokenGroupQuantize_LowBitGemm_Relu_OutputTokenGroupQuantize", 1),
    ],
)
def test_function_body_matches_the_reference(op_type, seed):
    case = generate_packed_case(op_type, seed)
    model, feed = build_single_node_model(*case)
    assert_matches_reference(*case, run_onnx_session(onnxruntime.InferenceSession(model), feed))


@pytest.fixture(scope="module")
def exported_models():
    """Return one graph as an ONNX model without packing and with it. Only some nodes of each op type are packed."""
    shapes = [(96, 4, 32), (19, 4, 32), (64, 3, 32), (3, 8, 8), (160, 4, 256)]
    graph = build_graph(
        *(TokenGroupQuantizer(k, bits, group_size, 1 + 9 * (bits < 8)) for k, bits, group_size in shapes)
    )
    return [convert_to_onnx(item, "fp32") for item in (graph, apply_packing(graph))]


def run_model(model):
    image = torch.randn(2, 3, 96, generator=torch.Generator().manual_seed(0))
    return run_onnx_session(onnxruntime.InferenceSession(model.SerializeToString()), {"image": image.numpy()})


@pytest.mark.slow
def test_one_function_serves_packed_and_unpacked_nodes(exported_models):
    plain_model, packed_model = exported_models
    onnx.checker.check_model(packed_model, full_check=True)
    validate_graph("model.onnx", packed_model.graph, DOMAIN)
    assert torch.equal(run_model(packed_model), run_model(plain_model))


@pytest.mark.slow
def test_native_lowering_removes_the_packing(exported_models):
    plain_model, packed_model = map(lower_to_integer_matmuls, exported_models)
    plain_counts, packed_counts = (
        Counter(node.op_type for node in model.graph.node) for model in (plain_model, packed_model)
    )
    assert set(packed_counts - plain_counts) <= {"Cast", "Concat", "Constant", "Identity", "Reshape", "Shape", "Slice"}
    assert torch.equal(run_model(packed_model), run_model(plain_model))


@pytest.mark.slow
def test_file_with_another_packing_than_its_quantizer_is_rejected(exported_models):
    model = onnx.ModelProto()
    model.CopyFrom(exported_models[1])
    next(attribute for attribute in list_custom_nodes(model)[1].attribute if attribute.name == "packing").i = 3
    with pytest.raises(ArtifactError, match="has packing=3, but expected the packing=2 of its quantizer"):
        validate_graph("model.onnx", model.graph, DOMAIN)
