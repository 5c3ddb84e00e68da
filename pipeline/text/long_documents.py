"""Cut a long document at points that change none of its tokens. A tokenizer needs 170 bytes per character."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

LONGEST_AT_ONCE = 200_000
_CONTEXT = 256
_TRIES = 32
_END_OF_A_WORD = re.compile(r"(?<=\S)\s")

Encode = Callable[[Sequence[str]], list[list[int]]]


class Stretch(NamedTuple):
    text: str
    context_tokens: int
    """The leading tokens to drop. They overlap the previous stretch, as some tokenizers treat a start specially."""


def stretches(text: str, encode: Encode) -> Iterator[Stretch]:
    start, context_tokens = 0, 0
    for near in range(LONGEST_AT_ONCE, len(text) - _CONTEXT - _TRIES, LONGEST_AT_ONCE):
        words = (found.start() for found in islice(_END_OF_A_WORD.finditer(text, near, near + 8 * _CONTEXT), _TRIES))
        for cut in chain(words, range(near, near + _TRIES)):
            before, across = encode([text[cut - _CONTEXT : cut], text[cut - _CONTEXT : cut + _CONTEXT]])
            # In a run of one repeated character, the tokens depend on where the run began, maybe before the context.
            if across[: len(before)] == before and len(set(before)) > 4:
                yield Stretch(text[start:cut], context_tokens)
                start, context_tokens = cut - _CONTEXT, len(before)
                break
    yield Stretch(text[start:], context_tokens)
