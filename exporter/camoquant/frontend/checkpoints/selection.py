"""Selection of the state dict in a checkpoint that matches a network.

Nested entries are flattened to dotted keys, so both an enclosing dictionary entry and a key prefix become a prefix.
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from camoquant._utils.errors import ModelError, SettingError, wrap_model_errors
from camoquant._utils.progress import log
from camoquant.frontend.checkpoints.reader import read_checkpoint

WRAPPER_PREFIX_PATTERN = re.compile(r"(?<![^.])(module|_orig_mod)\.")
"""The prefixes that DataParallel and torch.compile add to the keys of a wrapped module, at any depth."""

TRAINING_KEY_PATTERN = re.compile(
    r"(criterion|loss\w*)\..*|(.*\.)?(total_ops|total_params|num_batches_tracked|n_averaged)"
)
"""The buffers of a loss, of the profiler thop and of counters, which no forward pass reads."""

EMA_KEY_PATTERN = re.compile(r"(?<![a-z])ema(?![a-z])|EMA|Ema(?![a-z])|shadow_params")
ROOT_KEY = "."


class CheckpointWeights(NamedTuple):
    """The state dict selected from a checkpoint."""

    state_dict: dict[str, Tensor]
    """The tensors under the network's state-dict keys. A group of tied tensors may have only one entry."""
    source: str
    """The checkpoint path and key prefix, for reports."""


class _TensorEntry(NamedTuple):
    tensor: Tensor
    container_prefix: str
    """The prefix of the mapping that holds the tensor."""


def select_weights(network: nn.Module, path: Path, weights_key: str | None) -> CheckpointWeights:
    """Read a checkpoint and select the state dict that matches `network`.

    Args:
        network: The module whose state-dict keys and shapes must be matched. It is not modified.
        path: A .safetensors file or the output of `torch.save`.
        weights_key: The key prefix to select, or `ROOT_KEY` for the top level. None selects the only matching state
            dict.

    Raises:
        ModelError: If the file is unreadable, or has missing, unexpected, duplicate or mismatched keys.
        SettingError: If several state dicts match, or `weights_key` matches none.
    """
    expected_tensors = {key: value for key, value in network.state_dict().items() if isinstance(value, Tensor)}
    # A network may have both `head` and `module.head`. In that case the wrapper prefixes cannot be stripped.
    can_unwrap = len({WRAPPER_PREFIX_PATTERN.sub("", key) for key in expected_tensors}) == len(expected_tensors)
    model_keys = {WRAPPER_PREFIX_PATTERN.sub("", key) if can_unwrap else key: key for key in expected_tensors}
    entries: dict[str, _TensorEntry] = {}
    with wrap_model_errors(f"Cannot read the weights {path}"):
        for key, entry in _flatten_entries(read_checkpoint(path), "", can_unwrap, set()):
            if entries.setdefault(key, entry) is not entry:
                raise ModelError(
                    f"{path} is ambiguous: the key {key} occurs twice, for example with and without 'module.'."
                )
    state_dicts: dict[str, dict[str, Tensor]] = {}
    for key, entry in entries.items():
        for start in (0, *(match.end() for match in re.finditer(r"\.", key))):
            if key[start:] in model_keys:
                state_dicts.setdefault(key[:start], {})[model_keys[key[start:]]] = entry.tensor
    if not entries or (not state_dicts and any("_parameters." in key for key in entries)):
        raise ModelError(
            f"{path} holds Python objects but no state dict. If you trust it, load it and save only its state dict."
        )
    state_dicts = _filter_state_dicts(state_dicts or {"": {}}, weights_key, path)
    key_errors = {prefix: _find_key_errors(expected_tensors, state_dict) for prefix, state_dict in state_dicts.items()}
    complete_prefixes = [prefix for prefix in state_dicts if not any(key_errors[prefix])]
    prefix = (
        complete_prefixes[0] if complete_prefixes else max(state_dicts, key=lambda prefix: len(state_dicts[prefix]))
    )
    state_dict = state_dicts[prefix]

    container_prefixes = {entries[prefix + key].container_prefix for key in model_keys if prefix + key in entries} or {
        ""
    }
    unused_keys = [
        key
        for key in entries
        if not any(key.startswith(candidate) and key[len(candidate) :] in model_keys for candidate in complete_prefixes)
    ]
    if complete_prefixes:
        conflicting_prefixes = [
            candidate
            for candidate in complete_prefixes[1:]
            if not _are_state_dicts_equal(state_dicts[candidate], state_dict)
        ]
        ema_keys = [key for key in unused_keys if EMA_KEY_PATTERN.search(key) and entries[key].tensor.ndim > 1]
        if conflicting_prefixes or (ema_keys and weights_key is None):
            ema_note = (
                ""
                if conflicting_prefixes
                else f" Its EMA weights, such as {ema_keys[0]}, are not a complete state dict."
            )
            raise SettingError(
                f"{path} contains several state dicts. "
                f"Select one with --weights-key: {_format_prefixes(complete_prefixes)}.{ema_note}"
            )
    sibling_keys = [key for key in unused_keys if entries[key].container_prefix in container_prefixes]
    unexpected_keys = [
        key
        for key in sibling_keys
        if key.startswith(prefix)
        and key[len(prefix) :] not in model_keys
        and not TRAINING_KEY_PATTERN.fullmatch(key[len(prefix) :])
        and not (weights_key and EMA_KEY_PATTERN.match(key[len(prefix) :]))
        and (entries[key].tensor.ndim or entries[key].tensor.is_floating_point())
    ]
    missing_keys, mismatched_keys = key_errors[prefix]
    keys_by_error = {"missing": missing_keys, "unexpected": unexpected_keys, "of another shape": mismatched_keys}
    if error_lines := [
        f"  {len(keys)} {error_kind}, such as {keys[0]}" for error_kind, keys in keys_by_error.items() if keys
    ]:
        raise ModelError("\n".join([f"{path} does not match the model:", *error_lines]))
    if sibling_keys:
        log.info(
            "Ignoring %d tensors of %s outside the model: %s", len(sibling_keys), path, ", ".join(sibling_keys[:4])
        )
    return CheckpointWeights(state_dict, f"{path}, key {_format_prefixes([prefix])}" if prefix else str(path))


def _flatten_entries(
    value: Any, prefix: str, can_unwrap: bool, ancestor_ids: set[int]
) -> Iterator[tuple[str, _TensorEntry]]:
    if not isinstance(value, Mapping | list | tuple) or id(value) in ancestor_ids:
        return
    for name, child in value.items() if isinstance(value, Mapping) else enumerate(value):
        if not isinstance(name, str | int):
            continue
        key = prefix + (WRAPPER_PREFIX_PATTERN.sub("", str(name)) if can_unwrap else str(name))
        if isinstance(child, Tensor):
            yield key, _TensorEntry(child, prefix)
        else:
            yield from _flatten_entries(child, f"{key}.", can_unwrap, ancestor_ids | {id(value)})


def _filter_state_dicts(state_dicts: dict[str, Any], weights_key: str | None, path: Path) -> dict[str, Any]:
    """Return the `state_dicts` whose prefix equals `weights_key` or contains it as consecutive components."""
    if weights_key is None:
        return state_dicts
    requested_prefix = "" if weights_key == ROOT_KEY else f"{str(weights_key).removesuffix('.')}."
    if requested_prefix in state_dicts:
        return {requested_prefix: state_dicts[requested_prefix]}
    if matches := {
        prefix: state_dict
        for prefix, state_dict in state_dicts.items()
        if requested_prefix and f".{requested_prefix}" in f".{prefix}"
    }:
        return matches
    max_tensor_count = max(map(len, state_dicts.values()))
    available_prefixes = [
        prefix for prefix, state_dict in state_dicts.items() if 2 * len(state_dict) > max_tensor_count
    ]
    raise SettingError(
        f"--weights-key: {path} has no weights of this model under {weights_key!r}. "
        f"Available keys: {_format_prefixes(available_prefixes) or 'none'}"
    )


def _find_key_errors(expected_tensors: dict[str, Tensor], state_dict: dict[str, Tensor]) -> tuple[list[str], list[str]]:
    """Return the keys of `expected_tensors` that `state_dict` lacks, and the keys whose shapes differ."""
    loaded_identities = {_get_tensor_identity(expected_tensors[key]) for key in state_dict}
    missing_keys = [
        key for key, tensor in expected_tensors.items() if _get_tensor_identity(tensor) not in loaded_identities
    ]
    mismatched_keys = [key for key, tensor in state_dict.items() if tensor.shape != expected_tensors[key].shape]
    return [key for key in missing_keys if not key.endswith("num_batches_tracked")], mismatched_keys


def _get_tensor_identity(tensor: Tensor) -> object:
    """Return a key that is equal for tied tensors, of which safetensors stores only one."""
    return (tensor.data_ptr(), tensor.shape, tensor.stride()) if tensor.layout == torch.strided else id(tensor)


def _are_state_dicts_equal(left: dict[str, Tensor], right: dict[str, Tensor]) -> bool:
    return left.keys() == right.keys() and all(torch.equal(left[key], right[key]) for key in left)


def _format_prefixes(prefixes: list[str]) -> str:
    return ", ".join(prefix.removesuffix(".") or f"'{ROOT_KEY}'" for prefix in prefixes)
