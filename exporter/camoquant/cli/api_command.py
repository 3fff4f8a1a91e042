"""Execution of an API function as a command: its arguments, its output and its exit status."""

import logging
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import cached_property
from typing import Any

import click

import camoquant
from camoquant.cli import torchrun

EXIT_SUCCESS, EXIT_CHECK_FAILED, EXIT_ERROR = 0, 1, 2

ParameterSource = click.Parameter | Callable[[], Sequence[click.Parameter]]
"""A parameter, or a function that creates parameters and is too slow to call for the top-level help."""


class ApiCommand(click.Command):
    """A command that calls the function of the same name in `camoquant`, and prints the result."""

    def __init__(self, name: str, description: str, *parameter_sources: ParameterSource) -> None:
        """Declare the command.

        Args:
            name: The name of the command and of the function.
            description: The help text.
            *parameter_sources: The function's parameters. `--json` is appended.
        """
        super().__init__(name, callback=self._run_function, help=description)
        del self.params  # The base class's empty list would shadow the property.
        self._function_name = name
        json_option = click.Option(["--json", "as_json"], is_flag=True, help="Print the result as JSON.")
        self._parameter_sources: list[ParameterSource] = [*parameter_sources, json_option]

    @cached_property
    def params(self) -> list[click.Parameter]:  # type: ignore[override]
        """The command's parameters, created on first access."""
        return [
            parameter
            for source in self._parameter_sources
            for parameter in (source() if callable(source) else [source])
        ]

    def _run_function(self, as_json: bool, **parameter_values: Any) -> None:
        logger = logging.getLogger("camoquant")
        logger.handlers, logger.propagate = [logging.StreamHandler()], False
        logger.setLevel(logging.INFO)
        positional_names = {parameter.name for parameter in self.params if isinstance(parameter, click.Argument)}
        keyword_arguments = {
            name: value
            for name, value in parameter_values.items()
            if value not in (None, ()) or name in positional_names
        }
        try:
            with redirect_stdout(sys.stderr):  # Libraries and the user's model must not print into the result.
                if torchrun.is_distributed():
                    torchrun.configure_worker(self._function_name)
                    keyword_arguments["distributed"] = True
                result = getattr(camoquant, self._function_name)(**keyword_arguments)
        except (camoquant.CamoquantError, OSError) as error:
            click.echo(f"Error: {error}", err=True)
            sys.exit(EXIT_ERROR)
        except Exception:  # Python would exit with status 1, which is EXIT_CHECK_FAILED.
            traceback.print_exc()
            sys.exit(EXIT_ERROR)
        if torchrun.is_rank_zero():
            click.echo(result.model_dump_json(indent=1) if as_json else str(result))
        sys.exit(EXIT_SUCCESS if getattr(result, "passed", True) else EXIT_CHECK_FAILED)
