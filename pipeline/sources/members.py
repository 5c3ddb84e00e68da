"""Locate each file in a tar or zip, so that any rank can read it by byte range without listing the archive again."""

import os
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

from infra.errors import UserError
from infra.storage.files import Location
from infra.storage.ranges import RangeReader

IN_A_TAR = -1
MOST_TAR_PADDING = 2**20 + 2 * tarfile.BLOCKSIZE
"""A tar ends with zeros. More than this many indicate an unfinished download into preallocated space."""
_BLOCK, _END = tarfile.BLOCKSIZE, bytes(tarfile.BLOCKSIZE)
_ZIP_HEADER = struct.Struct("<26xHH")


class Member(NamedTuple):
    name: str
    size: int
    offset: int
    """The offset of the content in a tar, or of the local header in a zip."""
    stored_size: int
    method: int = IN_A_TAR
    crc32: int = 0


def tar_members(stream: IO[bytes], start: int, stop: int, place: object) -> Iterator[Member]:
    """List the tar in a byte range. Only unusual headers go to tarfile, which would take a minute for ImageNet."""
    while start + _BLOCK <= stop:
        stream.seek(start)
        if (header := stream.read(_BLOCK)) == _END:
            if stop - start > MOST_TAR_PADDING:
                break
            return
        try:
            is_file, name, size, offset = _plain(header, start) or _unusual(stream, start, place)
        except (ValueError, tarfile.TarError):
            break
        if is_file:
            yield Member(name.removeprefix("./").lstrip("/"), size, offset, size)
        start = offset + size + -size % _BLOCK
    raise UserError(f"{place} is damaged or cut short, or is not a plain tar. Copy it again.")


def _plain(header: bytes, start: int) -> tuple[bool, str, int, int] | None:
    """Parse the header of a regular file with a short name. Return None for any other header."""
    if header[156] != ord("0") or header[345] or header[124] > ord("7"):
        return None
    return True, os.fsdecode(header[:100].partition(b"\0")[0]), int(header[124:135], 8), start + _BLOCK


def _unusual(stream: IO[bytes], start: int, place: object) -> tuple[bool, str, int, int]:
    stream.seek(start)
    if not (info := tarfile.TarFile(fileobj=stream).next()):
        raise tarfile.ReadError
    if info.issym() or info.islnk():
        raise UserError(
            f"{place} holds a link, {info.name}. Pack the files themselves, with `tar -h --hard-dereference`."
        )
    return info.isfile(), info.name, info.size * info.isfile(), info.offset_data


def zip_members(stream: IO[bytes], place: object) -> Iterator[Member]:
    try:
        listed = zipfile.ZipFile(stream).infolist()
    except zipfile.BadZipFile:
        raise UserError(f"{place} is damaged or cut short, or is not a zip. Copy it again.") from None
    for info in listed:
        if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UserError(f"{place} is encrypted, or packed by another method than deflate. Unpack it first.")
        # Without the UTF-8 flag, which `zip` does not set, zipfile decodes names as code page 437.
        name = info.filename if info.flag_bits & 0x800 else os.fsdecode(info.orig_filename.encode("cp437"))
        if not (name := name.replace("\\", "/").removeprefix("./").lstrip("/")).endswith("/"):
            yield Member(name, info.file_size, info.header_offset, info.compress_size, info.compress_type, info.CRC)


def read_member(reader: RangeReader, file: Location, member: Member) -> bytes:
    """Read one member. Raises ValueError if it is damaged."""
    if member.method == IN_A_TAR:
        return reader.read(file, member.offset, member.size)
    try:
        start = (
            member.offset
            + _ZIP_HEADER.size
            + sum(_ZIP_HEADER.unpack(reader.read(file, member.offset, _ZIP_HEADER.size)))
        )
        content = reader.read(file, start, member.stored_size)
        if member.method == zipfile.ZIP_DEFLATED:
            content = zlib.decompressobj(-zlib.MAX_WBITS).decompress(content, member.size + 1)
    except (struct.error, zlib.error) as error:
        raise ValueError(error) from None
    if zlib.crc32(content) != member.crc32:
        raise ValueError("it does not match its checksum")
    return content
