"""Deserialization of a checkpoint. No class or function that the file names is imported or called."""

import pickle
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from camoquant._utils.errors import ModelError

STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "ComplexFloatStorage": torch.complex64,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


def read_checkpoint(path: Path) -> Any:
    """Deserialize the checkpoint at `path`. Objects other than tensors and built-in containers become inert stubs."""
    if path.suffix == ".safetensors":
        return load_file(path)
    with path.open("rb") as file:
        is_zip = file.read(4) == b"PK\x03\x04"
        if not is_zip:
            file.seek(0)
            return _read_legacy_format(file, path)
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Emitted for pickle protocols above 2.
            return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        return _read_zip_format(path)


class _Stub(dict):
    """A placeholder for any pickled object. It retains the object's items and attributes, which may be tensors."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> "_Stub":
        return _Stub()

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict) and not self:
            self.update(state)

    def append(self, item: Any) -> None:
        self[len(self)] = item


class _StubUnpickler(pickle.Unpickler):
    """An unpickler that reconstructs tensors and mappings, and replaces every other class with `_Stub`."""

    def __init__(self, file: IO[bytes], read_storage: Callable[[str, int], bytearray]) -> None:
        super().__init__(file, encoding="latin1")
        self._read_storage = read_storage
        self._storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        """Return a new callable on each call, so that a pickle that sets attributes on it modifies no shared state."""
        match module, name:
            case "collections", "OrderedDict":
                return lambda items=(): _create_mapping(items)
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: _create_tensor(*arguments[:4])
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch._tensor", "_rebuild_from_type_v2":
                return lambda rebuild_tensor, _, arguments, state: rebuild_tensor(*arguments)
            case "torch" | "torch.cuda", _ if name in STORAGE_DTYPES:
                return STORAGE_DTYPES[name]
        return type("Stub", (_Stub,), {})

    def persistent_load(self, identifier: Any) -> Any:
        if identifier[0] != "storage" or not isinstance(identifier[1], torch.dtype):
            return type("Stub", (_Stub,), {})
        _, dtype, key, _, element_count, *view_metadata = identifier
        if any(view_metadata):
            raise pickle.UnpicklingError("storage views, from before PyTorch 0.4, are not supported")
        if key not in self._storages:
            content = self._read_storage(key, element_count * dtype.itemsize)
            self._storages[key] = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
        return self._storages[key]


def _create_mapping(items: Any) -> _Stub:
    mapping = _Stub()
    mapping.update(items)
    return mapping


def _create_tensor(storage: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """Return a view of `storage`, whose bounds `as_strided` checks, or a stub if `storage` is not a tensor."""
    return torch.as_strided(storage, shape, strides, offset) if isinstance(storage, Tensor) else _Stub()


def _read_zip_format(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        root_directory = archive.namelist()[0].partition("/")[0]
        if (
            f"{root_directory}/byteorder" in archive.namelist()
            and archive.read(f"{root_directory}/byteorder") != b"little"
        ):
            raise ModelError(f"{path} is big-endian and holds Python objects. Save only its state dict.")
        with archive.open(f"{root_directory}/data.pkl") as file:
            return _StubUnpickler(file, lambda key, _: bytearray(archive.read(f"{root_directory}/data/{key}"))).load()


def _read_legacy_format(file: IO[bytes], path: Path) -> Any:
    """Read the format before PyTorch 1.6: five pickles, then each storage's 8-byte element count and its elements."""
    storages: dict[str, bytearray] = {}
    file_size = path.stat().st_size

    def allocate_storage(key: str, byte_count: int) -> bytearray:
        if byte_count + sum(map(len, storages.values())) > file_size:
            raise EOFError(f"the file is truncated at {file_size} bytes")
        return storages.setdefault(key, bytearray(byte_count))

    def read_pickle() -> Any:
        return _StubUnpickler(file, allocate_storage).load()

    if file.read(1) != pickle.PROTO or file.seek(0) or read_pickle() != torch.serialization.MAGIC_NUMBER:
        raise ModelError(f"{path} is not a checkpoint: expected the output of torch.save, or a .safetensors file.")
    _version, _system_info, checkpoint, storage_keys = (read_pickle() for _ in range(4))
    if sorted(storage_keys) != sorted(storages):
        raise pickle.UnpicklingError("the storage keys do not match the tensors, or a dtype is not supported")
    for key in storage_keys:
        if len(file.read(8)) + file.readinto(storages[key]) != 8 + len(storages[key]):  # type: ignore[attr-defined]
            raise EOFError(f"the file is truncated at {file_size} bytes")
    return checkpoint
