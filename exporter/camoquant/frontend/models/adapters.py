"""Weight loading for models whose eval() merges an adapter into the base weights, as LoRA does."""

import torch
from torch import Tensor, nn

from camoquant._utils.progress import log

SAMPLED_ELEMENT_COUNT = 4096


def load_weights_for_inference(network: nn.Module, state_dict: dict[str, Tensor]) -> None:
    """Load `state_dict` into `network` and then call eval(), without merging an adapter twice.

    A checkpoint is considered merged if it differs from the constructor's base weights by the update that eval() adds.
    """
    tensors = {key: value for key, value in network.state_dict().items() if isinstance(value, Tensor)}
    initial_samples = {key: _sample_elements(value).clone() for key, value in tensors.items() if key in state_dict}
    if state_dict:
        network.load_state_dict(network.state_dict() | state_dict)
    network.eval()
    eval_state_dict = network.state_dict()
    changed_keys = [
        key
        for key in initial_samples
        if not torch.equal(eval_state_dict[key], state_dict[key].to(eval_state_dict[key].dtype))
    ]
    if not changed_keys or all(
        torch.allclose(initial_samples[key], _sample_elements(state_dict[key]), atol=1e-6) for key in changed_keys
    ):
        return
    loaded_values = torch.cat([_sample_elements(state_dict[key]) for key in changed_keys])
    weight_delta = torch.cat([_sample_elements(eval_state_dict[key]) for key in changed_keys]) - loaded_values
    if (
        loaded_values - weight_delta - torch.cat([initial_samples[key] for key in changed_keys])
    ).norm() < 0.1 * weight_delta.norm():
        log.info("The checkpoint was saved with its adapter merged, so the adapter is not added again")
        network.load_state_dict(eval_state_dict | state_dict)
    else:
        log.warning(
            "eval() changed %s after loading, as merging an adapter does. "
            "If the checkpoint was saved merged, call eval() on the model before returning it.",
            changed_keys[0],
        )


def _sample_elements(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten()[:SAMPLED_ELEMENT_COUNT].float()
