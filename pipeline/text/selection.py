"""Which files of a folder are the documents to tokenize. A card or a test split must not be among them."""

import re

from infra.errors import UserError
from infra.telemetry.terminal import say
from pipeline.settings.splits import SPLITS, Split, splits_in
from pipeline.sources.tables import is_scratch
from pipeline.text.readers import COMPRESSIONS, Format

_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".tar", ".tgz"), "archive"),
    **dict.fromkeys((".parquet", ".arrow"), "table"),
}
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|notice|copying|citation|changelog|data(set)?[-_ ]?(card|sheet))")


def format_of(path: str, *, was_named: bool = False) -> Format | None:
    name = path.rpartition("/")[2].lower()
    compression = next((suffix for suffix in COMPRESSIONS if name.endswith(suffix)), "")
    stem, dot, extension = name.removesuffix(compression).rpartition(".")
    if not was_named and (_ABOUT_THE_DATA.fullmatch(stem or extension) or is_scratch(name)):
        return None
    if extension == "json" and (compression or was_named or stem in SPLITS):  # any other describes the data set
        return "jsonl"
    return _FORMATS.get(dot + extension) or ("archive" if compression == ".xz" else None)


def select(place: object, names: list[str], asked: str | None) -> dict[str, Format]:
    formats = {name: kind for name in names if (kind := format_of(name))}
    if asked == "all":
        return formats
    splits = _splits_of(formats)
    # Beside real data, Markdown is documentation.
    if any(kind != "text" or splits[name] for name, kind in formats.items() if not _is_markdown(name)):
        formats = {name: kind for name, kind in formats.items() if not _is_markdown(name)}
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
    chosen = {name: kind for name, kind in formats.items() if (splits[name] or "train") == wanted}
    if not chosen:
        raise UserError(
            f"Nothing in {place} is named as its {wanted} split. Choose one with --split, or give its file."
        )
    if len(chosen) < len(formats):
        say(f"Taking the {wanted} split of {place}.")
    return chosen


def _is_markdown(name: str) -> bool:
    return name.lower().endswith(".md")


def _is_held_out(split: Split | None) -> bool:
    return split not in ("train", None)


def _is_unnamed(split: Split | None) -> bool:
    return split is None


def _splits_of(formats: dict[str, Format]) -> dict[str, Split | None]:
    """A text file may be a story called `the-test.txt`. It counts only if a twin of it is named for training."""
    twins = {_without_split(name) for name in formats if _split_of(name) == "train"}
    twins &= {_without_split(name) for name in formats if _is_held_out(_split_of(name))}

    def counts(name: str) -> bool:
        is_plain = any(re.sub(r"[\W\d_]+", "", part.partition(".")[0].lower()) in SPLITS for part in name.split("/"))
        return formats[name] != "text" or is_plain or _without_split(name) in twins

    return {name: _split_of(name) if counts(name) else None for name in formats}


def _split_of(name: str) -> Split | None:
    """The outermost part of the path decides."""
    return next((found.pop() for part in name.split("/") if len(found := splits_in(part)) == 1), None)


def _without_split(name: str) -> tuple[str, ...]:
    return tuple(word for word in re.findall("[a-z]+", name.lower()) if word not in SPLITS)
