import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import PIL.Image
import pytest

from tests.bench.mock import chunk, mocked
from tests.support import talker
from tests.support.server import free_port, serve
from vllm_graft.bench import client

pytestmark = pytest.mark.floor
SMALL = ["--count", 8, "--scale", 0.02]


def ask(text, **fields):
    return {"messages": [{"role": "user", "content": text}]} | fields


def lines(*bodies):
    return "".join(json.dumps(body, ensure_ascii=False) + "\n" for body in bodies)


def own(text):
    Path("own.jsonl").write_bytes(text if isinstance(text, bytes) else text.encode())
    return "--requests", "own.jsonl"


def at(text, change):
    """A fault for the one request that says `text`."""
    return lambda body, chunks: change(chunks) if body["messages"][-1]["content"] == text else None


def assert_refused(run, *words):
    assert run.status == 1 and not run.out and not hasattr(run, "summary")
    assert run.err.splitlines()[-1].startswith("vllm-graft: ")
    assert all(word in run.err.splitlines()[-1] for word in words), run.err


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text,
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff\n" + text.replace("\n", "\n \n\n").rstrip(),
        lambda text: lines(*({"custom_id": "a", "body": json.loads(line)} for line in text.split("\n")[:-1])),
    ],
    ids=["clean", "BOM", "CRLF", "empty lines", "batch"],
)
def test_the_users_requests_are_sent_as_they_are(bench, saved):
    bodies = [ask("Grüße\u2028你好", model="other", temperature=0.5), ask("Next", stream=False, max_tokens=3)]
    with mocked() as mock:
        run = bench("--url", mock.url, *own(saved(lines(*bodies))), "--extra", '{"top_k": 2}')
    ours = {"model": "mocked", "stream": True, "stream_options": {"include_usage": True}, "top_k": 2}
    assert (run.status, mock.bodies[1:]) == (0, [body | ours for body in bodies])


def test_half_of_an_emoji_does_not_fail_a_request(bench):
    with mocked() as mock:
        run = bench("--url", mock.url, *own(json.dumps(ask("cut \ud83c"))))
    assert (run.status, mock.bodies[-1]["messages"]) == (0, ask("cut ?")["messages"])


def test_the_cap_lowers_the_budget_that_a_request_has(bench):
    given = [{}, {"max_tokens": 3}, {"max_completion_tokens": 99.0}, {"max_tokens": 99, "min_tokens": 50}]
    with mocked() as mock:
        bench("--url", mock.url, *own(lines(*(ask("Hi", **each) for each in given))), "--max-output", 5)
    sent = [{name: value for name, value in body.items() if name.endswith("tokens")} for body in mock.bodies[1:]]
    assert sent == [{"max_tokens": 5}, given[1], {"max_completion_tokens": 5}, {"max_tokens": 5, "min_tokens": 5}]


def test_a_prefix_that_ends_inside_a_message_is_reusable(bench):
    text = "one two three " * 1000
    with mocked() as mock:
        run = bench("--url", mock.url, *own(lines(ask(text + "a b " * 20), ask(text + "c d " * 900), ask("x" + text))))
    cached, reusable = ([each[name] for each in run.requests] for name in ("cached_tokens", "reusable_tokens"))
    assert cached[1] > 3000 and reusable == pytest.approx(cached, abs=70)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (lines(ask("a")) + '\n{"messages": [', ["own.jsonl, line 3", "not JSON"]),
        (lines(ask("a"), {"prompt": "b"}), ["line 2", '"messages"']),
        (lines([ask("a")]), ["line 1", '"messages"']),
        (lines(ask("a")).encode("utf-16"), ["line 1", "UTF-8"]),
        (lines(ask("a", temperature=float("nan"))), ["line 1", "not JSON"]),
        ("\n", ["no requests"]),
    ],
)
def test_a_bad_file_is_refused_before_anything_is_sent(bench, text, words):
    with mocked() as mock:
        assert_refused(bench("--url", mock.url, *own(text)), *words)
    assert not mock.bodies


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda chunks: 500, "HTTP 500: refused by the mock"),
        (lambda chunks: chunks[:2], "no finish_reason"),
        (lambda chunks: chunks[:3], "no usage"),
        (lambda chunks: [*chunks[:2], {"error": {"message": "out of memory"}}], "out of memory"),
        (lambda chunks: [*chunks[:2], "{broken"], "Expecting"),
    ],
)
def test_a_failed_request_is_counted_and_the_run_goes_on(bench, change, error):
    with mocked(fault=at("b", change)) as mock:
        run = bench("--url", mock.url, *own(lines(*map(ask, "abc"))))
    assert [bool(each["error"]) for each in run.requests] == [False, True, False]
    assert (run.status, run.summary["success"], run.summary["tokens"]["output"]) == (1, 2 / 3, 14)
    assert error in run.out.split("1 failed, first request 1: ")[1]


def test_a_run_in_which_all_fail_is_reported(bench):
    with mocked(fault=at("a", lambda _: 400)) as mock:
        run = bench("--url", mock.url, *own(lines(ask("a"))), plot=True)
    assert (run.status, run.summary["score"], run.out.count("FAIL")) == (1, 0, 5)


@pytest.mark.parametrize(
    ("delta", "ttft"),
    [
        ({"content": "a"}, 1),
        ({"reasoning_content": "a"}, 1),
        ({"reasoning": "a"}, 1),
        ({"tool_calls": [{}]}, 1),
        ({"role": "assistant", "content": "", "tool_calls": []}, None),
    ],
)
def test_the_first_token_is_the_first_chunk_with_text(bench, monkeypatch, delta, ttft):
    monkeypatch.setattr(client, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    with mocked(fault=at("a", lambda chunks: [chunk(**delta), chunk(**delta), *chunks[2:]])) as mock:
        run = bench("--url", mock.url, *own(lines(ask("a"))))
    assert (run.requests[0]["ttft"], "had no text" in run.out) == (ttft, ttft is None)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_what_was_measured(bench, stop):
    with mocked(fault=at("c", lambda _: os.kill(os.getpid(), stop))) as mock:
        run = bench("--url", mock.url, *own(lines(*map(ask, "abcd"))))
    assert (run.status, run.summary["requests"], run.summary["success"]) == (130, 2, 1)
    assert "--range 2:4" in run.err and "Score" in run.out


@pytest.mark.parametrize("form", ["{}/", "{}/v1", "{}/v1/", "{}/v1/chat/completions"])
def test_the_usual_forms_of_a_url(bench, form):
    with mocked() as mock:
        run = bench("--url", form.format(mock.url.removeprefix("http://")), *SMALL)
    assert (run.status, run.server) == (0, {"url": f"{mock.url}/v1", "model": "mocked"})


def test_keys(bench, monkeypatch):
    with mocked(key="secret") as mock:
        assert_refused(bench("--url", mock.url, "--api-key", "wrong"), "401", "--api-key")
        run = bench("--url", mock.url, *SMALL, "--api-key", "secret")
        assert run.status == 0 and "secret" not in str(run)
        monkeypatch.setenv("VLLM_API_KEY", "secret")
        assert bench("--url", mock.url, *SMALL).status == 0


def test_a_server_with_no_list_of_models_and_no_cache(bench):
    with mocked(lists_models=False, caches=False) as mock:
        assert_refused(bench("--url", mock.url), "--model")
        assert_refused(bench("--url", mock.url, "--model", "other"), "'other'", "404")
        run = bench("--url", mock.url, *SMALL, "--model", "mocked")
    assert run.summary["cached_share"] == 0 < run.summary["reusable_share"]
    assert "no cached tokens" in run.out


def test_other_mistakes_get_one_message(bench):
    url = f"http://127.0.0.1:{free_port()}"
    Path("other.json").write_text("{}")
    assert_refused(bench("--url", url), url, "start a server")
    assert_refused(bench("--url", "127.0.0.1:port"), "not a URL")
    assert_refused(bench("--url", url, "--range", "881:"), "none of the 881")
    assert_refused(bench("--url", url, "--requests", "absent.jsonl"), "absent.jsonl")
    assert_refused(bench("--url", url, *own(lines(ask("a"))), "--count", 5), "--count", "--range")
    assert_refused(bench("--url", url, out="absent/run.json"), "cannot write")
    assert_refused(bench("--url", url, out="run.png"), "run.json")
    assert_refused(bench("--compare", "other.json"), "not a result")
    assert_refused(bench(), "--url")


def test_two_runs_are_compared(bench):
    with mocked() as mock:
        first = bench("--url", mock.url, *SMALL, out="first.json")
        second = bench("--url", mock.url, *SMALL, "--compare", "first.json", out="second.json")
        bench("--url", mock.url, *SMALL, "--seed", 1, out="other.json")
    scores = [first.summary["score"], second.summary["score"]]
    cells = [f"{scores[0]:,.0f}", f"{scores[1]:,.0f}", f"{scores[1] / scores[0]:.2f}x"]
    assert next(line for line in second.out.splitlines() if line.startswith("Score")).split()[3::2] == cells
    assert bench("--compare", "first.json", "second.json").out == second.out
    assert "same requests" in bench("--compare", "first.json", "other.json").out
    assert "same requests" not in second.out


def test_the_plot(bench):
    pytest.importorskip("matplotlib")
    with mocked() as mock:
        bench("--url", mock.url, *SMALL, out="first.json")
        bench("--url", mock.url, *SMALL, "--compare", "first.json", plot=True)
    colours = {colour for _, colour in PIL.Image.open("run.png").convert("RGB").getcolors(1 << 24)}
    assert {(31, 119, 180), (255, 127, 14)} <= colours  # matplotlib's first two


def test_without_matplotlib_it_says_how_to_get_the_plot(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with mocked() as mock:
        run = bench("--url", mock.url, *SMALL, plot=True)
    assert (run.status, len(run.requests), os.listdir()) == (0, 8, ["run.json"])
    assert run.err.endswith("pip install matplotlib, then vllm-graft bench --compare run.json\n")


def test_help_needs_only_the_standard_library():
    command = [sys.executable, "-S", "-m", "vllm_graft", "bench", "--help"]
    assert "--max-output" in subprocess.check_output(
        command, env={"PYTHONPATH": Path(client.__file__).parents[2]}, text=True
    )


@pytest.mark.slow
def test_against_our_server(bench):
    with serve(talker.checkpoint()) as server:
        run = bench("--url", server.url, "--count", 40, "--scale", 0.1, "--max-output", 8)
    assert (run.status, run.workload["notes"]) == (0, [])
    assert run.summary["lengths"]["prompt"]["P50"] == pytest.approx(1338, rel=0.05)
    assert [run.summary["lengths"]["output"][name] for name in ("P50", "max")] == [8, 8]
    assert run.summary["reusable_share"] == pytest.approx(0.656, abs=0.03)
    assert run.summary["reused_share"] > 0.9
