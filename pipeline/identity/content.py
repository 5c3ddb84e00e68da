"""Hashes of content, and the cache that spares reading unchanged files again.

A stamp is what the file system says of some files. While it stays the same, so does their content. When it changes, as
it does in a copy, the files are read again, so a stamp alone never makes two things differ.
"""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from infra.errors import Fault, UserError
from infra.storage.files import Location, sha256_of, version_of, write_json
from pipeline.settings.site import cache_folder

_caches: list[Any] = []


def fingerprint(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def stamp_of(*files: Location) -> str:
    return fingerprint([(file.name, (status := file.stat()).st_size, version_of(status)) for file in files])


def remembered[Value](stamp: str, compute: Callable[[], Value]) -> Value:
    """What `compute` gave under this stamp, in any earlier command. It must be plain JSON."""
    with suppress(OSError, ValueError):
        return json.loads((cache_folder() / "identities" / stamp).read_bytes())
    return remember(stamp, compute())


def remember[Value](stamp: str, value: Value) -> Value:
    with suppress(Fault, UserError):  # a home folder may be full, or read-only on compute nodes
        write_json(cache_folder() / "identities" / stamp, value)
    return value


def file_sha256(file: Location) -> str:
    return remembered(stamp_of(file), lambda: sha256_of(file))


def once_per_command[**Arguments, Value](function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """For a look at inputs that many jobs of one command share."""
    _caches.append(cache(function))
    return _caches[-1]


def begin_command() -> None:
    for each in _caches:
        each.cache_clear()
