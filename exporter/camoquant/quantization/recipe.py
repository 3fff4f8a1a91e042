"""The recipe: the options of all registered methods as one flat record, as users specify and reports store them."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, create_model
from pydantic.fields import FieldInfo

from camoquant._utils.errors import SettingError
from camoquant._utils.records import Record
from camoquant.quantization.config import MethodConfig, OptionSyntax
from camoquant.quantization.methods.registry import DEFAULT_METHOD, METHOD_CONFIGS


def _collect_fields() -> dict[str, Any]:
    """Return the (type, field) of every option. The order must not change, because `deploy` hashes the JSON form."""
    fields: dict[str, FieldInfo] = {}
    for method in sorted(METHOD_CONFIGS, key=lambda method: method == DEFAULT_METHOD):
        for name, field in METHOD_CONFIGS[method].model_fields.items():
            first_field = fields.setdefault(name, field)
            if (field.annotation, field.metadata) != (first_field.annotation, first_field.metadata):
                raise TypeError(f"The method {method} declares {name} with a different type than another method.")
    fields["allow_collapse"] = fields.pop("allow_collapse")
    summaries = "; ".join(f"{method} is {config_type.summary}" for method, config_type in METHOD_CONFIGS.items())
    method_field = Field(default=DEFAULT_METHOD, description=f"The quantization method: {summaries}.")
    return {"method": (Literal[tuple(METHOD_CONFIGS)], method_field)} | {
        name: (field.annotation, field) for name, field in fields.items()
    }


class Recipe(create_model("RecipeFields", __base__=Record, **_collect_fields())):  # type: ignore[misc]
    """`method`, and the fields of every registered config. The options of other methods have their defaults."""

    @classmethod
    def from_config(cls, config: MethodConfig) -> Self:
        """Create the flat record of `config`."""
        return cls.model_construct(method=config.name, **dict(config))


def create_config(options: Mapping[str, Any]) -> MethodConfig:
    """Create the config of the method that `options`, a mapping with fields of `Recipe`, selects.

    Raises:
        SettingError: An option is invalid, or belongs to another method and differs from its default.
    """
    recipe = Recipe.from_options(**options)
    config_type = METHOD_CONFIGS[recipe.method]
    for method, other_config_type in METHOD_CONFIGS.items():
        for name in other_config_type.model_fields:
            if name not in config_type.model_fields and getattr(recipe, name) != Recipe.model_fields[name].default:
                raise SettingError(f"{name} is an option of the method {method}, not of {recipe.method}")
    return config_type.from_options(
        **{name: getattr(recipe, name) for name in recipe.model_fields_set & config_type.model_fields.keys()}
    )


def get_option_syntax(name: str) -> OptionSyntax:
    """Return the text syntax of `name`, a field of `Recipe`."""
    metadata = Recipe.model_fields[name].metadata
    return next((item for item in metadata if isinstance(item, OptionSyntax)), OptionSyntax())
