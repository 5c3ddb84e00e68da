"""Individual checks. Each returns a description of what it found, or raises an error that says how to fix it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

from dit.errors import NotFetched
from dit.weights.hub import offline
from infra.errors import UserError, explain
from infra.storage.files import Location, free_bytes, write_bytes
from pipeline.planning.downloads import downloads
from pipeline.settings.recipe import Recipe
from pipeline.sources.splits import PACKS, Chooser

_WITHOUT_INCEPTION = " Only scoring needs it. Or set `inception_weights` in the site file, or `fid.features: dinov2`."


class Finding(NamedTuple):
    verdict: Literal["ok", "note", "FAILED"]
    subject: str
    detail: str


def attempt(subject: str, check: Callable[[], object], fix: str = "") -> Finding:
    try:
        return Finding("ok", subject, str(check()))
    except Exception as error:  # any error here would also break a job, and the other checks must still run
        return Finding("FAILED", subject, f"{explain(error)} {fix}".strip())


def can_write(folder: Location, token: str) -> str:
    probe = folder / f".doctor-{token}"
    write_bytes(probe, token.encode())
    try:
        if probe.read_bytes() != token.encode():
            raise UserError(f"{probe} did not give back what was written to it.")
    finally:
        probe.unlink()
    free = free_bytes(folder)
    return f"{folder} is writable" + (f", with {free / 1e9:,.0f} GB free" if free < float("inf") else "")


def can_read(place: Location) -> str:
    if not place.exists() or (place.is_dir() and not next(iter(place.iterdir()), None)):
        raise UserError(f"{place} is missing or empty.")
    return f"{place} is there"


def training_split(images: Location) -> str:
    """Find the training split without listing its images. `dit encode --dry-run` lists them."""
    if (split := Chooser(None, images).narrow(images)).is_file() and not split.name.lower().endswith(PACKS):
        raise UserError(f"{split} is neither a folder, an archive nor a Parquet file.")
    return f"the training images will be read from {split}"


def cached_weights(recipes: list[Recipe], name: str) -> Iterator[Finding]:
    def look(title: str, fetch: Callable[[], object]) -> str:
        try:
            with offline():
                fetch()
        except NotFetched:
            raise UserError(
                f"is not here. Run `dit fetch {name}` on a machine with internet and the same home folder."
                + _WITHOUT_INCEPTION * (title == "features inception")
            ) from None
        return "is here"

    return (attempt(title, partial(look, title, fetch)) for title, fetch in downloads(recipes).items())
