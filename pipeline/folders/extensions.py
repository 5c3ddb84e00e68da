"""A run keeps a copy of its extensions, but no command runs code that it merely finds beside weights.

What this user has trained with is also kept in their own cache, and only from there is it taken unasked.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress

from dit.components import Choice, Extension
from dit.errors import ComponentError
from dit.models.config import ModelConfig
from dit.weights.native import recorded_copy
from infra.compiled import store
from infra.storage.files import Location, write_bytes
from pipeline.settings.site import cache_folder


def record(run: Location, choices: Iterable[Choice]) -> None:
    for choice in choices:
        assert choice.extension
        write_bytes(recorded_copy(run, choice), source := choice.extension.source.encode())
        store(cache_folder() / "extensions" / choice.sha256 / choice.file, source)


def with_trusted(config: ModelConfig, named: Collection[Extension]) -> tuple[Extension, ...]:
    """Put before the named files those that the model needs, as far as this user has trained with them."""
    found = []
    for choice in config.components.values():
        with suppress(ComponentError):
            found.append(Extension.read(cache_folder() / "extensions" / choice.sha256 / choice.file))
    return tuple(dict.fromkeys([*(file for file in found if file not in named), *named]))
