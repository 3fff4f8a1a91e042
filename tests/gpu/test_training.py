"""Tests that distillation and block reconstruction reach a similar error on the GPU and the CPU."""

import pytest
import torch

import camoquant
from support.pyramid import AXISQ_OPTIONS, INPUT_SIZE, create_pyramid_model, use_short_schedule

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and a CUDA build of torch")


def test_auto_distillation_loss_on_the_gpu_is_close_to_the_cpu_loss(synthetic_dataset, tmp_path):
    with use_short_schedule(60):
        cpu_report, gpu_report = (
            camoquant.quantize(create_pyramid_model(), synthetic_dataset, tmp_path, device=device, size=INPUT_SIZE)
            for device in ("cpu", "cuda")
        )
    assert gpu_report.distillation.loss_after < 1.5 * cpu_report.distillation.loss_after
    assert camoquant.validate(
        tmp_path, camoquant.export(tmp_path, tmp_path / "model.onnx").path, synthetic_dataset
    ).passed


def test_axisq_reconstruction_error_on_the_gpu_is_close_to_the_cpu_error(synthetic_dataset, tmp_path):
    with use_short_schedule(60):
        cpu_report, gpu_report = (
            camoquant.quantize(create_pyramid_model(), synthetic_dataset, tmp_path, device=device, **AXISQ_OPTIONS)
            for device in ("cpu", "cuda")
        )
    assert gpu_report.blocks[-1].error_after < 1.5 * cpu_report.blocks[-1].error_after
    assert camoquant.validate(
        tmp_path, camoquant.export(tmp_path, tmp_path / "model.onnx").path, synthetic_dataset
    ).passed
