"""Cutting a long document where that changes none of its tokens. A tokenizer takes 170 bytes a character."""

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
    """To be dropped. It begins with the end of the stretch before, as some tokenizers treat a text's start apart."""


def stretches(text: str, encode: Encode) -> Iterator[Stretch]:
    start, context_tokens = 0, 0
    for near in range(LONGEST_AT_ONCE, len(text) - _CONTEXT - _TRIES, LONGEST_AT_ONCE):
        words = (found.start() for found in islice(_END_OF_A_WORD.finditer(text, near, near + 8 * _CONTEXT), _TRIES))
        for cut in chain(words, range(near, near + _TRIES)):
            before, across = encode([text[cut - _CONTEXT : cut], text[cut - _CONTEXT : cut + _CONTEXT]])
            # In a run of one character, the tokens depend on where the run began, which may be further back.
            if across[: len(before)] == before and len(set(before)) > 4:
                yield Stretch(text[start:cut], context_tokens)
                start, context_tokens = cut - _CONTEXT, len(before)
                break
    yield Stretch(text[start:], context_tokens)
