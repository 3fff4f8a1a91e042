"""Overwrite protection: without --force, a command replaces only unmodified files that camoquant wrote."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from camoquant._utils.errors import ArtifactError
from camoquant._utils.files import read_artifact
from camoquant.serialization.engine_file import EngineInfo, get_metadata_path, load_engine
from camoquant.serialization.onnx_file import get_data_path, is_graph_edited, load_onnx
from camoquant.serialization.report_file import get_report_path, read_result_metadata


@contextmanager
def wrap_replacement_errors(path: Path) -> Iterator[None]:
    """Convert an `ArtifactError` to one that refuses to replace `path` and suggests --force."""
    try:
        yield
    except ArtifactError as error:
        raise ArtifactError(
            f"Refusing to replace {path}. {error} Pass --force to replace it, or choose another output or --name."
        ) from error


def require_replaceable_onnx(path: Path) -> None:
    """Raise `ArtifactError` unless the ONNX file `path` and its external data are missing, empty or unmodified."""
    with wrap_replacement_errors(path):
        existing_file = load_onnx(path) if has_content(path) else None
        if existing_file and is_graph_edited(existing_file):
            raise ArtifactError("Its graph or its metadata was edited after `camoquant export` wrote it.")
        if has_content(data_path := get_data_path(path)) and not (existing_file and existing_file.info.external_sha256):
            raise ArtifactError(f"{data_path} exists, but is not the external data of that file.")


def require_replaceable_engine(path: Path) -> None:
    """Raise `ArtifactError` unless the engine `path` and its metadata are missing, empty or unmodified."""
    with wrap_replacement_errors(path):
        if has_content(path):
            load_engine(path)
        elif has_content(metadata_path := get_metadata_path(path)):
            EngineInfo.parse_json(read_artifact(metadata_path), metadata_path)


def list_stale_reports(path: Path, onnx_sha256: str, *, force: bool) -> list[Path]:
    """Return the path of `deploy`'s report beside `path`, if that report describes a different ONNX file.

    Args:
        path: The ONNX file or engine that will be replaced.
        onnx_sha256: The checksum of the new ONNX file, or of the new engine's source.
        force: Whether a file of a passing result may be replaced.

    Raises:
        ArtifactError: `path` belongs to a passing result for a different ONNX file, and `force` is not set.
    """
    metadata = read_result_metadata(report_path := get_report_path(path))
    if metadata is None or metadata.onnx_sha256 == onnx_sha256:
        return []
    if metadata.passed and path.exists() and not force:
        with wrap_replacement_errors(path):
            raise ArtifactError(f"It is part of the passing result in {report_path}, and the new model differs.")
    return [report_path]


def has_content(path: Path) -> bool:
    """Return whether `path` is a nonempty file. An empty file, such as one from `mktemp`, may be overwritten."""
    return path.is_file() and path.stat().st_size > 0
