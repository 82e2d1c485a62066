"""The generated requests, held to the platform's logged figures."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tests.bench.mock import TOKENIZERS, mocked
from vllm_graft.bench.plan import HEAD, plan

pytestmark = pytest.mark.floor
RANKS = [10, 25, 50, 75, 90, 99]


def lengths(turns):
    return np.array([(each.prompts[turn], each.outputs[turn]) for each, turn in turns]).T


@pytest.mark.parametrize("seed", range(3))
def test_the_plan_has_the_platforms_distribution(seed):
    prompts, outputs = lengths(turns := plan(881, seed))
    assert np.percentile(prompts, RANKS) == pytest.approx([7197, 8191, 13_381, 39_078, 85_506, 131_150], rel=0.01)
    assert np.percentile(outputs, RANKS) == pytest.approx([58, 95, 197, 368, 1600, 4640], rel=0.02)
    assert [prompts.mean(), outputs.mean()] == pytest.approx([29_878, 512], rel=0.02)
    shares = np.histogram(prompts, [0, *(1024 << n for n in range(2, 9))], weights=prompts)[0] / prompts.sum()
    assert shares == pytest.approx([0.002, 0.04, 0.11, 0.12, 0.19, 0.48, 0.06], abs=0.01)
    assert outputs[prompts < 2048].sum() / outputs.sum() == pytest.approx(0.46, abs=0.01)

    places = {(each.number, turn): place for place, (each, turn) in enumerate(turns)}
    gaps = [place - places[number, turn - 1] for (number, turn), place in places.items() if turn]
    assert min(gaps) > 0 and 5 < np.median(gaps) < 30
    reusable = sum(each.prompts[turn - 1] if turn else HEAD for each, turn in turns if each.agent is not None)
    assert reusable / prompts.sum() == pytest.approx(0.656, abs=0.005)


def test_a_plan_of_any_size_has_that_many_requests():
    assert [len(plan(count, seed=count)) for count in range(1, 40)] == list(range(1, 40))


@pytest.mark.parametrize(("tokenizer", "scale"), [("bytes", 0.25), ("words", 0.1)])
def test_the_server_counts_the_planned_lengths(bench, tokenizer, scale):
    with mocked(tokenize=TOKENIZERS[tokenizer]) as mock:
        run = bench("--url", mock.url, "--count", 120, "--scale", scale)
    prompts, outputs = lengths(plan(120, 0)) * scale
    # In bytes, the template's marks for an empty turn take nearly 200 tokens.
    assert [each["prompt_tokens"] for each in run.requests] == pytest.approx(prompts.tolist(), rel=0.04, abs=200)
    assert [each["output_tokens"] for each in run.requests] == pytest.approx(outputs.tolist(), abs=0.5)
    # The mock's cache is perfect and works on tokens, so it is an oracle for the reusable share.
    assert run.summary["cached_share"] == pytest.approx(0.656, abs=0.02)
    assert run.summary["reusable_share"] == pytest.approx(run.summary["cached_share"], abs=0.015)
    assert f"{run.summary['lengths']['prompt']['P50']:,.0f}" in run.out

    sent = mock.bodies[-120:]
    with_results = sum(any(message["role"] == "tool" for message in body["messages"]) for body in sent)
    with_images = sum(isinstance(body["messages"][1]["content"], list) for body in sent)
    assert (with_results, with_images) == (round(120 * 690 / 881), round(120 * 27 / 881))
    assert all(body["ignore_eos"] for body in sent)


def test_a_seed_gives_the_same_requests_in_another_process_and_in_a_range(bench):
    with mocked() as mock:
        flags = ["--url", mock.url, "--count", "40", "--scale", "0.05"]
        bench(*flags)
        whole = mock.bodies[-40:]
        command = [sys.executable, "-m", "vllm_graft", "bench", *flags, "--range", "15:"]
        subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": "1"}, check=True)
        assert mock.bodies[-25:] == whole[15:]
        bench(*flags, "--seed", 1)
        assert not any(body in whole for body in mock.bodies[-40:])


def test_a_range_counts_as_reusable_only_what_it_sent(bench):
    with mocked() as mock:
        flags = ["--url", mock.url, "--count", 60, "--scale", 0.1, "--range", "30:50", "--max-output", 9]
        cold, warm = bench(*flags), bench(*flags)
    assert [each["number"] for each in cold.requests] == list(range(30, 50))
    assert cold.summary["lengths"]["output"]["max"] == 9
    assert cold.summary["reusable_share"] == pytest.approx(cold.summary["cached_share"], abs=0.02)
    assert warm.summary["reusable_share"] == cold.summary["reusable_share"] < 0.9 < warm.summary["cached_share"]
    assert "had seen these prompts" in warm.out and "had seen these prompts" not in cold.out


@pytest.mark.parametrize(
    ("refused", "note"), [("'image_url'", "Images are"), ("'tools'", "Tool definitions"), ("'ignore_eos'", "end early")]
)
def test_what_a_server_refuses_is_left_out(bench, refused, note):
    with mocked(fault=lambda body, _: 400 if refused in str(body) else None) as mock:
        run = bench("--url", mock.url, "--count", 30, "--scale", 0.05)
    assert run.summary["success"] == 1 and note in run.err
    assert run.summary["lengths"]["prompt"]["mean"] == pytest.approx(lengths(plan(30, 0))[0].mean() * 0.05, rel=0.05)


def test_a_short_context_is_told_a_scale_that_fits(bench):
    with mocked(context=2000) as mock:
        too_long = bench("--url", mock.url, "--count", 20, "--scale", 0.03)
        fitting = bench("--url", mock.url, "--count", 20, "--scale", too_long.err.split("--scale ")[1].split()[0])
    assert (too_long.status, fitting.status) == (1, 0)
    assert 1700 < fitting.summary["lengths"]["prompt"]["max"] < 2000
