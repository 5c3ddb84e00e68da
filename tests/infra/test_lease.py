import json

import pytest

from infra.errors import UserError
from infra.storage import lease
from tests.infra.leases import assert_one_successor
from tests.waiting import wait_for


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.05)


def test_a_live_holder_is_respected_here_and_from_another_host(tmp_path, monkeypatch):
    with lease.hold(tmp_path) as held:
        with pytest.raises(UserError, match="in use"), lease.hold(tmp_path):
            pass
        monkeypatch.setattr(lease, "_machine", lambda: "elsewhere")
        with pytest.raises(UserError, match="in use"), lease.hold(tmp_path):
            pass
        held.check()
    assert not list(tmp_path.iterdir())


def test_a_reused_process_id_is_not_the_holder(tmp_path):
    with lease.hold(tmp_path) as held:
        holder = json.loads(held.file.read_text())
    held.file.write_text(json.dumps(holder | {"token": "other", "started": holder["started"] - 5}))
    with lease.hold(tmp_path) as successor:
        assert successor.is_held()


def test_one_successor_replaces_a_silent_holder_which_then_cannot_commit(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "TIMEOUT_SECONDS", 0.3)
    assert_one_successor(tmp_path, contenders=6)


def test_a_requeued_job_does_not_wait_for_its_earlier_attempt_on_another_host(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with lease.hold(tmp_path) as earlier:
        monkeypatch.setattr(lease, "_machine", lambda: "elsewhere")
        with pytest.raises(UserError, match="Slurm job 7"), lease.hold(tmp_path):
            pass
        monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
        with lease.hold(tmp_path):
            assert not earlier.is_held()


def test_a_process_takes_over_the_lease_that_it_could_not_remove(tmp_path):
    with lease.hold(tmp_path) as held:
        content = held.file.read_bytes()
    held.file.write_bytes(content)
    with lease.hold(tmp_path) as again:
        assert again.is_held()


def test_the_heartbeat_outlives_any_error(tmp_path, monkeypatch):
    beats = []

    def utime(file):
        beats.append(file)
        raise RuntimeError("Credentials were refreshed, but the refreshed credentials are still expired.")

    monkeypatch.setattr(lease.os, "utime", utime)
    with lease.hold(tmp_path):
        wait_for(lambda: len(beats) > 2, seconds=20)
