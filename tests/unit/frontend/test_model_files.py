"""Tests of importing model files from their repositories, and of errors that name their cause."""

import inspect
import pickle
import sys
from unittest import mock

import numpy as np
import pytest
import torch

import camoquant
from camoquant._utils.errors import ModelError, SettingError, UnavailableError
from camoquant.benchmark.candidates import use_benchmark_backend_flags
from camoquant.frontend.capture.capture import capture_graph
from camoquant.frontend.fp32_precision import preserve_fp32_precision
from camoquant.frontend.models import load_model
from camoquant.frontend.zoo import swin_hub
from camoquant.quantization.recipe_file import merge_recipe_file

FACTORY_SOURCE = "\nimport torch\ndef create():\n    return torch.nn.Conv2d(3, 1, KERNEL_SIZE)\n"


@pytest.fixture(autouse=True)
def isolated_imports(monkeypatch, tmp_path):
    """Restore `sys.path` and unload the modules imported from `tmp_path` after the test."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(getattr(module, "__dict__", {}).get("__spec__")):
            del sys.modules[name]


def write_files(directory, content_by_path):
    """Write each text in `content_by_path` to its relative path under `directory`."""
    for name, text in content_by_path.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


@pytest.mark.parametrize(
    ("path", "statement", "other_files"),
    [
        ("lib/net.py", "from lib.sizes import KERNEL_SIZE", {}),
        ("lib/net.py", "from sizes import KERNEL_SIZE", {}),
        ("lib/lib.py", "from lib.sizes import KERNEL_SIZE", {}),
        ("lib/net.py", "from .sizes import KERNEL_SIZE", {"lib/__init__.py": "from .net import create"}),
        ("lib/heads/net.py", "from ..sizes import KERNEL_SIZE", {}),
        ("src/nets/net.py", "from .parts import KERNEL_SIZE", {"src/nets/parts.py": "from lib.sizes import *"}),
    ],
)
def test_imports_resolve_in_each_repository(tmp_path, path, statement, other_files):
    for kernel_size in (1, 3):
        repository_directory = tmp_path / f"repository-v{kernel_size}.0"
        write_files(
            repository_directory,
            {path: statement + FACTORY_SOURCE, "lib/sizes.py": f"KERNEL_SIZE = {kernel_size}", **other_files},
        )
        assert load_model(f"{repository_directory / path}:create", size=8).network.kernel_size == (
            kernel_size,
            kernel_size,
        )


@pytest.mark.parametrize(
    "statement",
    [
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
        "torch.set_float32_matmul_precision('medium')",
    ],
)
def test_fp32_precision_settings_are_restored(tmp_path, statement):
    def get_settings():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision

    write_files(tmp_path, {"net.py": f"KERNEL_SIZE = 1{FACTORY_SOURCE}{statement}"})
    default_settings = get_settings()
    load_model(f"{tmp_path}/net.py:create", size=8)
    assert get_settings() == default_settings
    with preserve_fp32_precision():
        exec(statement)
        expected = get_settings()
        with use_benchmark_backend_flags():
            assert not torch.backends.cuda.matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32
        assert get_settings() == expected
        run_command = camoquant._wrap_command(lambda: torch.export.export(torch.nn.ReLU(), (torch.ones(1),)))
        assert run_command().module()(-torch.ones(1)) == 0
        assert get_settings() == expected
    assert get_settings() == default_settings
    assert torch.get_float32_matmul_precision() == "highest" and torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    "statement", ["x = x.view(7, 7)", "assert not torch.compiler.is_exporting()", "x = x + x.detach().numpy().max()"]
)
def test_error_shows_the_users_line(tmp_path, statement):
    source_code = f"""import torch
class Net(torch.nn.Module):
    def forward(self, x):
        {statement}
        return x[:, :1]"""
    write_files(tmp_path, {"net.py": source_code})
    with pytest.raises(ModelError) as error:
        capture_graph(load_model(f"{tmp_path}/net.py:Net", size=8))
    assert f'File "{tmp_path}/net.py", line 4, in forward\n    {statement}' in str(error.value)


@pytest.mark.parametrize("value", [["a.png"], np.zeros((2, 2)), None], ids=["list", "array", "none"])
@pytest.mark.parametrize("name", sorted(set(camoquant.__all__) - {"CamoquantError", "__version__", "doctor"}))
def test_path_parameters_are_validated(name, value):
    command = getattr(camoquant, name)
    parameter_name = "output" if name == "demo" else next(iter(inspect.signature(command).parameters))
    with pytest.raises(SettingError, match=f"^{parameter_name}: expected a path.*{type(value).__name__}"):
        command(**{parameter_name: value})


def test_positional_and_optional_paths_are_validated(tmp_path):
    with pytest.raises(SettingError, match=r"^images: expected a path"):
        camoquant.predict("model.onnx", ["a.png"], tmp_path)
    with pytest.raises(SettingError, match=r"^weights: expected a path"):
        camoquant.predict("net.py:Net", tmp_path, tmp_path, weights={})
    write_files(tmp_path, {"recipe.toml": "weights = ['a.pth']"})
    with pytest.raises(SettingError, match="weights: expected a path"):
        merge_recipe_file({"recipe": tmp_path / "recipe.toml"})


def test_commands_keep_their_metadata():
    assert camoquant.predict.__doc__ == camoquant.predict.__wrapped__.__doc__
    assert pickle.loads(pickle.dumps(camoquant.predict)) is camoquant.predict


@pytest.mark.parametrize("error", [RuntimeError("failed after 5 retries"), type("ProxyError", (Exception,), {})("403")])
def test_hub_errors_become_unavailable_errors(monkeypatch, error):
    monkeypatch.setattr(swin_hub, "hf_hub_download", mock.Mock(side_effect=error))
    with pytest.raises(UnavailableError, match=f"Cannot download.*{error}"):
        swin_hub.load_weights_from_hub(None, "owner/name")
