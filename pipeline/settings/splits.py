"""Recognise the train, validation and test splits of a data set by their names."""

import re
from typing import Literal

Split = Literal["train", "validation", "test"]
SPLITS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "eval", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
"""Maps each word that names a split to that split."""


def split_words(name: str) -> list[Split]:
    """Return the splits that the words of `name` refer to, in order, as in `val-00003.parquet` or `testset.jsonl`."""
    words = (re.sub("(set|data|images|labels)$", "", word) for word in re.findall("[a-z]+", name.lower()))
    return [SPLITS[word] for word in words if word in SPLITS]


def split_of(name: str) -> Split | None:
    found = set(split_words(name))
    return found.pop() if len(found) == 1 else None


def plain_split(path: str) -> Split | None:
    """Return the split of the first path component that is only a split's name, such as `test/` or `test-01.txt`."""
    stems = (re.sub(r"[\W\d_]+", "", part.partition(".")[0].lower()) for part in path.split("/"))
    return next((SPLITS[stem] for stem in stems if stem in SPLITS), None)
