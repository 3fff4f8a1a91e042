"""The metadata at the end of `deploy`'s HTML report.

The report is committed last, so its presence implies that the result is complete.
"""

import re
from pathlib import Path

from camoquant._utils.errors import ArtifactError
from camoquant._utils.files import read_artifact
from camoquant._utils.records import VersionedRecord
from camoquant._utils.storage.transaction import wrap_write_errors

_METADATA_COMMENT_PATTERN = re.compile(rb"^<!-- camoquant-result (\{.*\}) -->\s*\Z", re.MULTILINE)


class ResultMetadata(VersionedRecord):
    """The pass status of a `deploy` run, with the checksums of its inputs and its ONNX file."""

    passed: bool
    inputs: dict[str, str]
    """The SHA-256 of each input, by the name that error messages use."""
    onnx_sha256: str


def get_report_path(artifact_path: Path) -> Path:
    """Return the report path of the result that `artifact_path`, an ONNX file or an engine, may belong to."""
    return artifact_path.with_suffix(".html")


def append_result_metadata(report_path: Path, metadata: ResultMetadata) -> None:
    """Append `metadata` as an HTML comment to `report_path`, which must be a staged path."""
    with wrap_write_errors(report_path), report_path.open("ab") as file:
        file.write(f"\n<!-- camoquant-result {metadata.model_dump_json()} -->\n".encode())


def read_result_metadata(report_path: Path) -> ResultMetadata | None:
    """Return the metadata in `report_path`, or None if the file is missing or has no valid metadata.

    A file from another tool or from release 0.4 has no metadata.
    """
    match = _METADATA_COMMENT_PATTERN.search(read_artifact(report_path)) if report_path.is_file() else None
    try:
        return ResultMetadata.parse_json(match[1], report_path) if match else None
    except ArtifactError:
        return None
