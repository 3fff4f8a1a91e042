"""The objective, the Hessian fit and the training loop for the reconstruction of one block."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from camoquant._utils import process_group
from camoquant._utils.progress import track_progress
from camoquant.ir.analysis.blocks import Block
from camoquant.ir.graph import NodeExecutor
from camoquant.quantization.reconstruction.adaround import compute_regularization_exponent
from camoquant.quantization.reconstruction.block_inputs import BlockActivations
from camoquant.quantization.reconstruction.ls_vit import (
    HessianApproximation,
    HessianEstimator,
    compute_boundary_weights,
    concatenate_flattened_tensors,
)
from camoquant.quantization.reconstruction.qdrop import QDrop
from camoquant.quantization.reconstruction.student import BlockStudent
from camoquant.quantization.schedules import PAPER_SCHEDULE
from camoquant.quantization.statistics import compute_relative_error

ROUNDING_LEARNING_RATE = 1e-3
STEP_SIZE_LEARNING_RATE = 4e-5
"""Both rates apply to `PAPER_SCHEDULE`. Shorter schedules scale them up to allow the same total parameter change."""


@dataclass(frozen=True)
class Objective:
    """A block with its inputs from the float and the quantized graph, and its target outputs."""

    block: Block
    float_inputs: BlockActivations
    quantized_inputs: BlockActivations
    target_outputs: BlockActivations

    def compute_errors(self, outputs: Sequence[Tensor], image_indices: Sequence[int]) -> Tensor:
        """Return `outputs` minus the targets for `image_indices`, with shape [images, elements]."""
        targets = self.target_outputs.read_activations(self.block.outputs, image_indices).values()
        return concatenate_flattened_tensors(
            [output - target for output, target in zip(outputs, targets, strict=True)], len(image_indices)
        )

    @torch.no_grad()
    def measure_relative_error(self, executor: NodeExecutor, image_indices: Sequence[int]) -> float:
        """Return the block's relative L2 output error with `executor`, over the `image_indices` of all processes.

        The result includes the error from earlier blocks.
        """
        squared_error = target_energy = 0.0
        for image_index in image_indices:
            outputs = self.quantized_inputs.compute_block_outputs(self.block, [image_index], executor)
            squared_error += float(self.compute_errors(list(outputs.values()), [image_index]).square().sum())
            target_energy += sum(
                float(target.square().sum())
                for target in self.target_outputs.read_activations(outputs, [image_index]).values()
            )
        squared_error, target_energy = process_group.all_reduce_items([squared_error, target_energy])
        return compute_relative_error(squared_error, target_energy)

    def compute_logits(self, outputs: dict[torch.fx.Node, Tensor], image_index: int) -> Tensor:
        """Return the logits of the remaining float graph, given the block's `outputs` for `image_index`."""
        return self.target_outputs.teacher.compute_logits(
            self.target_outputs.read_activations(self.target_outputs.buffers, [image_index]) | outputs
        )


@torch.enable_grad()
def fit_hessian(
    objective: Objective,
    executor: NodeExecutor,
    teacher_logits: Iterable[tuple[int, Tensor]],
    use_boundary_weights: bool,
) -> HessianApproximation:
    """Fit the LS-ViT approximation of the task loss's Hessian at a block's output.

    Args:
        objective: The block with its inputs and targets.
        executor: Executes the quantized block.
        teacher_logits: Pairs of a local image index and the float model's logits for that image.
        use_boundary_weights: Whether to give more weight to elements near the predicted object boundary.
    """
    estimator, block, task_loss = HessianEstimator(), objective.block, objective.target_outputs.teacher.loss
    for image_index, target_logits in track_progress(teacher_logits, "  Fitting the Hessian"):
        with torch.no_grad():
            outputs = objective.quantized_inputs.compute_block_outputs(block, [image_index], executor)
        leaf_tensors = {node: output.detach().requires_grad_() for node, output in outputs.items()}
        loss = task_loss.compute_loss(objective.compute_logits(leaf_tensors, image_index), target_logits)
        if loss.requires_grad:
            loss.backward()
        gradients = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaf_tensors.values()]
        gradient = concatenate_flattened_tensors(gradients, 1)[0]
        output_error = objective.compute_errors(list(outputs.values()), [image_index])[0]
        if use_boundary_weights:
            weights_per_output = [
                compute_boundary_weights(task_loss.compute_foreground(target_logits), positions, block.stage)
                for positions in block.outputs.values()
            ]
            boundary_weights = concatenate_flattened_tensors(weights_per_output, 1)[0]
            gradient, output_error = gradient * boundary_weights, output_error * boundary_weights
        estimator.accumulate_image(gradient, output_error)
    return estimator.estimate_hessian()


@torch.enable_grad()
def train_student(
    student: BlockStudent,
    objective: Objective,
    hessian: HessianApproximation,
    iteration_count: int,
    batch_size: int,
    generator: torch.Generator,
) -> None:
    """Train one block with AdaRound, QDrop and the LS-ViT loss.

    Args:
        student: The block's parameters, which are updated in place.
        objective: The block with its inputs and targets.
        hessian: Weights the output errors in the loss.
        iteration_count: The number of optimizer updates.
        batch_size: The number of images per iteration in this process.
        generator: Samples the batches and the QDrop masks.
    """
    teacher, block = objective.float_inputs.teacher, objective.block
    rounding_logits = student.get_rounding_logits()
    learning_rate_scale = max(1, PAPER_SCHEDULE.iteration_count / iteration_count)
    affine_parameters = [parameter for parameter in student.parameters() if parameter not in set(rounding_logits)]
    rounding_optimizer = torch.optim.Adam(rounding_logits, ROUNDING_LEARNING_RATE * learning_rate_scale, fused=True)
    affine_optimizer = torch.optim.Adam(affine_parameters, STEP_SIZE_LEARNING_RATE * learning_rate_scale, fused=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(affine_optimizer, iteration_count)
    qdrop = QDrop(generator, teacher.device)
    index_batches = _iterate_batch_indices(objective.float_inputs.image_count, batch_size, generator)

    def compute_next_batch_loss_terms(executor: NodeExecutor) -> Tensor:
        image_indices = next(index_batches)
        float_inputs, quantized_inputs = (
            activations.read_activations(block.inputs, image_indices)
            for activations in (objective.float_inputs, objective.quantized_inputs)
        )
        mixed_inputs = {node: qdrop.mix_inputs(float_inputs[node], quantized_inputs[node]) for node in block.inputs}
        values = teacher.run_nodes(block.nodes, mixed_inputs, len(image_indices), executor)
        return hessian.compute_loss_terms(
            objective.compute_errors([values[node] for node in block.outputs], image_indices)
        )

    # Normalize by the loss with hard rounding. The soft weights start with almost no error, and dividing by such a
    # small loss would make the rounding regularizer negligible.
    with torch.no_grad():
        initial_terms = process_group.all_reduce_mean(
            compute_next_batch_loss_terms(student.create_hard_rounding_executor())
        )
    for iteration in track_progress(range(iteration_count), "  Training"):
        executor = student.create_soft_rounding_executor(
            qdrop.round_random_subset, compute_regularization_exponent(iteration / iteration_count)
        )
        loss = (compute_next_batch_loss_terms(executor) / torch.where(initial_terms > 0, initial_terms, 1)).sum()
        if not loss.requires_grad:  # The block ends in a non-differentiable op, such as a threshold.
            return
        student.zero_grad()
        loss.backward()
        process_group.average_gradients(student.parameters())
        rounding_optimizer.step()
        affine_optimizer.step()
        scheduler.step()


def _iterate_batch_indices(image_count: int, batch_size: int, generator: torch.Generator) -> Iterator[list[int]]:
    """Yield batches of shuffled image indices indefinitely, dropping each epoch's incomplete last batch."""
    batch_size = min(batch_size, image_count)
    while True:
        permutation = torch.randperm(image_count, generator=generator)
        yield from permutation[: image_count - image_count % batch_size].view(-1, batch_size).tolist()
