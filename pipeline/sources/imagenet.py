"""ImageNet's classes, and its validation labels, which are distributed separately from the images."""

import csv
import io
import re
import tarfile
import zipfile
import zlib
from contextlib import suppress
from functools import cache

from infra.errors import UserError
from infra.storage.files import Location
from pipeline.sources.source import DATA

VALIDATION_NAME = re.compile(r"ILSVRC2012_val_\d{8}")
TRAINING_NAME = re.compile(r"n\d{8}(?=_\d)")
_LABEL_FILES = ("LOC_val_solution.csv", "ILSVRC2012_devkit_t12.tar.gz", "ILSVRC2012_devkit_t12")
_DEVKIT = ("data/ILSVRC2012_validation_ground_truth.txt", "data/meta.mat")


@cache
def classes() -> dict[str, str]:
    """Return the class names by wnid, in label order."""
    with (DATA / "imagenet-classes.tsv").open(encoding="utf-8") as table:
        return {row["wnid"]: row["name"] for row in csv.DictReader(table, delimiter="\t")}


@cache
def labels() -> dict[str, int]:
    return {wnid: label for label, wnid in enumerate(classes())}


def has_imagenet_name(path: str) -> bool:
    """Return whether a file's name, or the name of one of its folders, marks it as an ImageNet image."""
    *folders, name = path.split("/")
    return name.startswith("ILSVRC2012_") or bool(TRAINING_NAME.match(name)) or any(map(labels().__contains__, folders))


def find_validation_labels(images: Location, archives: list[Location]) -> Location:
    """Find the label file. Kaggle's is four folders above the images, and may be inside the same zip."""
    folders = [images.absolute(), images.resolve()]  # search from both a symlink and its target
    for _ in range(4):
        folders += [folder.parent for folder in folders[-2:]]
    for folder in dict.fromkeys(folders):
        for name in _LABEL_FILES:
            if (folder / name).exists():
                return folder / name
    for archive in archives:
        if _kaggle_csv_in(archive):
            return archive
    raise UserError(
        f"{images} is ImageNet's validation set, whose labels come apart from it. "
        f"Put {_LABEL_FILES[1]} or Kaggle's {_LABEL_FILES[0]} beside it, or give either as --labels."
    )


def validation_labels(file: Location) -> dict[str, int]:
    """Return the labels by image name, without the extension."""
    if not file.exists():
        raise UserError(f"{file} does not exist. Give the devkit, or Kaggle's {_LABEL_FILES[0]}.")
    try:
        table = file.read_bytes() if file.suffix.lower() == ".csv" else _kaggle_csv_in(file)
        wnids = _from_devkit(file) if table is None else _from_kaggle(table)
        return {name: labels()[wnid] for name, wnid in wnids.items()}
    except (
        LookupError,
        ValueError,
        AttributeError,
        EOFError,
        FileNotFoundError,
        tarfile.TarError,
        zlib.error,
    ):
        raise UserError(
            f"{file} is not the whole devkit, or Kaggle's {_LABEL_FILES[0]} as it came. "
            "The devkit's ground truth means nothing without its meta.mat."
        ) from None


def _kaggle_csv_in(archive: Location) -> bytes | None:
    if archive.is_file():  # do not test the extension: files in the Hub's cache have none
        with suppress(zipfile.BadZipFile, KeyError), archive.open("rb") as stream:
            return zipfile.ZipFile(stream).read(_LABEL_FILES[0])
    return None


def _from_kaggle(table: bytes) -> dict[str, str]:
    """Parse Kaggle's CSV, in which each row has an image's name and then a wnid before each bounding box."""
    rows = ((VALIDATION_NAME.search(row), re.search(r"n\d{8}", row)) for row in table.decode("utf-8-sig").splitlines())
    if not (wnids := {name[0]: wnid[0] for name, wnid in rows if name and wnid}):
        raise ValueError("it has no such row")
    return wnids


def _from_devkit(place: Location) -> dict[str, str]:
    """Parse the devkit. Its class ids start at 1 and have their own order, which only `meta.mat` maps to wnids."""
    from scipy.io import loadmat

    if place.is_file():
        with tarfile.open(fileobj=io.BytesIO(place.read_bytes())) as tar:
            members = {member.name[member.name.rfind("data/") :]: member for member in tar}
            truth, meta = (tar.extractfile(members[name]).read() for name in _DEVKIT)  # type: ignore[union-attr]
    else:
        truth, meta = ((place / name).read_bytes() for name in _DEVKIT)
    wnids = {
        int(row["ILSVRC2012_ID"]): str(row["WNID"]) for row in loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
    }
    return {f"ILSVRC2012_val_{line:08d}": wnids[int(number)] for line, number in enumerate(truth.split(), start=1)}
