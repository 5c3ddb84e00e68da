"""The order in which jobs run, with jobs that only note that they did."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from infra.errors import Fault, UserError
from infra.launch import driver
from infra.launch.driver import run_job, run_jobs
from infra.launch.jobs import Job, Plan, unfinished
from infra.launch.launcher import Launcher, Machines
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
class Distributed(Piece):
    stage = "distributed"
    is_distributed = True


class NoRanks(Launcher):
    def _start(self, work, count, distributed):
        raise AssertionError("these jobs start no ranks")


def devices(capacity=1, ranks=1, **placement):
    return NoRanks(placement=Placement(**placement), machines=Machines(ranks, None), capacity=capacity)


def failing(error):
    def work():
        raise error

    return work


def test_a_follower_starts_when_its_file_appears_while_the_job_goes_on():
    followed = threading.Event()
    follower = Piece(out=Path("score"), needs=Path("checkpoint"), work=followed.set)
    job = Distributed(
        out=Path("run"), followers=(follower,), work=lambda: Path("checkpoint").touch() or followed.wait(60)
    )
    assert run_jobs([job], devices(capacity=3, ranks=2))[job.name] is True


def test_scores_go_before_waiting_trials_and_a_failure_stops_only_its_own_followers():
    started = []

    def trial(name, **more):
        score = Piece(out=Path(f"score-{name}"), started=started)
        return Distributed(out=Path(name), started=started, followers=(score,), **more)

    trials = [trial("large"), trial("broken", work=failing(Fault("no GPU"))), trial("small")]
    with pytest.raises(Fault, match=r"1 of 6 jobs failed.*\n  distributed broken: no GPU$"):
        run_jobs(trials, devices())
    assert started == ["large", "score-large", "broken", "small", "score-small"]


def test_small_trials_share_a_node():
    together = threading.Barrier(3, timeout=60)
    sizes = {"a": 4, "b": 2, "c": 2}
    small = [Distributed(out=Path(name), most_ranks=ranks, work=together.wait) for name, ranks in sizes.items()]
    assert sorted(run_jobs(small, devices(capacity=8, ranks=8)).values()) == [0, 1, 2]


def test_restarts_go_on_while_they_get_somewhere_and_never_follow_a_users_error():
    def saves_five_times():
        Path(f"saved-{min(5, len(job.started))}").touch()
        raise Fault("lost")

    job, cluster = Distributed(out=Path("run"), work=saves_five_times), devices(launcher="ray", fruitless_restarts=3)
    with pytest.raises(Fault):
        run_jobs([job], cluster)
    assert len(job.started) == 5 + 3
    job = Distributed(out=Path("run"), work=failing(UserError("typo")))
    with pytest.raises(UserError):
        run_jobs([job], cluster)
    assert len(job.started) == 1


def test_the_follower_of_a_finished_job_inherits_what_that_waited_for():
    Path("samples").touch()
    samples = Piece(out=Path("samples"), needs=Path("checkpoint"), followers=(Piece(out=Path("score")),))
    (left,) = unfinished([Distributed(out=Path("run"), followers=(samples,))])
    assert [(job.out.name, job.needs.name) for job in left.followers] == [("score", "checkpoint")]


def test_slurms_durations():
    forms = {"90": 5400, "1:30": 90, "1:30:05": 5405, "2-3": 183_600, "2-3:04": 183_840, "2-03:04:05": 183_845}
    assert {text: seconds(text) for text in forms} == forms
    assert seconds("UNLIMITED") is seconds("2 days") is None


def test_a_follower_that_cannot_be_started_blocks_no_other_and_fails_the_job_in_the_end(monkeypatch):
    monkeypatch.setattr(driver, "_RETRY_SECONDS", 0)
    Path("checkpoint").touch()
    started = []

    def start(follower):
        if follower.out.name == "refused":
            raise UserError("too many jobs")
        started.append(follower.out.name)

    job = Distributed(
        out=Path("run"), followers=tuple(Piece(out=Path(name), needs=Path("checkpoint")) for name in ("refused", "b"))
    )
    with pytest.raises(UserError, match="piece refused could not be started"):
        run_job(job, devices(), start)
    assert started == ["b"]


def test_ray_never_gives_a_gpu_task_a_used_process():
    from infra.launch.ray.cluster import as_task

    assert [as_task({"CPU": 1, "GPU": gpus})._max_calls for gpus in (0, 1)] == [0, 1]
