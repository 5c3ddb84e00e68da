"""Time the listing of as many images as ImageNet has. The files are empty and in the page cache."""

import io
import os
import tarfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pyarrow.parquet

from benchmarks.case import Case
from benchmarks.measure import isolated, run_dit
from pipeline.settings.images import EncodeSettings
from pipeline.sources import imagenet
from pipeline.sources.opening import open_source
from pipeline.stages.encode import Encode

_IN_A_CLASS = 1281


def listing(case: Case, scratch: Path) -> Iterator[tuple[str, str]]:
    forms = {
        "class folders": scratch / "folders",
        "a tar of tars": scratch / "train.tar",
        "Parquet": scratch / "parquet",
    }
    folders, tar, parquet = forms.values()
    parquet.mkdir()
    template = b"".join(
        tarfile.TarInfo(f"n00000000_{n}.JPEG").tobuf(tarfile.GNU_FORMAT) for n in range(_IN_A_CLASS)
    ) + bytes(1024)
    with tarfile.open(tar, "w", format=tarfile.GNU_FORMAT) as outer:
        for wnid, label in imagenet.labels().items():
            names = [f"{wnid}_{number}.JPEG" for number in range(_IN_A_CLASS)]
            (folders / wnid).mkdir(parents=True)
            (first := folders / wnid / names[0]).touch()
            for name in names[1:]:
                os.link(first, f"{first.parent}/{name}")
            (info := tarfile.TarInfo(f"{wnid}.tar")).size = len(template)
            outer.addfile(info, io.BytesIO(template))
            rows = [{"image": {"bytes": b"", "path": name}, "label": label} for name in names]
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), parquet / f"{label}.parquet")
    for form, location in forms.items():
        count, seconds, peak, _ = isolated(_count, location, CUDA_VISIBLE_DEVICES="")
        yield f"Listing {count:,} images in {form}", f"{seconds:.0f} s, {peak / 1e9:.1f} GB"
    isolated(_pretend_to_encode, folders, scratch / "latents")
    yield (
        "`dit encode` again, on those class folders",
        f"{run_dit('encode', folders, scratch / 'latents').seconds:.0f} s",
    )


def _pretend_to_encode(source: Path, out: Path) -> None:
    """Write empty shards with the manifest records that real ones would have."""
    job = Encode.of(source, out, EncodeSettings())
    pieces = job._pieces()
    with pieces.output.claim() as lease:
        for piece in range(len(pieces)):
            stamp = job.source.stamp(pieces.indices(piece))
            pieces.write(piece, [], lease, partial(dict, content="none", stamp=stamp))
        pieces.commit(pieces.assemble(job.source.classes), lease)


def _count(location: Path) -> int:
    return len(open_source(location).entries)
