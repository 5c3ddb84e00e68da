import io
import os
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from infra.errors import UserError
from pipeline.settings.site import EMBEDDED_SOURCE
from pipeline.sources.folders import FolderSource
from pipeline.sources.opening import open_source
from pipeline.sources.pixels import Unreadable, centre_crop
from pipeline.sources.source import Entry
from tests.support import encoded, picture, write_class_folders

COLOUR = picture(0, (32, 32))
GREY = COLOUR.convert("L")


def pixels_of(tmp_path, content, name="image.JPEG"):
    (tmp_path / "s/a").mkdir(parents=True)
    (tmp_path / "s/a" / name).write_bytes(content)
    return open_source(tmp_path / "s").pixels(0, 32)


def rotated_by_exif():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(COLOUR, "JPEG", quality=100, subsampling=0, exif=exif)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        pytest.param(encoded(GREY, "JPEG", quality=100), GREY, id="greyscale"),
        pytest.param(encoded(COLOUR.convert("CMYK"), "JPEG", quality=100), COLOUR, id="CMYK"),
        pytest.param(encoded(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), "PNG"), GREY, id="16-bit PNG"),
        pytest.param(
            b"P5 32 32 65535\n" + (np.asarray(GREY, ">u2") * 257).astype(">u2").tobytes(), GREY, id="16-bit PGM"
        ),
        pytest.param(encoded(COLOUR, "PNG"), COLOUR, id="PNG named JPEG"),
        pytest.param(encoded(COLOUR, "WEBP", lossless=True), COLOUR, id="WebP"),
        pytest.param(encoded(GREY.convert("P"), "GIF"), GREY, id="palette"),
        pytest.param(rotated_by_exif(), COLOUR.rotate(-90, expand=True), id="turned by its EXIF"),
        pytest.param(encoded(Image.new("RGB", (1, 3), "teal"), "PNG"), Image.new("RGB", (32, 32), "teal"), id="tiny"),
    ],
)
def test_odd_images_give_the_right_pixels(tmp_path, content, expected):
    assert np.abs(pixels_of(tmp_path, content).astype(int) - np.asarray(expected.convert("RGB"))).max() <= 4


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparent_parts_are_white_whatever_lies_under_them(tmp_path, mode):
    rgba = np.full((32, 32, 4), 90, np.uint8)
    rgba[:, :16, 3], rgba[:, 16:, 3] = 0, 255
    pixels = pixels_of(tmp_path, encoded(Image.fromarray(rgba).convert(mode), "PNG"), "no extension")
    assert (pixels[:, :16] == 255).all()
    assert (pixels[:, 16:] == 90).all()


def test_the_crop_is_adms():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (131, 203, 3), dtype=np.uint8))
    by_hand = image.resize((101, 65), Image.BOX).resize((50, 32), Image.BOX).resize((38, 24), Image.BICUBIC)
    assert np.array_equal(centre_crop(image, 24), np.asarray(by_hand)[:, 7:31])


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"<html>",
        encoded(COLOUR, "JPEG")[:700],
        encoded(Image.new("L", (1, 500)), "PNG"),
        encoded(GREY.convert("F"), "TIFF"),
        encoded(GREY.convert("I"), "TIFF"),
    ],
    ids=["empty", "html", "cut short", "sliver", "float", "32-bit"],
)
def test_unreadable_images_are_named(tmp_path, content):
    with pytest.raises(Unreadable, match=r"image\.JPEG"):
        pixels_of(tmp_path, content)


def test_stray_files_are_passed_over(tmp_path):
    root = write_class_folders(tmp_path / "s", classes=2, per_class=2)
    clean = open_source(root)
    for name in (
        ".DS_Store",
        "class0/._x.JPEG",
        "class1/Thumbs.db",
        "LICENSE.txt",
        "class0/boxes.xml",
        "__MACOSX/a/x.png",
        ".cache/y.png",
    ):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"\0\5\26\7")
    assert open_source(root) == clean


def test_wnid_folders_keep_their_imagenet_labels(tmp_path):
    for wnid in ("n15075141", "n01443537"):
        (tmp_path / wnid).mkdir()
        COLOUR.save(tmp_path / wnid / "a.png")
    source = open_source(tmp_path)
    assert [entry.label for entry in source.entries] == [1, 999]
    assert len(source.classes) == 1000
    assert source.classes[1].startswith("goldfish")
    (tmp_path / "misc").mkdir()
    COLOUR.save(tmp_path / "misc/a.png")
    with pytest.raises(UserError, match="`misc` is not one"):
        open_source(tmp_path)


def test_ambiguous_layouts_are_refused(tmp_path):
    for split in ("train", "val"):
        write_class_folders(tmp_path / split, classes=2, per_class=1)
    assert open_source(tmp_path) == open_source(tmp_path / "train")
    assert open_source(tmp_path, "validation") == open_source(tmp_path / "val")
    with pytest.raises(UserError, match="no test split"):
        open_source(tmp_path, "test")
    write_class_folders(tmp_path / "extra", classes=2, per_class=1)
    with pytest.raises(UserError, match=r"holds splits.*train"):
        open_source(tmp_path)
    COLOUR.save(tmp_path / "extra/loose.png")
    with pytest.raises(UserError, match="in no class folder"):
        open_source(tmp_path / "extra")
    (tmp_path / "train/class0/loop").symlink_to(tmp_path / "train")
    with pytest.raises(UserError, match="contains it"):
        open_source(tmp_path / "train")
    (tmp_path / "val/class2").symlink_to(tmp_path / "unmounted")
    with pytest.raises(UserError, match="link to nothing"):
        open_source(tmp_path / "val")


def test_names_in_any_encoding_work(tmp_path):
    for folder in ("été 1", os.fsdecode(b"caf\xe9")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"{folder}.v2.png").write_bytes(encoded(COLOUR, "PNG"))
    source = open_source(tmp_path)
    assert source.classes == ["caf\ufffd", "été 1"]
    assert np.array_equal(source.pixels(0, 32), Image.open(io.BytesIO(encoded(COLOUR, "PNG"))))


@given(st.lists(st.text("ab.-2é ", min_size=1, max_size=4) | st.just("x" * 200), max_size=30))
def test_keys_are_safe_and_unique(names):
    keys = FolderSource("", [Entry(f"class/{name}.png", 0) for name in names], []).keys()
    assert len(set(keys)) == len(names)
    assert all(re.fullmatch(r"[\w-]{1,88}", key, re.ASCII) for key in keys)


def test_the_embedded_sample_has_200_of_each_class():
    source = open_source(Path(EMBEDDED_SOURCE))
    assert np.bincount([entry.label for entry in source.entries]).tolist() == [200] * 10
    assert source.classes[1] == "Trouser"


@pytest.mark.parametrize("wrappers", [["images"], ["seg_test", "seg_train"], ["train2017", "val2017", "extra"]])
def test_a_source_given_one_level_too_high_is_refused(tmp_path, wrappers):
    for wrapper in wrappers:
        write_class_folders(tmp_path / wrapper, classes=2, per_class=1)
    with pytest.raises(UserError, match=r"ive.*/(images|seg_train|train2017)\."):
        open_source(tmp_path)


def test_classes_may_have_subfolders_and_be_called_train(tmp_path):
    for name in ("bus", "car", "train"):
        write_class_folders(tmp_path / name, classes=2, per_class=1)
    assert [entry.label for entry in open_source(tmp_path).entries] == [0, 0, 1, 1, 2, 2]
