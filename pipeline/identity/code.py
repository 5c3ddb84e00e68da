"""The version of our code. A change is recorded and mentioned, but refuses nothing: an upgrade must not void a run."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from pydantic import BaseModel

import dit
import infra
import pipeline

PACKAGES = tuple(Path(package.__path__[0]) for package in (dit, infra, pipeline))


class Code(BaseModel, frozen=True):
    version: str | None
    sources: dict[str, str]
    """A hash of the Python files of each folder, such as dit/models."""
    from_step: int = 0


@cache
def current_code() -> Code:
    digests: dict[str, hashlib._Hash] = {}
    for package in PACKAGES:
        for file in sorted(package.rglob("*.py")):
            folder = "/".join(file.relative_to(package.parent).parts[:-1][:2])
            digests.setdefault(folder, hashlib.sha256()).update(file.read_bytes())
    release = None
    with suppress(PackageNotFoundError):  # a checkout that was never installed
        release = version("dit-suite")
    return Code(version=release, sources={folder: digest.hexdigest()[:12] for folder, digest in digests.items()})


def changes_since(history: Sequence[Code]) -> str:
    """A sentence to append, or nothing. Format 1 did not record the code."""
    if not history:
        return ""
    before, now = history[-1].sources, current_code().sources
    changed = sorted(folder for folder in before.keys() | now.keys() if before.get(folder) != now.get(folder))
    return f" The code has changed since it was written, in {', '.join(changed)}." if changed else ""
