"""The `dit tokenize` stage turns documents into token shards."""

import hashlib
import os
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, Self

from infra.background import prefetch
from infra.launch.jobs import Job, Machines, Plan
from infra.launch.rank import Rank
from infra.storage.files import Location
from infra.storage.lease import Lease
from infra.telemetry import gauges
from infra.telemetry.terminal import say
from pipeline.folders.output import Output, check_outside, stored_settings
from pipeline.identity import format_1
from pipeline.identity.content import fingerprint, remembered
from pipeline.identity.differences import inputs
from pipeline.settings.text import TokenizeSettings
from pipeline.shards import tokens
from pipeline.shards.format import Example
from pipeline.shards.pieces import Guard, Pieces, count_receipts
from pipeline.text.corpus import Corpus
from pipeline.text.split import Span, Split, find_split, shards_of
from pipeline.text.tokenizer import Tokenizer, load_tokenizer

_MAY_CHANGE = ("source.location",)
_CHARACTERS_IN_A_RUN = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Tokenize(Job):
    stage, uses_gpu = "tokenize", False

    recorded: dict[str, Any]
    corpus: Corpus = field(repr=False)
    shards: list[list[Span]] = field(repr=False)
    training_shards: int

    @classmethod
    def of(cls, source: Location, out: Location, settings: TokenizeSettings) -> Self:
        check_outside(out, source)
        is_old = format_1.began_in_it(stored := stored_settings(out, "tokens"))
        corpus, tokenizer = Corpus.open(source, settings, as_format_1=is_old), load_tokenizer(settings.tokenizer)
        recorded = settings.model_dump(mode="json", exclude={"split"}) | {
            "source": {"location": corpus.location, "files": corpus.layout},
            "fingerprint": tokenizer.fingerprint,
            "vocabulary": tokenizer.vocabulary,
            "dtype": tokenizer.dtype.str,
            "bos": tokenizer.bos,
            "eos": tokenizer.eos,
            **inputs(tokenizer=tokenizer.identity),
            **(format_1.MARK if is_old else {}),
        }
        wanted = settings.validation_documents
        if stored and wanted is None:
            recorded["validation_documents"] = stored["validation_documents"]
        Output(out, "tokens", recorded, (*_MAY_CHANGE, *corpus.idle)).check()
        split = Split(*remembered(fingerprint("split", corpus.stamp(), wanted), partial(find_split, corpus, wanted)))
        training, validation = shards_of(corpus, split, settings.shard_bytes)
        recorded |= {"validation_documents": split.documents, "split": split._asdict()}
        return cls(
            out=out, recorded=recorded, corpus=corpus, shards=training + validation, training_shards=len(training)
        )

    @property
    def piece_count(self) -> int:
        return len(self.shards)

    def progress(self) -> int:
        return count_receipts(self.out)

    def finished(self) -> str | None:
        if not self._pieces.is_complete():
            return None
        self._check()
        return f"{self.out} is already complete, with {self._totals()}.{self._pieces.output.code_changes()}"

    def plan(self, machines: Machines) -> Plan:
        pieces = self._pieces
        self._check()
        size = sum(map(self._bytes, pieces.missing()))
        pieces.output.check_space(size / 4, "tokenizing")  # a lower bound: a token is about four bytes of text
        say(
            f"Tokenizing {size / 1e6:,.1f} MB from {self.corpus.location} into {self.out}, with "
            f"{self.recorded['tokenizer']}. The last {self.recorded['split']['documents']:,} documents are set aside."
        )
        return Plan(self.recorded, lambda launcher: pieces.make(launcher, self._work, self._finish))

    @property
    def _pieces(self) -> Pieces:
        output = Output(self.out, "tokens", self.recorded, (*_MAY_CHANGE, *self.corpus.idle))
        return Pieces(output, len(self.shards), 1, self.training_shards)

    def _check(self) -> None:
        self._pieces.check()
        self._pieces.check_content(self.corpus.location, self._stamp, self._read_content)

    def _stamp(self, piece: int) -> str:
        return fingerprint([(self.corpus.stamp([part]), *ends) for part, *ends in self.shards[piece]])

    def _read_content(self, piece: int) -> str:
        deque(self._documents(piece, content := hashlib.sha256()), maxlen=0)
        return content.hexdigest()[:16]

    def _documents(self, piece: int, content: Any) -> Iterator[str]:
        """Yield a shard's documents, and add each one to the hash `content`."""
        for part, *ends in self.shards[piece]:
            for text in islice(self.corpus.documents(part), *ends):
                content.update(text.encode() + b"\xff")  # this separator never occurs in UTF-8
                yield text

    def _bytes(self, piece: int) -> int:
        """Return the size of a shard's source. The part in which validation begins counts towards training."""
        return sum(self.corpus.parts[span.part].size for span in self.shards[piece] if not span.first)

    def _work(self, missing: list[int], guard: Guard, rank: Rank) -> None:
        os.environ.setdefault("RAYON_NUM_THREADS", str(rank.cores))
        tokenizer, mine = load_tokenizer(self.recorded["tokenizer"]), rank.share(missing)
        with rank.progress("Shards", len(mine)) as advance:
            for piece in mine:
                self._write(piece, tokenizer, guard)
                advance(1)

    def _write(self, piece: int, tokenizer: Tokenizer, guard: Guard) -> None:
        examples = self._examples(piece, self._documents(piece, content := hashlib.sha256()), tokenizer)
        self._pieces.write(
            piece, examples, guard, lambda: {"content": content.hexdigest()[:16], "stamp": self._stamp(piece)}
        )

    def _examples(self, piece: int, documents: Iterator[str], tokenizer: Tokenizer) -> Iterator[Example]:
        # The tokenizer releases the GIL, so reading and writing overlap with it.
        for number, (run, starts) in enumerate(
            prefetch(tokenizer.encode_documents, _runs(documents), threads=2, depth=2)
        ):
            gauges.note_activity()
            yield tokens.to_example(f"{piece:05d}-{number:06d}", run, starts)

    def _finish(self, lease: Lease) -> None:
        self._pieces.commit(self._pieces.assemble(), lease)
        say(f"{self.out} holds {self._totals()}.")

    def _totals(self) -> str:
        manifest = self._pieces.manifest()
        training, validation = (sum(shard.tokens or 0 for shard in manifest.split(held)) for held in (False, True))
        return f"{training:,} tokens for training and {validation:,} for validation"


def _runs(documents: Iterable[str]) -> Iterator[list[str]]:
    run, characters = [], 0
    for document in documents:
        run.append(document)
        characters += len(document)
        if characters >= _CHARACTERS_IN_A_RUN:
            yield run
            run, characters = [], 0
    if run:
        yield run
