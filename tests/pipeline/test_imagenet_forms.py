"""The same images in each form that ImageNet arrives in. The files are made by tarfile, zipfile, pyarrow and scipy."""

import io
import json
import pickle
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.io import savemat

from infra.errors import UserError
from pipeline.scoring.image_sets import open_image_set
from pipeline.settings.images import Labelling
from pipeline.sources.members import tar_members
from pipeline.sources.opening import open_source
from pipeline.sources.pixels import Unreadable, centre_crop
from tests.support import encoded, flip_byte, picture, read_shards

LABELS = {"n01443537": 1, "n02129165": 291, "n15075141": 999}
DEVKIT_IDS = {"n02129165": 1, "n15075141": 2, "n01443537": 3}
TRAIN = {f"{wnid}_{n}": (wnid, encoded(picture((label, n)), "JPEG")) for wnid, label in LABELS.items() for n in (7, 10)}
VAL = {
    f"ILSVRC2012_val_{n:08d}": (wnid, encoded(picture(n), "JPEG")) for n, wnid in zip((1, 2, 4), LABELS, strict=True)
}


def flat(images, folder=""):
    return {f"{folder}{name}.JPEG": content for name, (_, content) in images.items()}


def by_class(images, folder=""):
    return {f"{folder}{wnid}/{name}.JPEG": content for name, (wnid, content) in images.items()}


def tar(files, mode="w", format=tarfile.GNU_FORMAT):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode, format=format) as archive:
        for name, content in reversed(files.items()):
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def class_tars():
    return {f"{wnid}.tar": tar(flat({name: x for name, x in TRAIN.items() if x[0] == wnid})) for wnid in LABELS}


def devkit():
    synsets = np.array([(number, wnid) for wnid, number in DEVKIT_IDS.items()], [("ILSVRC2012_ID", "O"), ("WNID", "O")])
    savemat(meta := io.BytesIO(), {"synsets": synsets[:, None]})
    data = {"meta.mat": meta.getvalue(), "ILSVRC2012_validation_ground_truth.txt": b"3\n1\n1\n2\n"}
    return {f"ILSVRC2012_devkit_t12/data/{name}": content for name, content in data.items()}


def kaggle():
    rows = "".join(f"{name},{wnid} 1 2 3 4 {wnid} 5 6 7 8 \r\n" for name, (wnid, _) in reversed(VAL.items()))
    images = by_class(TRAIN, "ILSVRC/Data/CLS-LOC/train/") | flat(VAL, "ILSVRC/Data/CLS-LOC/val/")
    return images | {
        "LOC_val_solution.csv": f"\ufeffImageId,PredictionString\r\n{rows}".encode(),
        "ILSVRC/Annotations/a.xml": b"<a/>",
    }


def parquet(images, labels=LABELS, **metadata):
    rows = [
        {"image": {"bytes": x, "path": f"{name}.JPEG"}, "label": labels[wnid]} for name, (wnid, x) in images.items()
    ]
    table = pyarrow.Table.from_pylist(rows[::-1]).replace_schema_metadata(metadata)
    pyarrow.parquet.write_table(table, buffer := io.BytesIO(), row_group_size=2)
    return buffer.getvalue()


def shard(images, labels=LABELS):
    with webdataset.TarWriter(buffer := io.BytesIO()) as writer:
        for name, (wnid, content) in images.items():
            writer.write({"__key__": name, "jpg": content, "cls": labels[wnid], "json": {"filename": name}})
    return buffer.getvalue()


HALVES = [dict(list(TRAIN.items())[start::2]) for start in (0, 1)]
FORMS = {
    "original": lambda: {
        "ILSVRC2012_img_train.tar": tar(class_tars()),
        "ILSVRC2012_img_val.tar": tar(flat(VAL)),
        "ILSVRC2012_devkit_t12.tar.gz": tar(devkit(), "w:gz"),
    },
    "class tars": lambda: {f"train/{name}": x for name, x in class_tars().items()} | flat(VAL, "val/") | devkit(),
    "folders": lambda: by_class(TRAIN, "train/") | by_class(VAL, "val/"),
    "flat": lambda: flat(TRAIN, "train/") | flat(VAL, "val/") | devkit(),
    "kaggle": kaggle,
    "kaggle zip": lambda: {"imagenet.zip": zipped(kaggle())},
    "parquet": lambda: (
        {f"data/train-{n}-of-2.parquet": parquet(half) for n, half in enumerate(HALVES)}
        | {
            "data/validation-0-of-1.parquet": parquet(VAL),
            "data/test-0-of-1.parquet": parquet(VAL, dict.fromkeys(LABELS, -1)),
        }
    ),
    "webdataset": lambda: (
        {f"imagenet1k-train-{n}.tar": shard(half) for n, half in enumerate(HALVES)}
        | {"imagenet1k-validation-0.tar": shard(VAL), "_info.json": b"{}"}
    ),
    "zip": lambda: {
        "all.zip": zipped(by_class(TRAIN, "my set/train/") | by_class(VAL, "my set/val/") | {"__MACOSX/._a.JPEG": b"0"})
    },
}


def write(files, root="données 1"):
    for name, content in files.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_bytes(content)
    return Path(root)


@pytest.mark.parametrize(("split", "images"), [(None, TRAIN), ("validation", VAL)])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_labels_and_pixels(form, split, images):
    source = open_source(write(FORMS[form]()), split)
    source.pixels(0, 32)
    source = pickle.loads(pickle.dumps(source))
    keys = source.keys()
    assert sorted(keys) == sorted(images)
    assert (len(source.classes), source.classes[291][:4]) == (1000, "lion")
    for index, key in enumerate(keys):
        assert source.entries[index].label == LABELS[images[key][0]]
        assert np.array_equal(source.pixels(index, 32), centre_crop(Image.open(io.BytesIO(images[key][1])), 32))


def test_the_command_makes_the_same_latents_of_them_and_scores_against_them(dit, tiny_vae):
    given = {form: write(FORMS[form](), form) for form in ("folders", "original", "parquet")}
    given["original"] /= "ILSVRC2012_img_train.tar"
    for form, source in given.items():
        dit.ok("encode", source, f"{form} out", size=32, vae=tiny_vae, batch=2)
    assert Path("original out/shard-00000.tar").read_bytes() == Path("folders out/shard-00000.tar").read_bytes()
    ours, theirs = (
        {x["__key__"]: (x["cls"], x["moments.npy"].tolist()) for x in read_shards(f"{form} out")}
        for form in ("folders", "parquet")
    )
    assert ours == theirs
    assert (
        dit.json("fid", given["original"], given["parquet"], size=32, features="dinov2-small")["fd_dinov2_small"] < 0.01
    )


def test_an_unlabelled_set_is_one_class_but_imagenets_validation_set_needs_its_labels():
    pictures = {f"{n}.png": encoded(picture(n), "PNG") for n in range(3)}
    shards = {f"part-{name[0]}.tar": tar({name: content}) for name, content in pictures.items()}
    for source in (
        write(pictures, "a"),
        write({"x.zip": zipped({f"x/{k}": v for k, v in pictures.items()})}, "b"),
        write(shards, "c"),
    ):
        listed = open_source(source)
        assert (listed.classes, [entry.label for entry in listed.entries]) == (["unlabelled"], [0, 0, 0])
    with pytest.raises(UserError, match="--labels"):
        open_source(write(flat(VAL), "val"))
    file = write(kaggle(), "elsewhere") / "LOC_val_solution.csv"
    rearranged = "".join(f'"{wnid} 1 2 3 4";{name}\n' for name, (wnid, _) in VAL.items())
    for content in (file.read_bytes(), rearranged.encode()):
        file.write_bytes(content)
        assert [entry.label for entry in open_source(Path("val"), None, Labelling(file)).entries] == [1, 291, 999]


@pytest.mark.parametrize("images", [VAL, TRAIN | {"n01440764_1": ("n01440764", b"")}], ids=["validation", "train"])
def test_a_renumbered_subset_does_not_take_imagenets_class_names(images):
    images = dict(sorted(images.items()))
    numbers = {wnid: number for number, wnid in enumerate(sorted({wnid for wnid, _ in images.values()}))}
    source = open_source(write({"subset.tar": shard(images, numbers)}))
    assert source.classes == [str(number) for number in numbers.values()]


def test_a_named_folder_of_one_imagenet_class_is_that_one_class():
    lions = {name: image for name, image in TRAIN.items() if name.startswith("n02129165")}
    assert open_source(write(flat(lions, "lions/"))).classes == ["lions"]


def test_other_data_sets_keep_their_own_classes():
    images = {f"photo{n}": each for n, each in enumerate(TRAIN.values())}
    described = json.dumps({"info": {"features": {"label": {"names": ["-", "lion", "roll", "fish"]}}}})
    source = open_source(write({"a.parquet": parquet(images, DEVKIT_IDS, huggingface=described)}) / "a.parquet")
    assert [source.classes[entry.label] for entry in source.entries[::2]] == ["roll", "lion", "fish"]
    files = {"pets/dog/a.JPEG": images["photo0"][1], "pets/cat/b.JPEG": images["photo1"][1]}
    assert open_source(write({"pets.zip": zipped(files)}) / "pets.zip").classes == ["cat", "dog"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (lambda: {"a.tar": tar(by_class(TRAIN))[:5000]}, "cut short"),
        (lambda: {"a.tar": tar({"n01443537.tar": class_tars()["n01443537.tar"][:1000]})}, r"n01443537\.tar is damaged"),
        (lambda: {"a.tar": tar(class_tars())[: 512 + 10240] + bytes(2**21)}, r"a\.tar is damaged or cut short"),
        (lambda: {f"train-000{n}.tar": shard(HALVES[n % 2]) for n in (0, 3)}, "no shard between train-0000.tar and"),
        (
            lambda: {"0.tar": shard(TRAIN), "_info.json": b'{"splits": {"train": {"filenames": ["0.tar", "1.tar"]}}}'},
            "lacks 1.tar",
        ),
        (lambda: {f"{n}.png": b"" for n in range(11)} | {"train/x.png": b""}, "in no class folder"),
        (lambda: {"a.zip": zipped({f"{name}/a.png": b"" for name in ("train", "val", "a")})}, "holds splits"),
        (lambda: {"a.tar": b"<html>" * 500}, "not a plain tar"),
        (lambda: {"a.zip": zipped(by_class(TRAIN))[:-30]}, "cut short"),
        (lambda: {"a.parquet": parquet(TRAIN)[:-30]}, "not a whole Parquet"),
        (lambda: {"a.tar.gz": tar(by_class(TRAIN), "w:gz")}, "plain .tar"),
        (lambda: {"a.tar": tar({"b.tar": tar(class_tars())})}, "nested too deeply"),
        (lambda: {"a.zip": zipped(class_tars())}, "nested too deeply"),
        (lambda: {"a.tar": tar({"a.jpg": b"", "a.cls": b"cat"})}, "not a whole number"),
        (lambda: {"a.tar": tar({"a.jpg": b"", "a.cls": b"1", "b.jpg": b""})}, "b.jpg has no label"),
        (lambda: {"a.tar": tar({"a.jpg": b"", "a.cls": b"99999999999"})}, "count the classes"),
        (lambda: flat(VAL, "val/") | devkit(), "no train split"),
        (lambda: {"validation-0.parquet": parquet(VAL)}, "no train split"),
        (lambda: {"a.zip": zipped(by_class(VAL, "val/"))}, "no train split"),
        (
            lambda: {"train-0.parquet": parquet(TRAIN), "extra-0.parquet": parquet(VAL)},
            "which extra-0.parquet belongs to",
        ),
        (lambda: {"train-0-of-2.parquet": parquet(TRAIN)}, "Finish the download"),
        (
            lambda: {"full/train-0.parquet": parquet(TRAIN), "small/train-0.parquet": parquet(TRAIN)},
            "not shards of one set",
        ),
        (lambda: {"cat.zip": zipped(flat(VAL)), "dog.zip": zipped(flat(VAL))}, "If each is a class"),
        (lambda: {"1.tar": tar(by_class(TRAIN)), "2.tar": tar(by_class(TRAIN))}, "twice"),
        (lambda: {"1.tar": shard(TRAIN), "2.tar.gz": b"0"}, "plain .tar"),
        (lambda: {"a.tar": tar({"a.jpg": b"", "a.seg.png": b"", "a.cls": b"1"})}, "several images"),
        (lambda: {f"{name}/a.png": b"" for name in ("train", "val", "a", "b", "c")}, "holds splits"),
        (lambda: {f"{name}2017/a.png": b"" for name in ("train", "val", "unlabeled")}, "holds splits"),
        (lambda: class_tars() | {"n01443537/a.JPEG": b""}, "partly unpacked"),
        (lambda: flat(VAL) | {"LOC_val_solution.csv": b"a;b\n1;2"}, "as it came"),
        (
            lambda: flat(VAL) | {"LOC_val_solution.csv": b"ILSVRC2012_val_00000002; n02129165 1 2 3 4\n"},
            "no label for ILSVRC2012_val_00000001",
        ),
    ],
)
def test_what_is_broken_or_unclear_is_refused_by_its_cause(files, cause):
    with pytest.raises(UserError, match=cause):
        open_source(write(files()))


@pytest.mark.parametrize(
    "files",
    [
        lambda: FORMS["folders"]() | {"ILSVRC2012_img_val.tar": tar(flat(VAL))},
        lambda: flat(VAL, "val/") | {"train.tar": tar(class_tars())},
        lambda: by_class(TRAIN) | {"backup.zip": zipped(by_class(VAL)) * 20, "embeddings.parquet": b"0"},
        lambda: flat(TRAIN, "images/"),
        lambda: {"a.zip": zipped(FORMS["folders"]() | {"cover.jpg": b""})},
        lambda: FORMS["original"]() | {f"ILSVRC2012_val_{n:08d}.JPEG": b"" for n in range(20)},
        lambda: {"train-0.parquet": parquet(TRAIN), "eval-0.parquet": parquet(VAL), "assets/logo.png": b"0"},
        lambda: {
            "a.tar": shard(
                {f"{split}/{name}": x for split, own in (("train", TRAIN), ("val", VAL)) for name, x in own.items()}
            )
        },
    ],
)
@pytest.mark.parametrize("root", ["data", "imagenet_eval"])
def test_leftovers_and_other_splits_never_stand_in_for_the_training_set(files, root):
    source = open_source(write(files(), root))
    assert dict(zip(source.keys(), (entry.label for entry in source.entries), strict=True)) == {
        name: LABELS[wnid] for name, (wnid, _) in TRAIN.items()
    }


def test_a_split_that_is_asked_for_must_be_found_and_classes_may_be_named_like_one():
    for source in (write(FORMS["original"]()) / "ILSVRC2012_img_train.tar", write(by_class(TRAIN), "train")):
        with pytest.raises(UserError, match="named as its validation split"):
            open_source(source, "validation")
    assert len(open_source(write({"freight_train/a.png": b"", "steam_train/b.png": b""}, "rail")).classes) == 2


def test_a_part_of_a_reference_is_the_same_fair_draw_from_parquet_as_from_a_folder():
    images = {f"{n:02d}": ("n01443537", encoded(Image.new("L", (8, 8), n), "PNG")) for n in range(40)}
    backwards = dict(reversed(images.items()))
    forms = (write(flat(images), "folder"), write({"a.parquet": parquet(backwards)}, "table"))
    from_folder, from_parquet = ({x[0, 0, 0] for x in open_image_set(form, 8).images(9)} for form in forms)
    assert (from_parquet, len(from_parquet)) == (from_folder, 9)


def test_an_archive_is_listed_once_until_it_changes(monkeypatch):
    file = write({"a.tar": tar(class_tars())}) / "a.tar"
    entries = open_source(file).entries
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.sources.contents.tar_members", None)
        assert open_source(file).entries == entries
    file.write_bytes(tar(by_class(VAL)))
    assert len(open_source(file).entries) == 3


def test_a_damaged_image_in_an_archive_is_named():
    file = write({"a.zip": zipped(by_class(TRAIN))}) / "a.zip"
    flip_byte(file, 300)
    with pytest.raises(Unreadable, match=r"a\.zip: n01443537/n01443537_7\.JPEG"):
        open_source(file).pixels(1, 32)


NAMES = st.lists(st.text("abé ", min_size=1, max_size=45), min_size=1, max_size=3).map("/".join)


@given(
    st.dictionaries(NAMES, st.binary(max_size=1100), max_size=5),
    st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
)
def test_the_tar_index_finds_every_file_that_tarfile_wrote(files, format):
    content = tar(files, format=format)
    members = tar_members(io.BytesIO(content), 0, len(content), "tar")
    assert {each.name: content[each.offset :][: each.size] for each in members} == files
