"""Tests that a file with output quantizers and a patch GEMM validates, and that `validate` finds faults in them."""

import onnx
import pytest
import torch
from torch import nn

import camoquant
from camoquant.compiler.cost_model import find_compute_nodes
from camoquant.serialization.onnx_file import list_custom_nodes
from support.checksums import save_with_checksum
from support.pyramid import use_short_schedule
from support.tiny import Lambda

QUANTIZER_NAMES = {"tdq": "TokenGroupQuantize", "auto": "BalancedQuantize"}


def run_network(module, image):
    tokens = module.stem(image).permute(0, 2, 3, 1)
    tokens = tokens + module.mlp(tokens)
    return module.head(module.patches(module.norm(tokens).permute(0, 3, 1, 2)))


@pytest.fixture(scope="module", params=["tdq", pytest.param("auto", marks=pytest.mark.slow)])
def exported_network(request, tmp_path_factory, synthetic_dataset):
    """Return the method, the calibrated directory and the ONNX file of a network with each kind of fusion."""
    torch.manual_seed(0)
    module = Lambda(
        run_network,
        stem=nn.Sequential(nn.Conv2d(3, 32, 3, 2, 1), nn.ReLU(), nn.Conv2d(32, 64, 3, 1, 1)),
        mlp=nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 64)),
        norm=nn.LayerNorm(64),
        patches=nn.Conv2d(64, 16, 2, 2),
        head=nn.Conv2d(16, 1, 1),
    )
    directory = tmp_path_factory.mktemp("output_quantizers")
    options = {"dcrp": "off", "rounding": "nearest"} if request.param == "tdq" else {}
    with use_short_schedule():
        camoquant.quantize(
            module, synthetic_dataset, directory / "calibrated", size=(16, 16), method=request.param, **options
        )
    return (
        request.param,
        directory / "calibrated",
        camoquant.export(directory / "calibrated", directory / "a.onnx").path,
    )


def test_file_has_the_fused_nodes_and_counts_their_launches(exported_network):
    method, _, onnx_path = exported_network
    launch_counts = {
        node.op_type.replace(QUANTIZER_NAMES[method], "Q"): launch_count
        for node, launch_count in find_compute_nodes(onnx.load(onnx_path))
    }
    expected = {"LowBitConv_Relu_OutputQ": 2, "Norm_Q_LowBitGemm_Gelu_OutputQ": 1, "Norm_GatherRows_Q_LowBitGemm": 1}
    assert expected.items() <= launch_counts.items()


@pytest.mark.parametrize("kernels", [None, "bodies"])
def test_file_validates(exported_network, synthetic_dataset, cpu_kernels, kernels):
    _, directory, onnx_path = exported_network
    report = camoquant.validate(directory, onnx_path, synthetic_dataset, kernels=kernels)
    assert report.passed, str(report)


def test_changed_output_quantizer_fails_at_its_node(exported_network, synthetic_dataset, cpu_kernels, tmp_path):
    _, directory, onnx_path = exported_network
    model = onnx.load(onnx_path)
    node = next(node for node in list_custom_nodes(model) if "Gelu_Output" in node.op_type)
    next(attribute for attribute in node.attribute if attribute.name == "output_bits").i -= 1
    save_with_checksum(model, tmp_path / "edited.onnx")
    report = camoquant.validate(directory, tmp_path / "edited.onnx", synthetic_dataset)
    assert {check.node for check in report.failed_nodes} == {node.name}
