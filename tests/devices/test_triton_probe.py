from dataclasses import replace

import psutil
import pytest

from vllm_graft.devices import bi_v100, cpu
from vllm_graft.devices.triton_probe import judge
from vllm_graft.errors import GraftError

CARD = replace(cpu.describe(), name="a card", triton_off=None)


@pytest.fixture
def trial(tmp_path, monkeypatch):
    """Writes a trial that notes its process id each time that it runs."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("VLLM_GRAFT_TRITON", raising=False)
    log = tmp_path / "runs"
    log.touch()

    def write(code=""):
        (tmp_path / "trial.py").write_text(
            f"import os\nprint(os.getpid(), file=open({str(log)!r}, 'a'), flush=True)\n{code}"
        )
        return tmp_path / "trial.py"

    write.runs = lambda: [int(line) for line in log.read_text().split()]
    return write


def test_the_real_trial_passes_in_the_interpreter(trial, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert judge(CARD).usable


def test_the_verdict_is_kept_for_that_device_and_those_versions(trial, monkeypatch):
    assert judge(CARD, trial()).usable
    assert judge(CARD, trial()).usable
    assert len(trial.runs()) == 1
    judge(replace(CARD, name="another"), trial())
    monkeypatch.setattr("torch.__version__", "9")
    judge(CARD, trial())
    assert len(trial.runs()) == 3


@pytest.mark.parametrize(
    ("code", "reason"), [("exit('the result is wrong')", "the result is wrong"), ("os.abort()", "status -6")]
)
def test_a_failure_says_why(trial, code, reason):
    verdict = judge(CARD, trial(code))
    assert (verdict.usable, reason in verdict.reason, "\n" in verdict.reason) == (False, True, False)


def test_a_hung_trial_is_killed_and_not_run_again(trial):
    for _ in range(2):
        assert "did not finish in 2 s" in judge(CARD, trial("import time; time.sleep(600)"), time_limit=2).reason
    (pid,) = trial.runs()
    assert not psutil.pid_exists(pid) or psutil.Process(pid).wait(30) != 0


def test_the_bi_v100_is_tried_only_when_asked(trial, monkeypatch):
    assert "wedge" in judge(bi_v100.describe(), trial()).reason
    assert not trial.runs()
    monkeypatch.setenv("VLLM_GRAFT_TRITON", "1")
    assert judge(bi_v100.describe(), trial()).usable


def test_it_can_be_turned_off_anywhere(trial, monkeypatch):
    monkeypatch.setenv("VLLM_GRAFT_TRITON", "0")
    assert not judge(CARD, trial()).usable
    assert not trial.runs()
    monkeypatch.setenv("VLLM_GRAFT_TRITON", "no")
    with pytest.raises(GraftError, match="VLLM_GRAFT_TRITON must be"):
        judge(CARD, trial())
