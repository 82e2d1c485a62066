import pytest

from vllm_graft.bench.client import Measurement
from vllm_graft.bench.score import points, summarise

pytestmark = pytest.mark.floor


def test_a_logged_26028_is_675():
    """A minute's tokens in the shares of that run: 4,428 + 16,920 + 4,680 of the log's points."""
    tokens = {"output": 410, "uncached": 9400, "cached": 13_000}
    assert round(sum(points(tokens, 60).values())) == 675


def test_the_score_is_the_published_formula_over_the_whole_time():
    results = [
        Measurement(seconds=4, ttft=1, prompt_tokens=9000, cached_tokens=2000, output_tokens=300),
        Measurement(seconds=5, ttft=2, prompt_tokens=30_000, cached_tokens=25_000, output_tokens=100),
        Measurement(seconds=1, error="refused"),
    ]
    summary = summarise(results)
    assert summary["score"] == pytest.approx((16.796 * 400 + 2.799 * 12_000 + 0.56 * 27_000) / 10, rel=2e-4)
    assert summary["speed_p10"] == pytest.approx(0.9 * 100 / 5 + 0.1 * 300 / 4)
    assert (summary["prefill_speed"], summary["decode_speed"]) == (12_000 / 3, 398 / 6)


@pytest.mark.parametrize(
    ("change", "failures", "missed"),
    [
        ({}, 1, []),
        ({"prompt_tokens": 40_000, "cached_tokens": 20_000}, 0, ["score"]),
        ({"output_tokens": 199}, 0, ["speed_p10"]),
        ({"ttft": 5.01}, 0, ["ttft_p90"]),
        ({"ttft": None}, 0, ["ttft_p90"]),
        ({"cached_tokens": 49_999}, 0, ["cached_share"]),
        ({}, 2, ["success"]),
    ],
)
def test_each_gate_passes_at_its_limit_and_fails_past_it(change, failures, missed):
    fields = {"seconds": 10, "ttft": 5, "prompt_tokens": 100_000, "cached_tokens": 50_000, "output_tokens": 200}
    results = [Measurement(**fields | change)] * (100 - failures) + [Measurement(error="refused")] * failures
    assert [name for name, passed in summarise(results)["gates"].items() if not passed] == missed


def test_hits_from_an_earlier_run_do_not_hide_misses():
    warm = Measurement(seconds=1, prompt_tokens=100, cached_tokens=90, reusable_tokens=10)
    missed = Measurement(seconds=1, prompt_tokens=100, cached_tokens=0, reusable_tokens=90)
    assert summarise([warm, missed])["reused_share"] == 0.1
