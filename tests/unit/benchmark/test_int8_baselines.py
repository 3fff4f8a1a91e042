"""Tests that the INT8 baselines are the models that ONNX Runtime's unmodified quantizers write."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from camoquant.benchmark.int8_baselines import quantize_dynamic_int8, quantize_static_int8

MODEL_TEXT = """
<ir_version: 10, opset_import: ["" : 20]>
network (float[batch, 3, 4, 4] image) => (float[batch, 3, 4, 4] scores, float[batch, 3, 4, 4] projection) {
    features = Conv(image, filter, bias)
    activated = Relu(features)
    projection = MatMul(activated, weight)
    skip = Add(projection, activated)
    refined = Conv(skip, filter)
    scores = MatMul(refined, refined)
}
"""


@pytest.fixture
def source_path(tmp_path):
    """The float model's file. The last output channel of each weight is zero."""
    generator, model = np.random.default_rng(0), onnx.parser.parse_model(MODEL_TEXT)
    for name, shape in {"filter": (3, 3, 1, 1), "bias": (3,), "weight": (4, 4)}.items():
        values = generator.standard_normal(shape, np.float32)
        (values.T if name == "weight" else values)[-1] = 0
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, path := tmp_path / "float.onnx")
    return path


def test_dynamic_int8_model_equals_that_of_onnx_runtime(source_path, tmp_path):
    quantize_dynamic_int8(source_path, tmp_path / "actual.onnx", [])
    quantization.quantize_dynamic(
        source_path, tmp_path / "expected.onnx", op_types_to_quantize=["MatMul"], per_channel=True
    )
    assert onnx.load(tmp_path / "actual.onnx") == onnx.load(tmp_path / "expected.onnx")


def test_static_int8_model_equals_that_of_onnx_runtime(source_path, tmp_path):
    generator = np.random.default_rng(1)
    batches = [{"image": generator.standard_normal((2, 3, 4, 4), np.float32)} for _ in range(3)]
    quantize_static_int8(source_path, tmp_path / "actual.onnx", batches)
    quantization.quantize_static(
        source_path,
        tmp_path / "expected.onnx",
        SimpleNamespace(get_next=iter([*batches, None]).__next__),
        op_types_to_quantize=["MatMul", "Gemm", "Conv"],
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    assert onnx.load(tmp_path / "actual.onnx") == onnx.load(tmp_path / "expected.onnx")
