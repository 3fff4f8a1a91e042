"""The files of one `deploy` result, which are replaced together."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from camoquant._utils.errors import ArtifactError, SettingError
from camoquant._utils.options import CALIBRATED_DIRECTORY_NAME, ENGINES_DIRECTORY_NAME
from camoquant._utils.storage.transaction import Transaction, open_transaction, wrap_write_errors
from camoquant.serialization.calibrated_directory import MANIFEST_FILENAME, prepare_directory_commit
from camoquant.serialization.engine_file import list_engine_files
from camoquant.serialization.onnx_file import list_onnx_files
from camoquant.serialization.replacement import (
    has_content,
    require_replaceable_engine,
    require_replaceable_onnx,
    wrap_replacement_errors,
)
from camoquant.serialization.report_file import ResultMetadata, read_result_metadata

FAILED_SUFFIX = ".failed"


@dataclass(frozen=True)
class ResultPaths:
    """The output paths of one `deploy` result."""

    name: str
    engines_directory: Path
    calibrated_directory: Path | None
    """None if an existing directory is deployed, which is then not part of the result."""

    @property
    def onnx_file(self) -> Path:
        return self.engines_directory / f"{self.name}.onnx"

    @property
    def engine_file(self) -> Path:
        return self.engines_directory / f"{self.name}.engine"

    @property
    def report_file(self) -> Path:
        return self.engines_directory / f"{self.name}.html"

    def get_failed_paths(self) -> "ResultPaths":
        """Return the output paths for a failed run, in directories whose names end in `FAILED_SUFFIX`.

        The file names are unchanged, because the engine's metadata and the ONNX file refer to other files by name.
        """
        directory_name = self.name + FAILED_SUFFIX
        calibrated_directory = self.calibrated_directory
        return ResultPaths(
            self.name,
            self.engines_directory / directory_name,
            calibrated_directory and calibrated_directory.with_name(directory_name),
        )


def get_result_paths(output_directory: Path, name: str, *, has_calibration: bool) -> ResultPaths:
    """Return the output paths of a result.

    Args:
        output_directory: The parent of the engines directory and of the calibration cache.
        name: The stem of the result's files, without a directory.
        has_calibration: Whether the result includes a new calibrated directory.

    Raises:
        SettingError: `name` is not a valid file name, or has the reserved suffix `FAILED_SUFFIX`.
    """
    if name in ("", ".", "..") or any(character in name for character in "/\\\0"):
        raise SettingError(
            f"name: expected a file name without a directory, but got {name!r}. Set the directory with -o."
        )
    if has_calibration and name.endswith(FAILED_SUFFIX):
        raise SettingError(f"name: the suffix {FAILED_SUFFIX} is reserved for failed runs, but got {name!r}.")
    return ResultPaths(
        name,
        output_directory / ENGINES_DIRECTORY_NAME,
        output_directory / CALIBRATED_DIRECTORY_NAME / name if has_calibration else None,
    )


def check_existing_result(paths: ResultPaths, input_checksums: Mapping[str, str]) -> ResultMetadata | None:
    """Return the metadata of the passing result at `paths`, or None if there is no passing result.

    Raises:
        ArtifactError: A run whose inputs have `input_checksums` may not overwrite `paths`.
    """
    with wrap_replacement_errors(paths.report_file):
        metadata = read_result_metadata(paths.report_file)
        if metadata is None and has_content(paths.report_file):
            raise ArtifactError(
                "It does not record its inputs: it was edited, or written by another tool or by camoquant 0.4."
            )
        passing_metadata = metadata if metadata and metadata.passed and paths.onnx_file.exists() else None
        if passing_metadata and (
            changed_inputs := [
                name for name in input_checksums if passing_metadata.inputs.get(name) != input_checksums[name]
            ]
        ):
            raise ArtifactError(
                f"It reports a passing result of other inputs. These differ: {', '.join(changed_inputs)}."
            )
    require_replaceable_onnx(paths.onnx_file)
    require_replaceable_engine(paths.engine_file)
    return passing_metadata


class StagedResult:
    """A result that is written to `staged_paths`, and that `transaction` then commits to `paths`."""

    def __init__(self, paths: ResultPaths, transaction: Transaction) -> None:
        self.paths = paths
        self._transaction = transaction
        calibrated_directory = paths.calibrated_directory
        self.staged_paths = replace(
            paths,
            engines_directory=transaction.get_staged_path(paths.report_file).parent,
            calibrated_directory=calibrated_directory
            and transaction.get_staged_path(calibrated_directory / MANIFEST_FILENAME).parent,
        )

    def commit(self) -> None:
        """Commit the staged files. Files of the earlier result without a staged version are deleted."""
        self._transaction.commit(self._list_files())

    def commit_as_failed(self, *, calibration_only: bool = False) -> None:
        """Commit to `paths.get_failed_paths()` instead, which preserves the result at `paths`.

        With `calibration_only`, only the calibrated directory is committed.
        """
        with stage_result(self.paths.get_failed_paths()) as failed_result:
            for path in self._list_files():
                staged_path = self._transaction.get_staged_path(path)
                is_calibration = staged_path.parent == self.staged_paths.calibrated_directory
                directory = (
                    failed_result.staged_paths.calibrated_directory
                    if is_calibration
                    else failed_result.staged_paths.engines_directory
                )
                if directory and staged_path.exists() and (is_calibration or not calibration_only):
                    with wrap_write_errors(directory):
                        shutil.move(staged_path, directory / staged_path.name)
            failed_result.commit()

    def _list_files(self) -> list[Path]:
        calibrated_directory = self.paths.calibrated_directory
        calibration_files = (
            prepare_directory_commit(calibrated_directory, self._transaction) if calibrated_directory else []
        )
        return [*calibration_files, *_list_deployed_files(self.paths)]


@contextmanager
def stage_result(paths: ResultPaths) -> Iterator[StagedResult]:
    """Yield a staged result for `paths`, holding the locks that `quantize`, `export` and `build` use for the files."""
    manifest_paths = [paths.calibrated_directory / MANIFEST_FILENAME] if paths.calibrated_directory else []
    with open_transaction([*manifest_paths, *_list_deployed_files(paths)]) as transaction:
        yield StagedResult(paths, transaction)


def _list_deployed_files(paths: ResultPaths) -> list[Path]:
    return [*list_onnx_files(paths.onnx_file), *list_engine_files(paths.engine_file), paths.report_file]
