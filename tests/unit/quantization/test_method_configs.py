"""Tests of the method configs, and of the recipe and the options that are derived from them."""

import json
import subprocess
import sys
import textwrap

import pytest

from camoquant._utils.errors import SettingError
from camoquant.quantization.recipe import Recipe
from camoquant.quantization.recipe_file import split_options


@pytest.mark.parametrize(
    ("options", "expected_json"),
    [
        ({}, '{"images": 1024}'),
        ({"method": "rtn", "tau": 1}, '{"method": "rtn"}'),
        (
            {"allow_collapse": True, "max_drop": 0.01, "seed": 1, "effort": "low"},
            '{"bits": "w8a8", "images": 128, "effort": "low", "seed": 1, "max_drop": 0.01, "allow_collapse": true}',
        ),
        (
            {"rounding": "nearest", "percentile": 96, "layers": {"head": "FLOAT"}, "method": "tdq"},
            '{"method": "tdq", "layers": {"head": "float"}, "percentile": 96.0, "rounding": "nearest"}',
        ),
        (
            {"seed": 2, "tile": 4, "band_layers": "mlp", "effort": "low", "method": "axisq"},
            '{"method": "axisq", "effort": "low", "band_layers": ["mlp"], "tile": [4, 4], "seed": 2}',
        ),
    ],
)
def test_hashed_recipe_json_matches_the_previous_release(options, expected_json):
    recipe = Recipe.from_config(split_options(options)[0])
    assert json.dumps(recipe.model_dump(exclude_defaults=True)) == expected_json


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": 8}, "group is an option of the method tdq, not of auto"),
        ({"method": "rtn", "seed": 1}, "seed is an option of the method auto, not of rtn"),
        ({"method": "tdq", "tile": 4}, "tile is an option of the method axisq, not of tdq"),
        ({"effort": "paper"}, "effort: auto takes low, medium, high, but got paper"),
        ({"bitz": "w4a4"}, "bitz is not an option. The options are .*bits"),
    ],
)
def test_inapplicable_keywords_are_rejected(options, message):
    with pytest.raises(SettingError, match=message):
        split_options(options)


def test_registered_field_becomes_an_option_a_toml_key_and_a_keyword_without_torch(tmp_path):
    (tmp_path / "recipe.toml").write_text('method = "example"\nclip-ratio = 0.25')
    script = """
        import sys
        from pydantic import Field
        from camoquant.quantization.config import MethodConfig
        from camoquant.quantization.methods.registry import METHOD_CONFIGS

        class ExampleConfig(MethodConfig):
            name, summary, handler = "example", "an example", "missing_module:calibrate"
            clip_ratio: float = Field(default=0.5, description="The clip ratio.")

        METHOD_CONFIGS["example"] = ExampleConfig
        from camoquant.cli import main
        from camoquant.quantization.recipe_file import split_options

        assert split_options({"recipe": sys.argv[1]})[0] == ExampleConfig(clip_ratio=0.25)
        assert split_options({"method": "example", "clip_ratio": 2})[0] == ExampleConfig(clip_ratio=2)
        main(["quantize", "--help"], standalone_mode=False)
        assert "torch" not in sys.modules
    """
    command = [sys.executable, "-c", textwrap.dedent(script), tmp_path / "recipe.toml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "--clip-ratio FLOAT The clip ratio. Only for example. [default: 0.5]" in " ".join(result.stdout.split())
