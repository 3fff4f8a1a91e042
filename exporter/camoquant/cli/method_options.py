"""The command-line options of the quantization methods, derived from the fields of their configs."""

from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import click

from camoquant._utils.options import order_patterns_by_last_occurrence
from camoquant.quantization.methods.registry import METHOD_CONFIGS
from camoquant.quantization.recipe import Recipe, get_option_syntax


def create_method_options() -> list[click.Option]:
    """Return one option for each field of `Recipe`. An omitted option is None or empty, so a recipe file can set it."""
    return [_create_option(name) for name in Recipe.model_fields]


def _create_option(name: str) -> click.Option:
    field, syntax = Recipe.model_fields[name], get_option_syntax(name)
    flag = syntax.flag or f"--{name.replace('_', '-')}"
    click_settings = {"type": syntax.parse_text} if syntax.parse_text else _get_click_settings(field.annotation)
    if click_settings.get("is_flag") and field.default:
        flag += f"/--no-{flag.removeprefix('--')}"
    methods = [method for method, config_type in METHOD_CONFIGS.items() if name in config_type.model_fields]
    default_text = syntax.default_text or _format_default(field.default)
    help_parts: list[Any] = [
        field.description,
        click_settings.get("multiple") and "May be repeated.",
        0 < len(methods) < len(METHOD_CONFIGS) and f"Only for {' and '.join(methods)}.",
        default_text and f"[default: {default_text}]",
    ]
    return click.Option([flag, name], metavar=syntax.metavar, help=" ".join(filter(None, help_parts)), **click_settings)


def _get_click_settings(annotation: Any) -> dict[str, Any]:
    """Return the keywords of `click.Option` that parse a value of the type `annotation`. The config validates it."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType, Annotated):
        return _get_click_settings(next(argument for argument in arguments if argument is not NoneType))
    if origin is Literal:
        return {"type": click.Choice(arguments) if isinstance(arguments[0], str) else type(arguments[0])}
    if origin is dict:
        return {"multiple": True, "callback": _parse_assignments}
    if origin in (tuple, list):
        is_variadic = origin is list or arguments[-1] is ...
        return _get_click_settings(arguments[0]) | ({"multiple": True} if is_variadic else {"nargs": len(arguments)})
    if annotation is bool:
        return {"is_flag": True, "default": None}
    return {"type": annotation if annotation in (int, float) else str}


def _format_default(default: object) -> str | None:
    if isinstance(default, bool) or not isinstance(default, str | int | float):
        return None
    return f"{default:g}" if isinstance(default, float) else str(default)


def _parse_assignments(
    _context: click.Context, option: click.Parameter, assignments: tuple[str, ...]
) -> dict[str, str] | None:
    pairs = []
    for assignment in assignments:
        key, _, value = assignment.rpartition("=")
        if not key:
            raise click.BadParameter(f"expected the form {option.metavar or 'KEY=VALUE'}, but got {assignment}")
        pairs.append((key, value))
    return order_patterns_by_last_occurrence(pairs) or None
