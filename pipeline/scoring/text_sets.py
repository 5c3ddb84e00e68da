"""Open texts for scoring from sample shards, or from a JSON Lines file written by any model."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from infra.errors import UserError
from infra.storage.files import Location
from pipeline.folders.manifests import verify
from pipeline.identity.content import fingerprint
from pipeline.shards.format import ShardManifest
from pipeline.shards.texts import read_texts
from pipeline.text import readers


@dataclass(frozen=True)
class TextSet:
    texts: list[str]
    identity: str
    tokens: list[np.ndarray] | None = None
    """The token ids that the model generated, if they are known."""
    settings: dict[str, Any] | None = None


def open_text_set(location: Location, column: str) -> TextSet:
    if location.is_file():
        texts = [readers.unix_lines(text) for text in readers.lines(location, 0, None, column)]
        found = TextSet(texts, fingerprint(texts))
    else:
        manifest = ShardManifest.read_whole(location, "texts")
        verify(location, manifest.shards, manifest.remedy, checksum=True)
        texts, tokens = map(list, zip(*read_texts(location, manifest), strict=True))
        found = TextSet(texts, manifest.identity, tokens, manifest.settings)
    if len(texts) < 2:
        raise UserError(f"A score needs at least 2 samples, but {location} has {len(texts)}.")
    return found
