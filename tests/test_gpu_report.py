"""`make gpu-report`, rehearsed on the CPU."""

import re
import time
from pathlib import Path

import pytest

from benchmarks import turns
from benchmarks.gpu_report import parts
from benchmarks.gpu_report.__main__ import GIGABYTES, _waves, main
from benchmarks.measure import both, rate, steady
from infra.errors import Fault

SUITE = """
import os, time, pytest
pytestmark = pytest.mark.gpu
def test_a_passes(): pass
def test_b_fails(): assert 1 == 2, "the reason"
def test_c_passes(): pass
def test_d_crashes(): os.kill(os.getpid(), 9)
def test_e_skips(): pytest.skip()
def test_f_passes(): pass
"""


@pytest.fixture
def suite(tmp_path, monkeypatch):
    Path("tests").mkdir()
    Path("conftest.py").write_text("def pytest_addoption(parser): parser.addoption('--rehearse', action='store_true')")
    Path("pytest.ini").write_text("[pytest]\nmarkers = gpu")
    monkeypatch.setattr(parts, "ROOT", tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    return Path("tests/test_it.py")


def test_a_failure_or_a_crash_stops_no_other_test(suite, tmp_path):
    suite.write_text(SUITE)
    tested = parts.Runner(tmp_path, time.monotonic() + 100, patience=100).test("", workers=1)
    assert [test.outcome for test in tested] == ["passed", "failed", "passed", "failed", "skipped", "passed"]
    assert ("the reason" in tested[1].details, "status -9" in tested[3].details) == (True, True)


def test_tests_that_are_cut_short_are_reported_and_go_on_at_the_end(suite, tmp_path):
    suite.write_text(SUITE.replace('assert 1 == 2, "the reason"', "time.sleep(999)"))
    runner = parts.Runner(tmp_path, time.monotonic() + 100, patience=5)
    tested = runner.test("test_a or test_b or test_c", workers=1)
    assert [test.outcome for test in tested] == ["passed", "unfinished", "unfinished"]
    assert "time was up" in tested[1].details
    suite.write_text(SUITE)
    assert [test.outcome for test in runner.finish_tests(tested, workers=2)] == ["passed", "failed", "passed"]


@pytest.mark.slow
def test_a_side_that_hangs_does_not_keep_the_others_from_their_turn(monkeypatch):
    monkeypatch.setenv(turns.LOCK_VARIABLE, str(Path("turns").absolute()))
    monkeypatch.setenv(turns.PATIENCE_VARIABLE, "8")
    hung, timed = both(lambda: steady(time.sleep, 999), lambda: steady(rate, time.time, 1))
    assert ("terminated abruptly" in hung.failure, timed.failure, timed.rate > 0) == (True, "", True)


def test_an_80_gb_card_takes_three_waves():
    assert len(list(_waves(list(GIGABYTES)))) == 3


@pytest.mark.slow
def test_a_rehearsal_needs_no_download_and_reports_every_part_past_a_failure(monkeypatch, tmp_path):
    Path("sitecustomize.py").write_text(
        "import sys\nif 'sample-text.order' in ' '.join(sys.orig_argv): sys.exit('the planted failure')"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with pytest.raises(Fault, match="1 of the parts failed, such as sample-text"):
        main(("tests", "sample-text", "train"), keyword="test_random_draws or test_activation")
    page = Path("gpu-report.md").read_text()
    assert ("2 passed, 0 failed, 1 skipped" in page, "the planted failure" in page) == (True, True)
    assert re.search(r"\| Training S/4.*\| [\d.]+x \|", page)
    assert len(re.findall(r"^\| `.*% \|$", page, re.MULTILINE)) == 2 * 10
