"""Unit tests of block reconstruction: AdaRound, QDrop, the LS-ViT Hessian, iteration allocation and `DiskBuffer`."""

import pytest
import torch

from camoquant._utils.errors import ArtifactError
from camoquant.quantization.disk_buffer import DiskBuffer
from camoquant.quantization.reconstruction.adaround import AdaRound, compute_regularization_exponent
from camoquant.quantization.reconstruction.ls_vit import HessianEstimator, compute_boundary_weights
from camoquant.quantization.reconstruction.qdrop import QDrop, round_all_values
from camoquant.quantization.reconstruction.reconstruct import allocate_iterations
from camoquant.quantization.weight_rounding import compute_min_max_grid


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_adaround_initializes_to_the_weights_and_stays_on_the_grid(bits):
    weight = torch.randn(9, 50)
    grid = compute_min_max_grid(weight, bits, 0.7)
    adaround, quant_max = AdaRound(weight, grid), 2**bits - 1
    unrounded_levels = (weight / grid.scale + grid.zero_point).clamp(0, quant_max)
    torch.testing.assert_close(
        adaround.compute_soft_levels(None, torch.float32) + grid.zero_point, unrounded_levels, atol=1e-4, rtol=0
    )
    assert torch.equal(adaround.compute_hard_levels() + grid.zero_point, grid.quantize_weight(weight))
    adaround.rounding_logits.data.normal_(0, 9)
    levels = adaround.compute_hard_levels() + grid.zero_point
    assert (levels.min(), levels.max()) == (0, quant_max) and (levels - unrounded_levels).abs().max() <= 1


@pytest.mark.parametrize("exponent", [None, 20, 7.3, 2])
def test_adaround_gradient_includes_the_regularization_term(exponent):
    weight, output_gradient = torch.randn(9, 50), torch.randn(9, 50) / 100
    adaround = AdaRound(weight, compute_min_max_grid(weight, 3))
    reference_logits = adaround.rounding_logits.data.normal_(0, 2).clone().requires_grad_()
    (adaround.compute_soft_levels(exponent, torch.float32) * output_gradient).sum().backward()
    soft_rounding = (1.2 * reference_logits.sigmoid() - 0.1).clamp(0, 1)
    (
        (soft_rounding * output_gradient).sum()
        + (0.01 * (1 - (2 * soft_rounding - 1).abs() ** exponent).sum() if exponent else 0)
    ).backward()
    torch.testing.assert_close(adaround.rounding_logits.grad, reference_logits.grad, atol=1e-7, rtol=1e-4)


def test_regularization_exponent_anneals_after_the_warmup():
    assert [compute_regularization_exponent(progress) for progress in (0, 0.19, 0.2, 0.6, 1)] == [
        None,
        None,
        20,
        pytest.approx(11),
        2,
    ]


def test_qdrop_skips_half_of_the_values_and_zeroes_clipped_gradients():
    qdrop, quant_max = QDrop(torch.Generator().manual_seed(0), torch.device("cpu")), torch.tensor(3.0)
    unrounded_levels = (torch.rand(3_000_000) * 7 - 2).requires_grad_()
    first_sample, second_sample = (
        qdrop.round_random_subset(unrounded_levels, quant_max),
        qdrop.round_random_subset(unrounded_levels, quant_max),
    )
    is_unquantized = first_sample == unrounded_levels
    assert is_unquantized.float().mean().item() == pytest.approx(0.5, abs=0.003)
    assert (is_unquantized & (second_sample == unrounded_levels)).float().mean().item() == pytest.approx(
        0.25, abs=0.003
    )
    torch.testing.assert_close(first_sample[~is_unquantized], unrounded_levels.round().clamp(0, 3)[~is_unquantized])
    first_sample.sum().backward()
    assert torch.equal(unrounded_levels.grad > 0, is_unquantized | ((unrounded_levels - 1.5).abs() <= 2))
    assert qdrop.mix_inputs(torch.zeros(99999), torch.ones(99999)).mean().item() == pytest.approx(0.5, abs=0.01)
    assert round_all_values(torch.tensor([-4, 0.4, 1.6, 9]), quant_max).tolist() == [0, 0, 2, 3]


def test_streaming_hessian_matches_the_batch_formulas():
    gradients, errors, estimator = torch.randn(7, 30), torch.randn(7, 30), HessianEstimator()
    for gradient, error in zip(gradients, errors, strict=True):
        estimator.accumulate_image(gradient, error)
    abs_gradients, abs_errors = gradients.abs(), errors.abs()
    inner_products = (abs_gradients * abs_errors).sum(1, keepdim=True)
    diagonal, rank_one_vector = (
        (abs_gradients * abs_errors).mean(0) / (abs_errors**2).mean(0),
        (abs_gradients * inner_products.sqrt()).mean(0) / inner_products.mean(),
    )
    hessian = estimator.estimate_hessian(prior_image_count=0)
    torch.testing.assert_close(hessian.diagonal, diagonal / diagonal.mean())
    torch.testing.assert_close(hessian.rank_one_vector, rank_one_vector / rank_one_vector.mean())
    expected = [
        (hessian.diagonal * abs_errors**2).sum(1).mean(),
        ((hessian.rank_one_vector * abs_errors).sum(1) ** 2).mean(),
    ]
    torch.testing.assert_close(hessian.compute_loss_terms(errors), torch.stack(expected))
    assert estimator.estimate_hessian().diagonal.std() < hessian.diagonal.std() / 3


@pytest.mark.parametrize(("gradient", "error"), [(0, 1), (1, 0), (0, 0)])
def test_hessian_is_uniform_for_zero_gradients_or_errors(gradient, error):
    estimator = HessianEstimator()
    estimator.accumulate_image(torch.full((5,), gradient), torch.full((5,), error))
    assert all(component.eq(1).all() for component in estimator.estimate_hessian())


def test_boundary_weights_follow_token_positions_in_any_layout():
    probability_map = torch.zeros(1, 1, 32, 32)
    probability_map[..., 16:] = 1
    centers = (torch.arange(8) + 0.5) / 8
    positions = (centers[:, None] + 1j * centers).T.flatten()  # Column-major order.
    boundary_weights = compute_boundary_weights(
        probability_map, torch.cat([positions, torch.tensor([torch.nan * 1j])]), stage=2
    )
    torch.testing.assert_close(boundary_weights[:-1].view(8, 8)[:, 0], 1 + torch.tensor([0, 0, 0, 2, 2, 0, 0, 0]) / 3)
    assert boundary_weights[-1] == 1 and compute_boundary_weights(probability_map, positions, stage=3).eq(1).all()


def test_iteration_allocation_follows_initial_errors_and_preserves_the_total():
    assert allocate_iterations(torch.tensor([1.0, 4.0, 9.0]), 100) == [50, 100, 150]
    assert allocate_iterations(torch.zeros(3), 7) == [7, 7, 7]
    iteration_counts = allocate_iterations(torch.rand(35) ** 9, 4400)
    assert sum(iteration_counts) == 35 * 4400 and max(iteration_counts) <= 4.01 * min(iteration_counts)


def test_disk_buffer_supports_random_access_and_leaves_no_file(tmp_path):
    windows, disk_buffer = torch.randn(5, 4, 3, 2), DiskBuffer(tmp_path)
    disk_buffer.append_batch(windows[:3].flatten(0, 1), 3)
    disk_buffer.append_batch(windows[3:].flatten(0, 1).mT.contiguous().mT, 2)
    assert torch.equal(disk_buffer.read_batch([4, 0, 4]), windows[[4, 0, 4]].flatten(0, 1))
    assert not any(tmp_path.iterdir())


def test_full_disk_raises_an_artifact_error(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", lambda dir: open("/dev/full", "wb"))  # noqa: PTH123, SIM115
    with pytest.raises(ArtifactError, match=r"No space left on device\. A lower --effort"):
        DiskBuffer(tmp_path).append_batch(torch.ones(2, 9), 2)
