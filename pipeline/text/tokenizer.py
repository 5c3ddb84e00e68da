"""Any Hugging Face tokenizer, with the markers that go around a document."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain
from typing import Any

import numpy as np

from dit.weights.hub import from_pretrained
from infra.errors import UserError
from pipeline.manifests import fingerprint
from pipeline.settings.text import EMBEDDED_TOKENIZER
from pipeline.sources.source import DATA


@dataclass(frozen=True)
class Tokenizer:
    name: str
    backend: Any
    bos: int
    eos: int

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
        """Nothing is added."""
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_documents(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """BOS, tokens and EOS of each, in one array, and where each begins."""
        documents = [ids for ids in self.encode(texts) if ids]
        bounds = np.cumsum([0, *(len(ids) + 2 for ids in documents)])
        marked = chain.from_iterable(part for ids in documents for part in ((self.bos,), ids, (self.eos,)))
        return np.fromiter(marked, self.dtype, bounds[-1]), bounds[:-1]

    def decode(self, rows: Sequence[Sequence[int]]) -> list[str]:
        """Markers are kept."""
        return self.backend.decode_batch(rows, skip_special_tokens=False)


@cache
def load_tokenizer(name: str, reads_markers: bool = False) -> Tokenizer:
    """Unless it `reads_markers`, a document that merely quotes `<|endoftext|>` does not end there."""
    from transformers import AutoTokenizer

    loaded = from_pretrained(AutoTokenizer, str(DATA / "prose-bpe") if name == EMBEDDED_TOKENIZER else name)
    eos = loaded.sep_token_id if loaded.eos_token_id is None else loaded.eos_token_id
    if eos is None or not hasattr(loaded, "backend_tokenizer"):
        raise UserError(f"The tokenizer {name} needs a tokenizer.json and an end-of-text token. Choose another.")
    backend = loaded.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = not reads_markers
    bos = next(marker for marker in (loaded.bos_token_id, loaded.cls_token_id, eos) if marker is not None)
    return Tokenizer(name, backend, bos, eos)
