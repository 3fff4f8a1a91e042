"""Tests of a network with gates, squeeze-and-excitation and parametric activations, from calibration to parity."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional

import camoquant
from camoquant.compiler.cost_model import find_compute_nodes
from camoquant.serialization.onnx_file import list_custom_nodes, load_onnx


class GatedNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.conv, self.head = (nn.Conv2d(*shape, 3, padding=1) for shape in ((3, 32), (32, 32), (32, 1)))
        self.depthwise = nn.Conv2d(32, 32, 3, padding=1, groups=32)
        self.excitation = nn.Conv2d(32, 32, 1)
        self.expansion, self.projection = nn.Linear(32, 64), nn.Linear(32, 32)
        self.layer_scale = nn.Parameter(torch.full((32,), 1e-6))
        self.prelu = nn.PReLU(32)
        self.prelu.weight.data.uniform_(-0.5, 0.5)

    def forward(self, image):
        features = self.prelu(self.stem(image))
        features = functional.hardswish(self.depthwise(features))
        scale = functional.hardsigmoid(self.excitation(functional.adaptive_avg_pool2d(features, 1)))
        features = features + functional.silu(self.conv(features * scale))
        tokens = features.flatten(2).transpose(1, 2)
        gate, values = self.expansion(tokens).chunk(2, -1)
        tokens = tokens + self.layer_scale * self.projection(functional.gelu(gate) * values)
        return 10 * self.head(tokens.transpose(1, 2).unflatten(2, image.shape[2:]))


@pytest.fixture(scope="module")
def exported_files(synthetic_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("gated")
    torch.manual_seed(0)
    options = {"size": 16, "method": "tdq", "bits": "w8a8", "images": 2, "rounding": "nearest"}
    camoquant.quantize(GatedNetwork(), synthetic_dataset, directory, **options)
    return directory, camoquant.export(directory, directory / "model.onnx").path


def test_no_standard_pointwise_node_remains(exported_files):
    model = load_onnx(exported_files[1]).model
    op_counts = Counter(node.op_type for node in list_custom_nodes(model))
    assert op_counts["Pointwise2_TokenGroupQuantize"] == 2 and op_counts["Pointwise4"] == 1
    assert op_counts["LowBitConv_Activation_Add"] == op_counts["Depthwise_Activation"] == 1
    op_types = {node.op_type for node, _ in find_compute_nodes(model)}
    assert not op_types & {"Add", "Mul", "PRelu", "Sigmoid", "HardSigmoid", "Gelu"}


@pytest.mark.parametrize("kernels", [None, pytest.param("bodies", marks=pytest.mark.slow)])
def test_file_passes_validation(exported_files, synthetic_dataset, kernels):
    report = camoquant.validate(*exported_files, synthetic_dataset, kernels=kernels)
    assert report.passed, str(report)


@pytest.mark.slow
def test_native_engine_builds_from_the_bodies(exported_files, tensorrt_builder, tmp_path):
    assert camoquant.build(exported_files[1], tmp_path / "model.engine", mode="native").mode == "native"
