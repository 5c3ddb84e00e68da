"""The splits that a data set of images or text may come with."""

import re
from typing import Literal

Split = Literal["train", "validation", "test"]
SPLITS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "eval", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
"""By the words that name them."""


def splits_in(name: str) -> set[Split]:
    """Those that a word of it names, as in `validation-00003.parquet`."""
    return {SPLITS[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLITS}
