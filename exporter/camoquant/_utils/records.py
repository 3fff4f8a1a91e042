"""Pydantic base classes for all data that is stored or reported as JSON."""

import reprlib
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from camoquant._utils.errors import ArtifactError, SettingError


class Record(BaseModel):
    """An immutable model that is validated on construction and on deserialization."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")

    @classmethod
    def from_options(cls, **options: Any) -> Self:
        """Create a record from the user's `options`, where None selects the default.

        Raises:
            SettingError: An option is invalid.
        """
        try:
            return cls(**{name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            raise SettingError(_format_first_error(error)) from error

    @classmethod
    def parse_json(cls, text: str | bytes, source_name: object) -> Self:
        """Deserialize `text`, or raise an `ArtifactError` that names `source_name`, the file that `text` came from."""
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            error_details = error.errors()[0]
            is_scalar = error_details["loc"] and isinstance(error_details["input"], str | int | float)
            value_note = f" (the value is {reprlib.repr(error_details['input'])})" if is_scalar else ""
            raise ArtifactError(f"{source_name} is damaged: {_format_first_error(error)}{value_note}") from error


class VersionedRecord(Record):
    """A record at the root of a stored file."""

    format_version: int = 1

    @classmethod
    def parse_json(cls, text: str | bytes, source_name: object) -> Self:
        stored_version = _VersionHeader.parse_json(text, source_name).format_version
        if stored_version > cls.model_fields["format_version"].default:
            raise ArtifactError(f"{source_name} has format version {stored_version}. Upgrade camoquant to open it.")
        return super().parse_json(text, source_name)


class _VersionHeader(Record):
    model_config = ConfigDict(extra="ignore")
    format_version: int


def _format_first_error(error: ValidationError) -> str:
    error_details = error.errors()[0]
    field_path = ".".join(map(str, error_details["loc"]))
    message = error_details["msg"].removeprefix("Value error, ")
    return f"{field_path}: {message}" if field_path else message
