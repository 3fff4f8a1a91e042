"""A test of the export of a captured deformable convolution."""

import onnx
import pytest
from torch import nn

import camoquant
from camoquant.frontend.capture.deformable import apply_deformable_conv2d
from support.tiny import Lambda


@pytest.mark.slow
def test_deformable_convolution_exports_without_grid_sample_and_validates(synthetic_dataset, tmp_path):
    def run_forward(model, image):
        x = model.stem(image).relu()
        offsets = 8 * model.offsets(x) * model.gate(x)
        return 20 * model.head(apply_deformable_conv2d(x, offsets, model.conv.weight, None, (2, 1), (1, 0)))

    offsets, gate = (nn.Conv2d(16, 12, (3, 2), (2, 1), (1, 0)) for _ in range(2))
    layers = {"stem": nn.Conv2d(3, 16, 3, padding=1), "conv": nn.Conv2d(16, 16, (3, 2)), "head": nn.Conv2d(16, 1, 1)}
    module = Lambda(run_forward, offsets=offsets, gate=gate, **layers)
    camoquant.quantize(module, synthetic_dataset, tmp_path, size=(20, 104), method="tdq", allow_collapse=True)
    path = camoquant.export(tmp_path, tmp_path / "model.onnx").path
    op_types = {node.op_type for node in onnx.load(path).graph.node}
    assert "DeformablePatches" in op_types and op_types.isdisjoint({"GridSample", "ReduceSum", "Mul"})
    assert camoquant.validate(tmp_path, path, synthetic_dataset).passed
