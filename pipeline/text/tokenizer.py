"""Wrap any Hugging Face tokenizer, with the BOS and EOS tokens that go around a document."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import batched, chain
from pathlib import Path
from typing import Any

import numpy as np

from dit.weights.hub import from_pretrained
from infra.errors import UserError
from pipeline.identity.content import fingerprint
from pipeline.identity.networks import tokenizer_identity
from pipeline.settings.text import EMBEDDED_TOKENIZER
from pipeline.sources.source import DATA
from pipeline.text.long_documents import LONGEST_AT_ONCE, stretches


@dataclass(frozen=True)
class Tokenizer:
    name: str
    backend: Any
    bos: int
    eos: int
    identity: str | None

    @cached_property
    def vocabulary(self) -> int:
        return 1 + max(self.backend.get_vocab().values())

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.backend.get_vocab())

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(self.vocabulary - 1).newbyteorder("<")

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenize the texts without adding special tokens."""
        rows = self._encode_whole([text if len(text) <= LONGEST_AT_ONCE else "" for text in texts])
        for row, text in zip(rows, texts, strict=True):
            for batch in batched(stretches(text, self._encode_whole), 4) if len(text) > LONGEST_AT_ONCE else ():
                for stretch, ids in zip(batch, self._encode_whole([each.text for each in batch]), strict=True):
                    row += ids[stretch.context_tokens :]
        return rows

    def _encode_whole(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_documents(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the documents as one array, each between BOS and EOS, and the offset at which each begins."""
        documents = [ids for ids in self.encode(texts) if ids]
        bounds = np.cumsum([0, *(len(ids) + 2 for ids in documents)])
        marked = chain.from_iterable(part for ids in documents for part in ((self.bos,), ids, (self.eos,)))
        return np.fromiter(marked, self.dtype, bounds[-1]), bounds[:-1]

    def decode(self, rows: Sequence[Sequence[int]]) -> list[str]:
        """Decode the rows, keeping special tokens."""
        return self.backend.decode_batch(rows, skip_special_tokens=False)


def load_tokenizer(name: str, reads_markers: bool = False) -> Tokenizer:
    """Load a tokenizer. Unless `reads_markers` is set, `<|endoftext|>` in a document is tokenized as plain text."""
    return _load(name, reads_markers, identity_of(name))


@cache
def _load(name: str, reads_markers: bool, version: str | None) -> Tokenizer:
    from transformers import AutoTokenizer

    if Path(name).is_absolute() and not Path(name).exists():
        raise UserError(f"The tokenizer {name} does not exist here. Copy it there, or give its place.")
    loaded = from_pretrained(AutoTokenizer, _place(name), "tokenizer.json")
    eos = loaded.sep_token_id if loaded.eos_token_id is None else loaded.eos_token_id
    if eos is None or not hasattr(loaded, "backend_tokenizer"):
        raise UserError(f"The tokenizer {name} needs a tokenizer.json and an end-of-text token. Choose another.")
    backend = loaded.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = not reads_markers
    bos = next(marker for marker in (loaded.bos_token_id, loaded.cls_token_id, eos) if marker is not None)
    return Tokenizer(name, backend, bos, eos, identity_of(name))


def identity_of(name: str) -> str | None:
    return tokenizer_identity(_place(name))


def check_tokenizer(wanted: str, data: object, made: dict[str, Any]) -> None:
    """Check that the shards in `data`, whose settings are `made`, were written with the wanted tokenizer."""
    used, identity = made["tokenizer"], made.get("inputs", {}).get("tokenizer")
    if used != wanted and not (identity and identity == identity_of(wanted)):
        raise UserError(
            f"The recipe is for the tokenizer {wanted}, but {data} was made with {used}. "
            f"Tokenize with --tokenizer {wanted}, or train with --tokenizer {used}."
        )


def _place(name: str) -> str:
    return str(DATA / "prose-bpe") if name == EMBEDDED_TOKENIZER else name
