"""Tests of checkpoint loading: container formats, key selection, safe unpickling and errors."""

import collections
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_model
from torch import nn

from camoquant._utils.errors import ModelError, SettingError
from camoquant.frontend.models import load_model
from support.tiny import Lambda

IMAGE = torch.linspace(-2, 2, 3 * 64).sin().view(1, 3, 8, 8)


def create_module():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 1, 1)).eval()


def add_prefix(prefix, state_dict):
    return {prefix + key: value for key, value in state_dict.items()}


def halve_weights(state):
    return {key: value / 2 for key, value in state.items()}


class MkdirPayload:
    """An object that creates the directory `path` if it is unpickled without restrictions."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


class AttributeDict(dict):
    pass


def create_trainer_state(state):
    """Return a checkpoint with the state dict `state` among the non-tensor objects that trainers save."""
    history = {"loss": collections.deque([np.float64(0.3)]), "seed": np.arange(3), "tags": {"a"}, "root": Path("x")}
    optimizer_state = {"state": collections.defaultdict(dict, {0: {"exp_avg": torch.ones(2, 2)}})}
    return AttributeDict(history=history, optimizer=optimizer_state, dtype=torch.half, state_dict=state)


@pytest.mark.parametrize(
    ("create_checkpoint", "key"),
    [
        (lambda state: {**state, "mask_values": [0, 255], "epoch": torch.tensor(3)}, ""),
        (lambda state: {**state, "optimizer": {"step": torch.ones(2)}, "0.total_ops": torch.ones(1)}, ""),
        (create_trainer_state, ", key state_dict"),
        (lambda state: {"state_dict": {**add_prefix("seg.", state), "mean": torch.ones(3)}}, ", key state_dict.seg"),
        (lambda state: {"best": state, "last": state}, ", key best"),
        (lambda state: [{"generator": add_prefix("module.", state)}, 3], ", key 0.generator"),
    ],
    ids=["extra entries", "flat optimizer", "trainer", "lightning", "equal sets", "list"],
)
@pytest.mark.parametrize(
    "save_options", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}], ids=["zip", "4", "legacy"]
)
def test_published_checkpoints_load(tmp_path, create_checkpoint, key, save_options):
    trained_module, path = create_module(), tmp_path / "run.pth"
    trained_module[0].to(memory_format=torch.channels_last)
    torch.save(create_checkpoint(trained_module.state_dict()), path, **save_options)
    model = load_model(create_module(), weights=path, size=8)
    torch.testing.assert_close(model(IMAGE), trained_module(IMAGE))
    assert model.weights_source == f"{path}{key}"


@pytest.mark.parametrize("is_zip", [True, False])
def test_loading_runs_no_code(tmp_path, is_zip):
    trained_module, path = create_module(), tmp_path / "run.pth"
    checkpoint = {"callback": MkdirPayload(tmp_path / "marker"), "model": trained_module.state_dict()}
    torch.save(checkpoint, path, _use_new_zipfile_serialization=is_zip)
    assert torch.equal(load_model(create_module(), weights=path, size=8)(IMAGE), trained_module(IMAGE))
    path.write_bytes(pickle.dumps(checkpoint["callback"]))
    with pytest.raises(ModelError, match="not a checkpoint"):
        load_model(create_module(), weights=path, size=8)
    assert not (tmp_path / "marker").exists()


def test_truncated_legacy_checkpoint_is_rejected(tmp_path):
    torch.save(create_module().state_dict(), path := tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(ModelError, match="truncated"):
        load_model(create_module(), weights=path, size=8)


@pytest.mark.parametrize(
    ("create_checkpoint", "key"),
    [
        (lambda state, alternative_state: {"state_dict": alternative_state, "state_dict_ema": state}, "state_dict_ema"),
        (lambda state, alternative_state: {"params": state, "params_ema": alternative_state}, "params"),
        (
            lambda state, alternative_state: {
                "run": add_prefix("net.", alternative_state) | add_prefix("teacher.module.", state)
            },
            "teacher",
        ),
        (lambda state, alternative_state: {**alternative_state, **add_prefix("ema.", state)}, "ema"),
        (lambda state, alternative_state: {**state, **add_prefix("ema.", alternative_state)}, "."),
        (
            lambda state, alternative_state: {
                "model": state,
                "ema": {"shadow_params": list(alternative_state.values())},
            },
            "model",
        ),
    ],
)
def test_several_weight_sets_require_a_key(tmp_path, create_checkpoint, key):
    trained_module, path = create_module(), tmp_path / "run.pth"
    torch.save(create_checkpoint(trained_module.state_dict(), halve_weights(trained_module.state_dict())), path)
    with pytest.raises(SettingError, match=f"--weights-key: .*{key}"):
        load_model(create_module(), weights=path, size=8)
    with pytest.raises(SettingError, match=f"'typo'. Available keys: .*{key}"):
        load_model(create_module(), weights=path, weights_key="typo", size=8)
    assert torch.equal(load_model(create_module(), weights=path, weights_key=key, size=8)(IMAGE), trained_module(IMAGE))


@pytest.mark.parametrize("extra_key", ["0.lora_a", "3.weight", "temperature"])
def test_weights_that_the_model_lacks_are_rejected(tmp_path, extra_key):
    torch.save({"model": {**create_module().state_dict(), extra_key: torch.tensor(2.0)}}, tmp_path / "run.pth")
    with pytest.raises(ModelError, match=f"1 unexpected, such as model.{extra_key}"):
        load_model(create_module(), weights=tmp_path / "run.pth", size=8)


def test_tied_safetensors_load(tmp_path):
    def create_tied_module():
        layers = create_module()
        return Lambda(lambda module, image: module.layers(image), layers=layers, first_layer=layers[0])

    trained_module = create_tied_module()
    save_model(trained_module, path := tmp_path / "tied.safetensors")
    assert torch.equal(load_model(create_tied_module(), weights=path, size=8)(IMAGE), trained_module(IMAGE))


def test_weights_source_is_reported_without_a_checkpoint():
    assert load_model(create_module(), size=8).weights_source == "the module that was passed in"
    assert "no --weights" in load_model("support.tiny:TinyNet", size=16).weights_source
    with pytest.raises(SettingError, match="requires --weights"):
        load_model(create_module(), weights_key="ema", size=8)
