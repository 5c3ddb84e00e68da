"""Status and report, on folders that are written here as the stages write them."""

import base64
import csv
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from dit.models.config import PAPER_MODELS, DiTConfig
from infra.launch.slurm.queue import Queued
from infra.storage import lease
from infra.storage.files import write_json
from pipeline.results.figures import figures
from pipeline.results.measurements import History
from pipeline.results.runs import find_runs, record_sweep
from pipeline.settings.base import merge
from pipeline.settings.training import TrainSettings
from tests.support import FIXTURES, read_json

STORED = read_json(*FIXTURES.glob("format-1/samples/*/scores/*"))
AS_IN_THE_PAPER = {
    "features": {"name": "inception"},
    "reference": {"location": "/data/VIRTUAL_imagenet256_labeled.npz", "statistics": "stored"},
    "samples": {"count": 50_000, "settings": {"count": 50_000, "steps": 250, "decoder": "stabilityai/sd-vae-ft-mse"}},
}


def write_run(folder, model="S/2", steps=400_000, **changes):
    settings = {
        "model": DiTConfig(**PAPER_MODELS[model]).model_dump(),
        "train": TrainSettings().model_dump(mode="json"),
        "data": {"images": 1_281_167},
        "ranks": 8,
    }
    write_json(
        Path(folder, "run/settings.json"), {"format_version": 1, "kind": "run", "settings": merge(settings, changes)}
    )
    rows = (
        {"step": s, "loss": 1e3 / s, "images_per_second": 512.0, "seconds_left": 90.0}
        for s in range(1000, steps + 1, 1000)
    )
    Path(folder, "run/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_score(folder, fid, step=400_000, sampling=None, **changes):
    record = {"fid": float(fid)} | {key: value for key, value in STORED.items() if not isinstance(value, float)}
    settings = {"samples": {"settings": {"weights": {"step": step}} | (sampling or {})}}
    name = f"step-{step:08d}-{'-'.join(map(str, (sampling or {}).values()))}".rstrip("-")
    write_json(Path(folder, "samples", name, "scores/score.json"), merge(record, AS_IN_THE_PAPER, settings, changes))


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(Path(file).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def rows_of(file):
    with Path(file).open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def test_status_tells_every_state_apart(dit, trained):
    shutil.copytree(trained, "runs/done")
    for name in ("failed", "live", "sweep/stopped", "torn"):
        write_run(f"runs/{name}", steps=200_000)
    record_sweep(
        Path("runs/sweep"),
        [(n, Path("runs/sweep", n), Path("runs/sweep", n, "run"), ["step-00400000"], {}) for n in ("stopped", "new")],
    )
    write_json(Path("runs/failed/run/state.json"), {"error": "The disk is full."})
    write_json(Path("runs/editor/settings.json"), ["not ours"])
    Path("runs/torn/run/settings.json").write_text('{"format_version": 9, "kind": "run"}')
    for step, fid in ((50_000, 90), (100_000, 80)):
        write_score("runs/live", fid, step)
    with Path("runs/live/run/metrics.jsonl").open("a") as log:
        log.write('{"step": 201')
    with lease.hold(Path("runs/live/run")):
        states, table = {each["name"]: each["state"] for each in dit.json("status")}, dit.ok("status", "runs").out
    expected = {"done": "done", "failed": "failed", "live": "running", "torn": "unreadable"}
    assert states == expected | {"sweep/stopped": "stopped", "sweep/new": "not started"}
    assert "live running 200,000/400,000 0.0050 512.0 images/s 0:01:30 FID-50K 80.00 at 100,000" in " ".join(
        table.split()
    )
    assert "The disk is full." in table
    assert "does not exist" in dit.refuses("status", "nowhere")


def test_status_lists_each_slurm_job_once_from_its_submission_on(dit, monkeypatch):
    jobs = {"train-xl2": [Queued("7", "RUNNING", "None"), Queued("8", "PENDING", "Priority")]}
    monkeypatch.setattr("pipeline.cli.results.slurm_queue", lambda: jobs)
    assert [(each["slurm_job"], each["state"]) for each in dit.json("status")] == [("7", "running"), ("8", "queued")]
    write_run("runs/xl2")
    write_json(Path("runs/xl2/run/state.json"), {"slurm_job": "7"})
    with lease.hold(Path("runs/xl2/run")):
        assert [each["name"] for each in dit.json("status")] == ["xl2", "train-xl2 (job 8)"]


@pytest.mark.parametrize(
    ("run", "score", "paper"),
    [
        ({}, {}, "68.4"),
        ({"model": "XL/8"}, {}, "106.41"),
        ({"train": {"learning_rate": 2e-4}}, {}, None),
        ({"data": {"images": 1_000_000}}, {}, None),
        ({}, {"step": 350_000}, None),
        ({}, {"sampling": {"count": 10_000}}, None),
        ({}, {"sampling": {"sampler": "ddim"}}, None),
        ({}, {"sampling": {"guidance": 1.5}}, None),
        ({}, {"features": {"name": "stand-in"}}, None),
        ({}, {"reference": {"location": "/data/imagenet/train", "statistics": "computed"}}, None),
    ],
)
def test_the_papers_number_appears_only_under_its_protocol(dit, run, score, paper):
    write_run("one", **run)
    write_score("one", 70, **score)
    dit.ok("report", "one")
    assert rows_of("one/report.csv")[0].get("paper_fid") == paper
    assert (f"70.00 [{paper}]" if paper else "70.00\n") in Page("one/report.html").text


@pytest.mark.parametrize(
    ("score", "names"),
    [
        ({}, {"SR-DiT B/1", "LightningDiT XL/1"}),
        ({"sampling": {"guidance": 1.5}}, {"LightningDiT XL/1"}),
        ({"sampling": {"count": 10_000}}, set()),
        ({"features": {"name": "stand-in"}}, set()),
    ],
)
def test_published_points_stand_only_beside_scores_on_their_scale_and_are_marked(dit, score, names):
    write_run("one")
    write_score("one", 4, **score)
    drawn = list(figures([History.read(run) for run in find_runs(Path("one"))]))
    assert {point.name for each in drawn for point in each.published} & {"SR-DiT B/1", "LightningDiT XL/1"} == names
    dit.ok("report", "one")
    assert ("other people's published results" in Page("one/report.html").text) == bool(names)


def test_a_figure_never_mixes_protocols():
    for model, fid in (("S/2", 68), ("B/2", 43)):
        folder = f"sweep/{model[0]}"
        write_run(folder, model)
        write_score(folder, fid)
        write_score(folder, fid + 20, step=200_000)
        write_score(folder, fid + 9, sampling={"steps": 16})
    write_score("sweep/S", 1, step=300_000, sampling={"count": 10_000})
    histories = [History.read(run) for run in find_runs(Path("sweep"))]
    points = {(f.y_title, f.x_title.split(" (")[0]): f.series[1].points for f in figures(histories)}
    gflops = pytest.approx(6.06, rel=2e-3)
    assert points["FID-50K", "Training step"] == [(200_000, 88), (400_000, 68)]
    assert points["FID-50K", "Gflops of one forward pass"] == [(gflops, 68)]
    assert points["FID-50K", "Parameters"] == [(32_865_056, 68)]
    assert points["FID-50K", "Training compute"][1] == (pytest.approx(6.06 * 256 * 400_000 * 3, rel=2e-3), 68)
    assert [(x / 6.06, y) for x, y in points["FID-50K", "Sampling compute for one image"]] == [
        (pytest.approx(16, rel=2e-3), 77),
        (pytest.approx(250, rel=2e-3), 68),
    ]
    assert points["Loss", "Gflops of one forward pass"] == [(gflops, pytest.approx(1e3 / 395_500, rel=1e-3))]


def test_a_figure_names_the_runs_that_it_leaves_out():
    for name, count in (("a", 50_000), ("b", 50_000), ("other", 10_000)):
        write_run(f"sweep/{name}")
        for step in (200_000, 400_000):
            write_score(f"sweep/{name}", 50, step, sampling={"count": count})
    scores = [each for each in figures(list(map(History.read, find_runs(Path("sweep"))))) if each.y_title == "FID-50K"]
    assert {(len(each.series), each.caption.rpartition(". ")[2]) for each in scores} == {(2, "No such score: other.")}


def test_names_stay_text_and_the_page_needs_nothing_else(dit):
    names = ["<script>alert(1)</script>", "=1+1", r"_$\frac{$ 猫", 'a,"b"\x1b[2J']
    trials = [
        (name, Path("sweep", str(number)), Path("sweep", str(number), "run"), []) for number, name in enumerate(names)
    ]
    record_sweep(Path("sweep"), [(*trial, {}) for trial in trials])
    for _, folder, *_ in trials:
        write_run(folder, steps=5000)
    shutil.copytree(FIXTURES / "format-1/samples", "sweep/0/samples")
    dit.ok("report", "sweep", out="page.html")
    page = Page("page.html")
    assert "script" not in page.tags
    assert all(name in page.text for name in names)
    kinds, contents = zip(*(link.split(";base64,") for link in page.links), strict=True)
    assert kinds == ("data:text/csv", "data:image/svg+xml", "data:image/png")
    assert base64.b64decode(contents[0]) == Path("page.csv").read_bytes()
    assert set(names[:3]) <= set(ElementTree.fromstring(base64.b64decode(contents[1])).itertext())
    assert [row["run"] for row in rows_of("page.csv")] == [names[0], "'=1+1", *names[2:]]
    assert "\x1b" not in dit.ok("status", "sweep").out
