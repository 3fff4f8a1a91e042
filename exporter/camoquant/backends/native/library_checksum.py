"""Detection of a truncated or corrupt library in the compile cache, which would crash the process that loads it."""

import struct
import zlib
from contextlib import suppress
from pathlib import Path

from camoquant._utils.errors import ArtifactError
from camoquant._utils.files import write_files

ELF_MAGIC, ARCHIVE_MAGIC = b"\x7fELF", b"!<arch>\n"
ELF_HEADER = struct.Struct("<40xQ10xHH2x")
"""The offset, entry size and entry count of the section header table, which ends a 64-bit ELF file."""
ARCHIVE_MEMBER_HEADER = struct.Struct("48x10s2x")
"""The member's size, in decimal."""


def write_library_checksum(library_path: Path, content: bytes) -> None:
    """Write the CRC-32 and the length of `content` to the checksum file of `library_path`."""
    write_files({_get_checksum_path(library_path): _format_checksum(content)})


def is_library_intact(library_path: Path) -> bool:
    """Return whether `library_path` exists and matches its checksum file.

    A library that release 0.4 cached has no checksum file. One is written if the library's length matches its headers.
    """
    if not library_path.is_file():
        return False
    content, checksum_path = library_path.read_bytes(), _get_checksum_path(library_path)
    if checksum_path.is_file():
        return checksum_path.read_bytes() == _format_checksum(content)
    if not _has_declared_length(content):
        return False
    with suppress(ArtifactError):  # The cache may be read-only.
        write_library_checksum(library_path, content)
    return True


def _get_checksum_path(library_path: Path) -> Path:
    return library_path.with_name(f"{library_path.name}.crc32")


def _format_checksum(content: bytes) -> bytes:
    return f"{zlib.crc32(content):08x} {len(content)}\n".encode()


def _has_declared_length(content: bytes) -> bool:
    with suppress(struct.error, ValueError):
        if content.startswith(ELF_MAGIC):
            byte_offset, entry_size, entry_count = ELF_HEADER.unpack_from(content)
            return bool(0 < byte_offset + entry_size * entry_count <= len(content))
        if content.startswith(ARCHIVE_MAGIC):
            byte_offset = len(ARCHIVE_MAGIC)
            while byte_offset < len(content):
                member_size = abs(int(ARCHIVE_MEMBER_HEADER.unpack_from(content, byte_offset)[0]))
                byte_offset += ARCHIVE_MEMBER_HEADER.size + member_size + member_size % 2
            return byte_offset == len(content)
    return False
