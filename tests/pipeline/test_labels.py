"""Labels are read wherever the usual tools write them, and refused by name where that is not clear."""

import io
import json
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from infra.errors import UserError
from pipeline.settings.images import Labelling
from pipeline.sources.opening import open_source
from tests.support import FIXTURES, encoded, picture, read_json, read_shards

LABELS, STYLES = [0, 1, 2, 0, 1, 2], ["ink", "oil", "pastel"]
PNGS = [encoded(picture(n), "PNG") for n in range(6)]
PARTS = {f"part{n // 3}/{n}.png": png for n, png in enumerate(PNGS)}
FLAT = {f"{n}.png": png for n, png in enumerate(PNGS)}


def write(files, packing="folder"):
    files = {name: content.encode() if isinstance(content, str) else content for name, content in files.items()}
    place = Path("source" if packing == "folder" else f"source.{packing}")
    if packing == "zip":
        with zipfile.ZipFile(place, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    elif packing == "tar":
        with tarfile.open(place, "w") as tar:
            for name, content in files.items():
                (member := tarfile.TarInfo(name)).size = len(content)
                tar.addfile(member, io.BytesIO(content))
    else:
        for name, content in files.items():
            (place / name).parent.mkdir(parents=True, exist_ok=True)
            (place / name).write_bytes(content)
    return place


def table(kind="parquet", declared=(), image="image", **columns):
    pictures = {image: [{"bytes": png, "path": f"{n}.png"} for n, png in enumerate(PNGS)]} if image else {}
    features = {name: {"_type": "ClassLabel", "names": STYLES} for name in declared}
    content = pa.table(pictures | columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    buffer = io.BytesIO()
    if kind == "parquet":
        pq.write_table(content, buffer, row_group_size=4)
    else:
        with getattr(pa.ipc, kind)(buffer, content.schema) as writer:
            writer.write_table(content, max_chunksize=4)
    return buffer.getvalue()


def lines(header, form, images=PARTS, end="\n"):
    return header + "".join(form.format(name, n, STYLES[n]) + end for name, n in zip(images, LABELS, strict=True))


def stylegan(labelled):
    images = {f"{n // 3:05d}/img{n:08d}.png": png for n, png in enumerate(PNGS)}
    return images | {
        "dataset.json": json.dumps({"labels": list(zip(images, LABELS, strict=True)) if labelled else None})
    }


def beside(suffix, form):
    return FLAT | {f"{n}{suffix}": form % label for n, label in enumerate(LABELS)}


def read(place, **choice):
    source = open_source(place, None, Labelling(**choice))
    assert [source.read(index) for index in range(6)] == PNGS
    return [entry.label for entry in source.entries], source.classes


NUMBERED, NAMED, NONE = (LABELS, ["0", "1", "2"]), (LABELS, STYLES), ([0] * 6, ["unlabelled"])
SIDE_FILES = {
    "StyleGAN's": (stylegan(True), NUMBERED),
    "StyleGAN's without labels": (stylegan(False), NONE),
    "metadata.csv": (PARTS | {"metadata.csv": lines("file_name,label\n", "{},{}")}, NUMBERED),
    "from Excel": (PARTS | {"metadata.csv": lines("\ufeffLabel;file_name\r\n", "{2};./{0}", end="\r\n")}, NAMED),
    "from pandas": (PARTS | {"metadata.csv": lines("file_name, label\n", "{}, {}.0").replace("/", "\\")}, NUMBERED),
    "metadata.jsonl": (PARTS | {"metadata.jsonl": lines("", '{{"file_name": "{0}", "class": "{2}"}}')}, NAMED),
    "metadata.parquet": (
        PARTS | {"metadata.parquet": table(image=None, file_name=list(PARTS), label=LABELS)},
        NUMBERED,
    ),
    "captions alone": (FLAT | {"metadata.csv": lines("file_name,text\n", "{},in {}", FLAT)}, NONE),
    "Kaggle's": (
        {f"{split}/{name}": png for name, png in FLAT.items() for split in ("train", "test")}
        | dict.fromkeys(("test.csv", "sample_submission.csv"), lines("id,label\n", "{},0", range(6)))
        | {"train.csv": lines("id,label\n", "{},{}", range(6))},
        NUMBERED,
    ),
    "with a counter first": (
        FLAT | {"a.csv": "index,filename,label\n" + "".join(f"{5 - n},{n}.png,{LABELS[n]}\n" for n in range(6))},
        NUMBERED,
    ),
    "with old paths": (
        FLAT | {"labels.csv": lines("path,label\n", "/content/{},{}", FLAT), "sales.csv": b"\xff"},
        NUMBERED,
    ),
    "LabelMe's": (
        {f"{'ab'[n // 3]}/{n}.png": png for n, png in enumerate(PNGS)}
        | {f"{'ab'[n // 3]}/{n}.json": f'{{"imageHeight": {n % 2}}}' for n in range(6)},
        ([0, 0, 0, 1, 1, 1], ["a", "b"]),
    ),
    "a .json each": (beside(".json", '{"width": 48, "label": %d}'), NUMBERED),
    "a .cls each": (beside(".cls", "%d\n"), NUMBERED),
}


@pytest.mark.parametrize("packing", ["folder", "zip", "tar"])
@pytest.mark.parametrize("layout", SIDE_FILES)
def test_labels_in_side_files(layout, packing):
    files, expected = SIDE_FILES[layout]
    place = write(files, packing)
    assert read(place) == read(place) == expected  # the second time, an archive's listing comes from the cache
    assert read(place, unlabelled=True) == NONE


@pytest.mark.parametrize(
    ("kind", "name"), [("parquet", "a.parquet"), ("new_stream", "a.arrow"), ("new_file", "a.arrow")]
)
def test_labels_in_columns(kind, name):
    def source(**columns):
        return write({name: table(kind, **columns), "cache-1f.arrow": b"of a shuffle", "state.json": "{}"})

    assert read(source(declared=["style"], image="jpg", style=LABELS)) == NAMED
    assert read(source(label=[STYLES[label] for label in LABELS])) == NAMED
    assert read(source(caption=list("abcabc"))) == NONE
    two = source(declared=["style", "genre"], style=LABELS, genre=LABELS[::-1])
    with pytest.raises(UserError, match=r"may be in style or genre\. Give --label-column style or --unlabelled"):
        read(two)
    assert read(two, label_column="genre") == (LABELS[::-1], STYLES)
    with pytest.raises(UserError, match="has no `artist` to take labels from, only style, genre"):
        read(two, label_column="artist")
    with pytest.raises(UserError, match="labels must be whole numbers or names"):
        read(source(label=[{"id": label} for label in LABELS]))
    with pytest.raises(UserError, match="is not a whole"):
        read(write({name: table(kind, label=LABELS)[:-8]}))


@pytest.mark.parametrize("packing", ["folder", "zip"])
@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (
            {f"{n // 2 * 1000:05d}/{n // 2 * 1000 + n % 2:05d}.png": png for n, png in enumerate(PNGS)},
            "--unlabelled if so",
        ),
        ({f"{n // 3:05d}/{n // 3:05d}{n:04d}.png": png for n, png in enumerate(PNGS)}, "--unlabelled if so"),
        (PARTS, "--unlabelled if so"),
        ({f"{n // 3}f/{n:032x}.png": png for n, png in enumerate(PNGS)}, "--unlabelled if so"),
        (PARTS | {"metadata.csv": lines("file_name,style\n", "{},{}")}, "--label-column style, --class-folders or"),
        (PARTS | {"metadata.csv": "file_name,label\npart0/0.png,1\n"}, "part0/1.png has no label"),
        (
            PARTS | {"metadata.csv": lines("file_name,label\npart0/0.png,2\n", "{},{}")},
            "different values of `label` for .*part0/0.png",
        ),
        (PARTS | {"metadata.csv": lines("file_name,label\n", "{},{}").encode("utf-16")}, "it is not UTF-8"),
        (PARTS | {"dataset.json": '{"labels": [["part0/0'}, "dataset.json cannot be read"),
    ],
)
def test_what_is_not_clear_names_the_flag_that_settles_it(files, cause, packing):
    place = write(files, packing)
    with pytest.raises(UserError, match=cause):
        read(place)
    assert read(place, unlabelled=True) == NONE
    assert read(place, class_folders=True)[1] == sorted({name.split("/")[0] for name in files if "/" in name})


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ({"a.csv": lines("file,label\n", "{},é", FLAT).encode("cp1252")}, "it is not UTF-8"),
        ({"a.csv": lines("", "{},{}", FLAT)}, "its first line must name its columns"),
        ({"labels.csv": "file,label\nother.png,1"}, "no column of it names these images"),
        (
            {"a.csv": lines("file,label\n", "{},{}", FLAT), "b.csv": lines("file,label\n", "{},0", FLAT)},
            "different values",
        ),
        ({"a.csv": lines("file,target\n", "{0},a picture of {0}", FLAT)}, "as if it were a caption"),
    ],
)
def test_a_csv_that_cannot_be_used_is_not_passed_over(tables, cause):
    with pytest.raises(UserError, match=cause):
        read(write(FLAT | tables))


@pytest.mark.parametrize("layout", ["two tables", "a column", "Parquet"])
def test_splits_that_are_recorded_in_tables(layout):
    splits, rows = ["train"] * 4 + ["test"] * 2, lines("", "{},{}", FLAT).splitlines()
    files = {
        "two tables": FLAT
        | {"train.csv": "\n".join(["file,label", *rows[:4]]), "test.csv": "\n".join(["file,label", *rows[4:]])},
        "a column": FLAT | {"metadata.csv": "\n".join(["file_name,label,split", *map("{},{}".format, rows, splits)])},
        "Parquet": {"a.parquet": table(label=LABELS, split=splits)},
    }
    place = write(files[layout])
    for split, part in ((None, slice(4)), ("test", slice(4, 6))):
        source = open_source(place, split)
        assert [(source.read(n), entry.label) for n, entry in enumerate(source.entries)] == [
            *zip(PNGS, LABELS, strict=True)
        ][part]
        assert len(open_source(place, split, None).entries) == len(source.entries)


def test_our_own_samples_are_a_source():
    assert len(open_source(FIXTURES / "format-1/samples/step-00000002").entries) == 2


def test_folders_that_are_numbered_as_classes_are_classes():
    assert read(write({f"{n // 2}/{n}.png": png for n, png in enumerate(PNGS)}))[0] == [0, 0, 1, 1, 2, 2]


def test_the_flags_reach_the_shards(dit, tiny_vae):
    place, flags = write(PARTS | {"metadata.csv": lines("file_name,style\n", "{0},{2}")}), {"size": 16, "vae": tiny_vae}
    assert "both say where" in dit.refuses("encode", place, "out", label_column="style", unlabelled=True, **flags)
    dit.ok("encode", place, "out", label_column="style", **flags)
    assert ([each["cls"] for each in read_shards("out")], read_json("out/manifest.json")["classes"]) == NAMED
    assert "names or labels differ" in dit.refuses("encode", place, "out", unlabelled=True, **flags)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_photographs_are_turned_upright_but_imagenets_are_not(orientation):
    from PIL import ImageOps

    (exif := Image.Exif())[274] = orientation
    files = {f"a.{kind.lower()}": encoded(picture(0), kind, exif=exif) for kind in ("PNG", "TIFF", "JPEG")}
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(files["a.png"])))
    source = open_source(write(files | {"upright.png": encoded(upright, "PNG")}))
    *turned, expected = (source.pixels(index, 32).astype(int) for index in range(4))
    assert [np.abs(each - expected).mean() < 5 for each in turned] == [True] * 3
    imagenet = open_source(write({"n01440764_1.JPEG": files["a.png"], "n01440764_2.JPEG": PNGS[0]}, "zip"))
    assert np.array_equal(imagenet.pixels(0, 32), imagenet.pixels(1, 32))


def test_a_png_with_a_large_profile_is_an_image():
    source = open_source(write({"a.png": encoded(picture(0), "PNG", icc_profile=bytes(1_500_000)), "b.png": PNGS[0]}))
    assert np.array_equal(source.pixels(0, 32), source.pixels(1, 32))


def test_folders_nested_beyond_the_limit_are_refused(dit):
    folder = Path("source")
    for _ in range(1100):
        (folder := folder / "a").mkdir(parents=True)
    for verb in ("encode", "tokenize"):
        assert "folders over 100 deep" in dit.refuses(verb, "source", "out")
