import json
from dataclasses import replace

import pytest

from vllm_graft.cli import main
from vllm_graft.devices import bi_v100
from vllm_graft.devices.child import Outcome
from vllm_graft.doctor import checks, report


def run(capsys, *flags):
    status = main(["doctor", "--json", *flags])
    return status, json.loads(capsys.readouterr().out)


@pytest.mark.slow
def test_on_this_machine(capsys):
    status, found = run(capsys)
    assert (status, found["vllm"].endswith("fully patched")) == (0, True)
    assert all(result["ms"] > 0 for name, result in found["checks"].items() if name.startswith("torch"))
    assert "failed" not in [result["status"] for result in found["checks"].values()]


@pytest.fixture
def card(monkeypatch):
    """A BI-V100 on which every check passes, but those given other outcomes."""
    outcomes = {}
    monkeypatch.setattr(checks, "KIND", replace(bi_v100.describe(), vendor_ops=dict))
    monkeypatch.setattr(checks, "ranks", lambda: 4)
    monkeypatch.setattr(report, "run_python", lambda command, _: outcomes.get(command[-1], Outcome("[0.0, 1.0]", None)))
    return outcomes


def test_what_may_hang_the_card_needs_a_flag(card, capsys):
    _, found = run(capsys)
    skipped = [name.split()[0] for name, result in found["checks"].items() if "--risky" in result["detail"]]
    assert skipped == ["Triton"] * 6 + ["graph"]
    assert found["recommended"] == ["VLLM_GRAFT_TRITON=0", "VLLM_GRAFT_GRAPHS=0", "-tp 4", "--dtype half"]
    assert "VLLM_GRAFT_TRITON=1" in run(capsys, "--risky")[1]["recommended"]


@pytest.mark.parametrize("outcome", [Outcome("[0.5, 1.0]", None), Outcome("[NaN, 1.0]", None), Outcome("", "failed")])
def test_a_wrong_kernel_fails_the_report(card, capsys, outcome):
    card["torch experts, decode"] = outcome
    status, found = run(capsys)
    assert (status, found["checks"]["torch experts, decode"]["status"]) == (1, "failed")


def test_nothing_more_runs_on_a_card_that_has_hung(card, capsys):
    card["Triton attention, 512 on 8,192"] = Outcome("", "did not finish in 180 s")
    assert "may be stuck" in run(capsys, "--risky")[1]["checks"]["graph capture"]["detail"]
