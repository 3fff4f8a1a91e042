"""Saving and loading of ONNX files with camoquant's metadata. This module does not import torch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from camoquant._utils.errors import ArtifactError, wrap_model_errors
from camoquant._utils.files import compute_sha256, read_artifact, write_files
from camoquant._utils.options import Precision
from camoquant._utils.records import VersionedRecord
from camoquant._utils.storage.journal import complete_commits
from camoquant._utils.storage.temporary import create_scratch_directory
from camoquant.data.processing import Processing
from camoquant.serialization.onnx_checksums import compute_graph_crc32, compute_weights_crc32
from camoquant.serialization.onnx_processing import extract_network, has_network_boundary
from camoquant.serialization.onnx_validation import get_node_attributes as get_node_attributes
from camoquant.serialization.onnx_validation import validate_graph

DOMAIN = "camoquant"
DOMAIN_VERSION = 1
METADATA_KEY = "camoquant"
PACKED_WEIGHT_SUFFIXES = (".weights", ".output_weights")
"""The name suffixes of the initializers that hold the weights of a low-bit matmul."""
MAX_INLINE_BYTES = 2_000_000_000
"""The maximum total size of inline weights. The remainder of protobuf's 2 GiB limit is reserved for the graph."""


class OnnxInfo(VersionedRecord):
    """The metadata that is stored in the ONNX file's `camoquant` metadata entry."""

    format_version: int = 7
    processing: Processing
    precision: Precision
    fused: bool = False
    """Whether operator fusion was applied. False in version 1. Like `float32_nodes`, it is informational."""
    float32_nodes: list[int] = []  # noqa: RUF012  (pydantic copies defaults)
    """The indices, in the calibrated graph, of the nodes whose measured range keeps them in FP32 in an FP16 file."""
    with_processing: bool = False
    """Whether the graph includes `processing`, so that it takes uint8 images and returns masks."""
    external_sha256: str | None = None
    """The checksum of the weights, if they are stored as external data."""
    weights_crc32: int | None = None
    """Verified on loading. None before version 4."""
    graph_crc32: int | None = None
    """Covers the graph and the other fields. An edited graph still loads, but `export` does not replace it."""


@dataclass(frozen=True)
class OnnxFile:
    """A loaded ONNX model, with its metadata and the SHA-256 of the file."""

    model: onnx.ModelProto
    """The network, with the inputs and outputs of its signature. It never includes processing nodes."""
    info: OnnxInfo
    sha256: str
    model_with_processing: onnx.ModelProto | None = None
    """The file's content if `info.with_processing` is set."""

    @property
    def stored_model(self) -> onnx.ModelProto:
        """The model as the file stores it, and as another program loads it."""
        return self.model_with_processing or self.model


def format_node_name(layer_name: str, node_type: str) -> str:
    """Return the ONNX node name for the node of `node_type` in the module `layer_name`."""
    return f"{layer_name}/{node_type}"


def list_custom_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Return the nodes of `model`'s main graph that are in camoquant's operator domain."""
    return [node for node in model.graph.node if node.domain == DOMAIN]


def get_data_path(path: Path) -> Path:
    """Return the path of the external data file for the ONNX file `path`."""
    return path.with_name(f"{path.name}.data")


def list_onnx_files(path: Path) -> list[Path]:
    """Return the paths that an export to `path` may write, in dependency order."""
    return [get_data_path(path), path]


def save_onnx(
    path: Path,
    model: onnx.ModelProto,
    processing: Processing,
    precision: Precision,
    *,
    fused: bool,
    float32_nodes: Sequence[int] = (),
    with_processing: bool = False,
) -> int:
    """Add the metadata to `model`, run the ONNX checker, and write the model.

    Args:
        path: The output file. Weights above `MAX_INLINE_BYTES` are written to `get_data_path(path)`.
        model: The model, which is modified in place.
        processing: The preprocessing and postprocessing configuration.
        precision: The floating-point precision of the model.
        fused: Whether operator fusion was applied.
        float32_nodes: See `OnnxInfo.float32_nodes`.
        with_processing: Whether `model` includes the processing nodes.

    Returns:
        The total number of bytes written.
    """
    external_sha256 = _compute_weights_sha256(model) if _requires_external_data(model) else None
    onnx_info = OnnxInfo(
        processing=processing,
        precision=precision,
        fused=fused,
        float32_nodes=list(float32_nodes),
        with_processing=with_processing,
        external_sha256=external_sha256,
        weights_crc32=compute_weights_crc32(model),
    )
    onnx_info = onnx_info.model_copy(update={"graph_crc32": _compute_graph_checksum(model, onnx_info)})
    model.metadata_props.add(key=METADATA_KEY, value=onnx_info.model_dump_json())
    with serialize_model(model, path.name) as bytes_or_path:
        with wrap_model_errors("The exported model is not valid ONNX"):
            onnx.checker.check_model(bytes_or_path, full_check=True)
        if isinstance(bytes_or_path, Path):
            bytes_by_path = {
                path.with_name(file_path.name): file_path.read_bytes() for file_path in bytes_or_path.parent.iterdir()
            }
        else:
            bytes_by_path = {path: bytes_or_path}
    write_files(bytes_by_path)
    return sum(map(len, bytes_by_path.values()))


@contextmanager
def serialize_model(model: onnx.ModelProto, filename: str = "model.onnx") -> Iterator[bytes | Path]:
    """Yield `model` as bytes or, above `MAX_INLINE_BYTES`, as the path of a temporary file named `filename`."""
    if not _requires_external_data(model):
        yield model.SerializeToString()
        return
    with create_scratch_directory() as scratch_directory:
        write_model_proto(path := Path(scratch_directory, filename), model)
        yield path


def write_model_proto(path: Path, model: onnx.ModelProto) -> None:
    """Write `model` to `path`, with external data above `MAX_INLINE_BYTES`.

    The write is not atomic, so `path` should be in a scratch directory.
    """
    try:
        if _requires_external_data(model):
            import onnx_ir as ir  # Imported lazily, because the import is slow.

            ir.save(ir.from_proto(model), path, external_data=get_data_path(path).name)
        else:
            onnx.save(model, path)
    except OSError as error:
        raise ArtifactError(f"Cannot write {path}: {error.strerror or error}.") from error


def load_onnx(path: Path) -> OnnxFile:
    """Load the ONNX file `path` with all its weights, and verify the weights and the node attributes.

    Raises:
        ArtifactError: The file is unreadable or corrupt, or `camoquant export` did not write it.
    """
    complete_commits(path.parent)
    content = read_artifact(path)
    try:
        model = onnx.load_from_string(content)
    except DecodeError as error:
        raise ArtifactError(f"{path} is truncated, or is not an ONNX file.") from error
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if METADATA_KEY not in metadata:
        raise ArtifactError(f"{path} was not written by `camoquant export`, so its preprocessing is unknown.")
    onnx_info = OnnxInfo.parse_json(metadata[METADATA_KEY], path)
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise ArtifactError(f"The weights beside {path} are missing or truncated: {error}") from error
    if onnx_info.external_sha256 and onnx_info.external_sha256 != _compute_weights_sha256(model):
        raise ArtifactError(f"The weights beside {path} are truncated, or belong to another export.")
    if onnx_info.weights_crc32 is not None and not _has_weights_crc32(model, onnx_info.weights_crc32):
        raise ArtifactError(f"The weights in {path} are damaged or changed: their checksum differs. Export it again.")
    validate_graph(path, model.graph, DOMAIN)
    if not onnx_info.with_processing:
        return OnnxFile(model, onnx_info, compute_sha256(content))
    if not has_network_boundary(model):
        raise ArtifactError(f"{path} was edited: its network cannot be separated from its processing. Export it again.")
    return OnnxFile(extract_network(model), onnx_info, compute_sha256(content), model)


def is_graph_edited(onnx_file: OnnxFile) -> bool:
    """Return whether the graph or metadata of `onnx_file` changed after export. Always False before version 4."""
    return onnx_file.info.graph_crc32 not in (None, _compute_graph_checksum(onnx_file.stored_model, onnx_file.info))


def list_stored_files(path: Path) -> list[Path]:
    """Return the ONNX file `path`, followed by the external data files that it references."""
    tensors = onnx.load(path, load_external_data=False).graph.initializer
    names = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return [path, *(path.parent / name for name in sorted(names))]


def _has_weights_crc32(model: onnx.ModelProto, expected_crc32: int) -> bool:
    try:
        return compute_weights_crc32(model) == expected_crc32
    except (KeyError, TypeError, ValueError):  # A tensor's data does not match its type or its shape.
        return False


def _compute_graph_checksum(model: onnx.ModelProto, onnx_info: OnnxInfo) -> int:
    """Return the CRC-32 of `model` and `onnx_info`. Defaults are excluded, so a new field does not change it."""
    metadata_json = onnx_info.model_dump_json(exclude={"format_version", "graph_crc32"}, exclude_defaults=True)
    return compute_graph_crc32(model, metadata_json)


def _requires_external_data(model: onnx.ModelProto) -> bool:
    return sum(len(tensor.raw_data) for tensor in model.graph.initializer) > MAX_INLINE_BYTES


def _compute_weights_sha256(model: onnx.ModelProto) -> str:
    return compute_sha256(
        "".join(sorted(compute_sha256(tensor.raw_data) for tensor in model.graph.initializer)).encode()
    )
