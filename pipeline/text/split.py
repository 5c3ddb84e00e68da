"""Plan which documents are held out for validation, and which go into each shard."""

from typing import NamedTuple

from infra.errors import UserError
from infra.telemetry import gauges
from infra.telemetry.terminal import say
from pipeline.text.corpus import Corpus

MOST_VALIDATION_DOCUMENTS = 100_000
_ONE_IN = 20


class Span(NamedTuple):
    """The documents of a part from index `first` up to, but not including, `last`."""

    part: int
    first: int = 0
    last: int | None = None


class Split(NamedTuple):
    documents: int
    """The number of validation documents. They begin at document `first` of `part`."""
    part: int
    first: int


def find_split(corpus: Corpus, wanted: int | None) -> Split:
    """Find where validation begins, counting documents from the end of the corpus and only as far as needed."""
    say("Counting the last documents, to set some aside for validation.")
    counts: list[int] = []
    total = 0
    for part in reversed(range(len(corpus.parts))):
        counts.append(sum(1 for _ in corpus.documents(part)))
        total += counts[-1]
        gauges.note_progress(len(counts), len(corpus.parts))
        if total > (_ONE_IN * MOST_VALIDATION_DOCUMENTS if wanted is None else wanted):
            break
    if not total:
        raise UserError(f"Every document in {corpus.location} is empty, or of another split than --split asks for.")
    if wanted is None:
        wanted = min(MOST_VALIDATION_DOCUMENTS, -(-total // _ONE_IN), total - 1)
    if wanted >= total:
        raise UserError(
            f"{corpus.location} has {total:,} documents, so setting {wanted:,} aside would leave none to train on. "
            "Lower --validation-documents."
        )
    left, part = wanted, len(corpus.parts) - 1
    for count in counts:
        if left <= count:
            break
        left, part = left - count, part - 1
    return Split(wanted, part, count - left)


def shards_of(corpus: Corpus, split: Split, shard_bytes: int) -> tuple[list[list[Span]], list[list[Span]]]:
    """Return the spans of each training shard and of each validation shard."""
    training = [*map(Span, range(split.part)), *[Span(split.part, 0, split.first)] * (split.first > 0)]
    validation = [Span(split.part, split.first), *map(Span, range(split.part + 1, len(corpus.parts)))]

    def grouped(spans: list[Span]) -> list[list[Span]]:
        shards: list[list[Span]] = []
        size = shard_bytes
        for span in spans:
            if size >= shard_bytes:
                shards.append([])
                size = 0
            shards[-1].append(span)
            size += corpus.parts[span.part].size
        return shards

    return grouped(training), grouped(validation) if split.documents else []
