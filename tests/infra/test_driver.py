"""The order in which jobs run, with jobs that only note that they did."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import pytest

from infra.errors import Fault, UserError
from infra.launch import followers
from infra.launch.driver import Pool, drive
from infra.launch.jobs import Job, Plan, unfinished
from infra.launch.placement import Placement
from infra.launch.slurm.queue import seconds


@dataclass(frozen=True, kw_only=True)
class Piece(Job):
    stage = "piece"
    work: Callable = field(default=lambda: None, repr=False)
    started: list = field(default_factory=list, repr=False)

    def plan(self, machines):
        def carry_out(launcher):
            self.started.append(self.out.name)
            return self.work()

        return Plan({}, carry_out)

    def finished(self):
        return "done" if self.out.exists() else None

    def progress(self):
        return len(list(Path().glob("saved-*")))


@dataclass(frozen=True, kw_only=True)
class Gang(Piece):
    stage = "gang"
    is_distributed = True


class Devices(Pool):
    def __init__(self, capacity, ranks):
        self.capacity, self.ranks = capacity, ranks

    def likely_hardware(self):
        return None

    def launcher(self, watch, slots):
        return SimpleNamespace(machines=None)


def failing(error):
    def work():
        raise error

    return work


def test_a_follower_starts_when_its_file_appears_while_the_job_goes_on():
    followed = threading.Event()
    follower = Piece(out=Path("score"), needs=Path("checkpoint"), work=followed.set)
    job = Gang(out=Path("run"), followers=(follower,), work=lambda: Path("checkpoint").touch() or followed.wait(60))
    assert drive([job], Devices(capacity=3, ranks=2), Placement())[job.name] is True


def test_waiting_gangs_go_first_and_a_failure_stops_only_its_own_followers():
    started = []

    def trial(name, **more):
        score = Piece(out=Path(f"score-{name}"), started=started)
        return Gang(out=Path(name), started=started, followers=(score,), **more)

    trials = [trial("large"), trial("broken", work=failing(Fault("no GPU"))), trial("small")]
    with pytest.raises(Fault, match=r"1 of 6 jobs failed.*\n  gang broken: no GPU$"):
        drive(trials, Devices(capacity=1, ranks=1), Placement())
    assert started == ["large", "broken", "small", "score-large", "score-small"]


def test_restarts_go_on_while_they_get_somewhere_and_never_follow_a_users_error():
    def saves_five_times():
        Path(f"saved-{min(5, len(job.started))}").touch()
        raise Fault("lost")

    job, placement = Gang(out=Path("run"), work=saves_five_times), Placement(launcher="ray", fruitless_restarts=3)
    with pytest.raises(Fault):
        drive([job], Devices(1, 1), placement)
    assert len(job.started) == 5 + 3
    job = Gang(out=Path("run"), work=failing(UserError("typo")))
    with pytest.raises(UserError):
        drive([job], Devices(1, 1), placement)
    assert len(job.started) == 1


def test_the_follower_of_a_finished_job_inherits_what_that_waited_for():
    Path("samples").touch()
    samples = Piece(out=Path("samples"), needs=Path("checkpoint"), followers=(Piece(out=Path("score")),))
    (left,) = unfinished([Gang(out=Path("run"), followers=(samples,))])
    assert [(job.out.name, job.needs.name) for job in left.followers] == [("score", "checkpoint")]


def test_slurms_durations():
    forms = {"90": 5400, "1:30": 90, "1:30:05": 5405, "2-3": 183_600, "2-3:04": 183_840, "2-03:04:05": 183_845}
    assert {text: seconds(text) for text in forms} == forms
    assert seconds("UNLIMITED") is seconds("2 days") is None


def test_a_follower_that_cannot_be_started_blocks_no_other_and_fails_the_job_in_the_end(monkeypatch):
    monkeypatch.setattr(followers, "_RETRY_SECONDS", 0)
    Path("checkpoint").touch()
    started = []

    def start(follower):
        if follower.out.name == "refused":
            raise UserError("too many jobs")
        started.append(follower.out.name)

    job = Gang(
        out=Path("run"), followers=tuple(Piece(out=Path(name), needs=Path("checkpoint")) for name in ("refused", "b"))
    )
    with pytest.raises(UserError, match="piece refused could not be started"):
        followers.carry_out(job, SimpleNamespace(machines=None), start)
    assert started == ["b"]


def test_ray_never_gives_a_gpu_task_a_used_process():
    from infra.launch.ray.cluster import as_task

    assert [as_task({"CPU": 1, "GPU": gpus})._max_calls for gpus in (0, 1)] == [0, 1]
