"""The checksums in config.pbtxt, which distinguish unmodified generated files from edited or third-party ones."""

import json
from collections.abc import Mapping
from pathlib import Path

from camoquant._utils.errors import ArtifactError
from camoquant._utils.files import compute_sha256, read_artifact
from camoquant._utils.storage.temporary import TEMPORARY_NAME_PATTERN
from camoquant.backends.triton.model_files import FILE_PATTERNS

CONFIG_FILENAME = "config.pbtxt"
GENERATED_FILE_HEADER = b"# Written by camoquant triton.\n"
CHECKSUMS_PREFIX = b"# SHA-256: "


def prepend_checksums(config: bytes, contents: Mapping[str, bytes]) -> bytes:
    """Prepend the checksums of `config` and of the version directory's `contents`, as a comment."""
    checksums = {name: compute_sha256(content) for name, content in {CONFIG_FILENAME: config, **contents}.items()}
    return GENERATED_FILE_HEADER + CHECKSUMS_PREFIX + json.dumps(checksums).encode() + b"\n" + config


def list_model_files(version_directory: Path) -> list[Path]:
    """Return the existing files in `version_directory` that `triton` replaces or deletes."""
    return sorted({path for pattern in FILE_PATTERNS for path in version_directory.glob(pattern)})


def require_unchanged_model(version_directory: Path) -> None:
    """Raise ArtifactError unless the model of `version_directory` is absent or unmodified since `triton` wrote it."""
    model_directory = version_directory.parent
    config_path = model_directory / CONFIG_FILENAME
    content = read_artifact(config_path) if config_path.is_file() else b""
    if not content.startswith(GENERATED_FILE_HEADER):
        relative_paths = (path.relative_to(model_directory) for path in model_directory.rglob("*") if path.is_file())
        if any(not any(map(TEMPORARY_NAME_PATTERN.fullmatch, path.parts)) for path in relative_paths):
            raise ArtifactError("The directory contains a model that camoquant did not write.")
        return
    checksum_line, _, config = content.removeprefix(GENERATED_FILE_HEADER).partition(b"\n")
    try:
        checksums = dict(json.loads(checksum_line.removeprefix(CHECKSUMS_PREFIX)))
    except (ValueError, TypeError) as error:
        raise ArtifactError(f"{config_path} has no checksums: it was edited, or is from camoquant 0.4.") from error
    for path in (config_path, *list_model_files(version_directory)):
        if compute_sha256(config if path == config_path else read_artifact(path)) != checksums.get(path.name):
            raise ArtifactError(f"{path} was edited or added after `camoquant triton` wrote the model.")
