"""`make gpu-report`, rehearsed on the CPU."""

import re
import time
from pathlib import Path

import pytest

from benchmarks.gpu_report import parts
from benchmarks.gpu_report.__main__ import GIGABYTES, _waves, main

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
    tested = parts.Runner(tmp_path, time.monotonic() + 100).test("", workers=1)
    assert [test.outcome for test in tested] == ["passed", "failed", "passed", "failed", "skipped", "passed"]
    assert ("the reason" in tested[1].details, "status -9" in tested[3].details) == (True, True)


def test_a_hang_ends_at_the_deadline_and_is_reported(suite, tmp_path):
    suite.write_text(SUITE.replace('assert 1 == 2, "the reason"', "time.sleep(999)"))
    tested = parts.Runner(tmp_path, time.monotonic() + 5).test("test_b or test_c", workers=1)
    assert [("time was up" in test.details, test.outcome) for test in tested] == [(True, "failed")] * 2


def test_an_80_gb_card_takes_two_waves():
    assert len(list(_waves(list(GIGABYTES)))) == 2


@pytest.mark.slow
def test_a_rehearsal_needs_no_download_and_reports_every_part_past_a_failure(monkeypatch, tmp_path):
    Path("sitecustomize.py").write_text(
        "import sys\nif 'sample-text.order' in ' '.join(sys.orig_argv): sys.exit('the planted failure')"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with pytest.raises(SystemExit, match="1 parts failed, such as sample-text"):
        main(("tests", "sample-text", "train"), keyword="test_random_draws or test_activation")
    page = Path("gpu-report.md").read_text()
    assert ("2 passed, 0 failed, 1 skipped" in page, "the planted failure" in page) == (True, True)
    assert re.search(r"\| Training S/8.*\| [\d.]+x \|", page)
    assert len(re.findall(r"^\| `.*% \|$", page, re.MULTILINE)) == 2 * 10
