"""Content hashes, and a cache that avoids reading unchanged files again.

A stamp is a hash of files' metadata. While it stays the same, their content is assumed unchanged. When it changes, as
it does in a copy, the files are hashed again, so a different stamp alone never makes two inputs differ.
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
    """Return the value cached on disk under `stamp`, or compute and cache it. The value must be plain JSON."""
    with suppress(OSError, ValueError):
        return json.loads((cache_folder() / "identities" / stamp).read_bytes())
    return remember(stamp, compute())


def remember[Value](stamp: str, value: Value) -> Value:
    with suppress(Fault, UserError):  # the home folder may be full, or read-only on compute nodes
        write_json(cache_folder() / "identities" / stamp, value)
    return value


def file_sha256(file: Location) -> str:
    return remembered(stamp_of(file), lambda: sha256_of(file))


def once_per_command[**Arguments, Value](function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """Cache a function until `begin_command`, so that the jobs of one command inspect shared inputs only once."""
    _caches.append(cache(function))
    return _caches[-1]


def begin_command() -> None:
    for each in _caches:
        each.cache_clear()
