"""Select the files of a folder to tokenize, leaving out data set cards and held-out splits."""

import re
from collections import Counter
from functools import reduce
from operator import and_

from infra.errors import UserError
from infra.telemetry.terminal import say
from pipeline.settings.splits import SPLITS, Split, plain_split, split_words
from pipeline.sources.tables import is_scratch
from pipeline.text.readers import COMPRESSIONS, Format

_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".tar", ".tgz"), "archive"),
    **dict.fromkeys((".parquet", ".arrow"), "table"),
}
_ABOUT_THE_DATA = ("readme", "license", "licence", "notice")
_CARDS = re.compile(r"(copying|citation|changelog|requirements|data(set)?[-_ ]?(card|sheet))\.")


def format_of(path: str, *, was_named: bool = False) -> Format | None:
    name = path.rpartition("/")[2].lower()
    compression = next((suffix for suffix in COMPRESSIONS if name.endswith(suffix)), "")
    stem, dot, extension = name.removesuffix(compression).rpartition(".")
    if not was_named and ((stem or extension) in _ABOUT_THE_DATA or is_scratch(name)):
        return None
    if extension == "json" and (compression or was_named or stem in SPLITS):  # other JSON files are metadata
        return "jsonl"
    return _FORMATS.get(dot + extension) or ("archive" if compression == ".xz" else None)


def select(place: object, names: list[str], asked: str | None) -> dict[str, Format]:
    formats = {name: kind for name in names if (kind := format_of(name))}
    if asked == "all":
        return formats
    formats = {name: kind for name, kind in formats.items() if not _CARDS.match(name.rpartition("/")[2].lower())}
    data = {name: kind for name, kind in formats.items() if not name.lower().endswith(".md")}
    # Markdown files next to a data set are its documentation.
    if set(data.values()) - {"text"} or any(map(_is_held_out, _splits_of(data).values())):
        formats = data
    splits = _splits_of(formats)
    kinds = {splits[name] for name in formats}
    if not asked and (kinds <= {"train", None} or len(kinds) == 1):
        return formats
    if not asked and None in kinds:
        held, stray = (next(name for name in formats if is_it(splits[name])) for is_it in (_is_held_out, _is_unnamed))
        raise UserError(
            f"{place} holds {held}, which is named as a {splits[held]} split, and {stray}, which is named as none. "
            "Give --split train to leave out what is held out, or --split all if these are no splits."
        )
    wanted = asked or "train"
    # Files that name no split are training data, unless other files are named so. Table rows may name their own split.
    has_rows = not any(kinds) and set(formats.values()) <= {"jsonl", "table"}
    target = None if has_rows or (wanted == "train" and "train" not in kinds) else wanted
    chosen = {name: kind for name, kind in formats.items() if splits[name] == target}
    if not chosen:
        raise UserError(
            f"Nothing in {place} is named as its {wanted} split. Choose one with --split, or give its file."
        )
    if len(chosen) < len(formats):
        say(f"Taking the {wanted} split of {place}.")
    return chosen


def _is_held_out(split: Split | None) -> bool:
    return split not in ("train", None)


def _is_unnamed(split: Split | None) -> bool:
    return split is None


def _splits_of(formats: dict[str, Format]) -> dict[str, Split | None]:
    """Find each file's split. `the-test.txt` may be a story, so such a text file needs a sibling of another split."""
    words = {name: Counter(split_words(name)) for name in formats}
    shared = reduce(and_, words.values()) if words else Counter[Split]()  # such as "training" in training_data/
    is_one_split = all(own == shared for own in words.values())
    named = {name: _split_of(name, Counter() if is_one_split else shared) for name in formats}
    twins = Counter(rest for rest, _ in {(_without_split(name), split) for name, split in named.items()})

    def counts(name: str) -> bool:
        return formats[name] != "text" or bool(plain_split(name)) or twins[_without_split(name)] > 1

    return {name: named[name] if counts(name) else None for name in formats}


def _split_of(name: str, shared: Counter[Split]) -> Split | None:
    """Find a file's split from words that not all files share: a whole path component, or else the last such word."""
    own = Counter(words := split_words(name)) - shared
    return (
        plain if (plain := plain_split(name)) in own else next((word for word in reversed(words) if word in own), None)
    )


def _without_split(name: str) -> tuple[str, ...]:
    return tuple(word for word in re.findall("[a-z]+", name.lower()) if not split_words(word))
