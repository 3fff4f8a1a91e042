"""Tests that an `axisq` file with every fusion of band layers and static quantizers validates."""

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import camoquant
from camoquant.serialization.onnx_file import list_custom_nodes
from support.pyramid import use_short_schedule
from support.tiny import Lambda

pytestmark = pytest.mark.slow


def run_network(module, image):
    tokens = module.stem(image).permute(0, 2, 3, 1)
    windows = module.norm(tokens).roll((-1, -1), (1, 2)).reshape(-1, 2, 4, 2, 4, 32).transpose(2, 3)
    windows = module.band_window(windows.reshape(-1, 16, 32))
    tokens = tokens + windows.reshape(-1, 2, 2, 4, 4, 32).transpose(2, 3).reshape(-1, 8, 8, 32).roll((1, 1), (1, 2))
    tokens = tokens + module.band_mlp(tokens)
    filtered = functional.gelu(module.depthwise(tokens.permute(0, 3, 1, 2)))
    return module.head(module.band_output(filtered.permute(0, 2, 3, 1)).permute(0, 3, 1, 2))


@pytest.fixture(scope="module")
def exported_network(tmp_path_factory, synthetic_dataset):
    """Return the calibrated directory and the ONNX file of a network with shifted windows."""
    torch.manual_seed(0)
    module = Lambda(
        run_network,
        stem=nn.Sequential(nn.Conv2d(3, 32, 3, 1, 1), nn.ReLU(), nn.Conv2d(32, 32, 3, 2, 1)),
        norm=nn.LayerNorm(32),
        band_window=nn.Linear(32, 32),
        band_mlp=nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 72), nn.GELU(), nn.Linear(72, 32)),
        depthwise=nn.Conv2d(32, 32, 3, 1, 1, groups=32),
        band_output=nn.Linear(32, 16),
        head=nn.Conv2d(16, 1, 1),
    )
    directory = tmp_path_factory.mktemp("bands")
    with use_short_schedule():
        camoquant.quantize(
            module, synthetic_dataset, directory / "calibrated", size=(16, 16), method="axisq", band_layers="band_*"
        )
    return directory / "calibrated", camoquant.export(directory / "calibrated", directory / "a.onnx").path


def test_file_has_the_fused_nodes(exported_network):
    assert {node.op_type for node in list_custom_nodes(onnx.load(exported_network[1]))} >= {
        "LowBitConv_Relu_OutputChannelQuantize",
        "Norm_GatherRows_DctBandQuantize",
        "LowBitBandGemm_ScatterRows_Add",
        "LowBitBandGemm_Gelu_OutputDctBandQuantize",
        "Depthwise_Gelu_DctBandQuantize",
    }


@pytest.mark.parametrize("kernels", [None, "bodies"])
def test_file_validates(exported_network, synthetic_dataset, cpu_kernels, kernels):
    report = camoquant.validate(*exported_network, synthetic_dataset, kernels=kernels)
    assert report.passed, str(report)
