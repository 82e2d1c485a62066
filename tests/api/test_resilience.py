"""No request stops the engine, and a lost engine stops the server."""

import json
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import talker, tiny
from tests.support.faults.sitecustomize import CRASHES, RAISES, SLEEPS
from tests.support.server import serve
from tests.support.talker import SUM, SUM_ANSWER, WEATHER, image_part, painted, user
from tests.support.trees import ROOT, environment

IN_PROCESS = "--disable-frontend-multiprocessing"
MODES = [
    pytest.param([], id="engine process", marks=pytest.mark.xdist_group("engine process")),
    pytest.param([IN_PROCESS], id="one process", marks=[pytest.mark.slow, pytest.mark.xdist_group("one process")]),
    pytest.param(["-tp", 2], id="tp2, engine process", marks=[pytest.mark.slow, pytest.mark.xdist_group("tp2 a")]),
    pytest.param(["-tp", 2, IN_PROCESS], id="tp2", marks=pytest.mark.xdist_group("tp2 b")),
]


def faulty_server(*flags):
    impatient = {"VLLM_ENGINE_ITERATION_TIMEOUT_S": "1", "VLLM_RPC_TIMEOUT": "1000"}  # were vLLM's limits in force
    limits = ["--max-model-len", 256, "--num-gpu-blocks-override", 64, "--max-num-seqs", 16, "--enforce-eager"]
    return serve(talker.checkpoint(), *limits, *flags, env=environment(ROOT / "tests/support/faults", **impatient))


@pytest.fixture(scope="module", params=MODES)
def server(request):
    with faulty_server(*request.param) as server:
        yield server


def complete(server, prompt, **fields):
    return server.post("/v1/completions", {"prompt": prompt, "temperature": 0, "max_tokens": 12, **fields})


def answer(server):
    return server.post("/v1/chat/completions", {"messages": [user(SUM)]}).json()["choices"][0]["message"]["content"]


def test_a_step_that_raises_fails_its_own_request_alone(server):
    """With two ranks, only the second raises, between two all-reduces."""
    prompts = [[7 + n] * (5 + 9 * n) for n in range(8)]
    alone = [complete(server, prompt, cache_salt="alone").json()["choices"] for prompt in prompts]
    with ThreadPoolExecutor(10) as pool:
        poisoned = [pool.submit(complete, server, [9] * 100 + RAISES, stream=stream) for stream in (False, True)]
        assert [
            reply.json()["choices"] for reply in pool.map(lambda prompt: complete(server, prompt), prompts)
        ] == alone
    for reply in (future.result() for future in poisoned):
        assert (reply.status_code, reply.json()["error"]["type"]) == (500, "server_error")
        assert "internal detail" not in reply.text
    server.assert_idle()


def test_a_step_with_an_image_that_raises(server):
    words = server.post("/detokenize", {"tokens": RAISES}).json()["prompt"]
    assert (
        server.post("/v1/chat/completions", {"messages": [user([image_part(painted("red")), words])]}).status_code
        == 500
    )
    assert answer(server) == SUM_ANSWER


def test_200_clients_of_which_half_go_away(server):
    def client(number):
        if number % 2:
            return answer(server)
        body = {"prompt": tiny.words(50, number), "max_tokens": 200, "ignore_eos": True, "stream": number % 4 == 0}
        with server.unread("/v1/completions", body):
            time.sleep(random.Random(number).random())
        return SUM_ANSWER

    with ThreadPoolExecutor(200) as pool:
        assert set(pool.map(client, range(200))) == {SUM_ANSWER}
    server.assert_idle()


def test_a_slow_step_is_not_taken_for_death(server):
    assert complete(server, SLEEPS).status_code == 200
    assert answer(server) == SUM_ANSWER


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.just("\ud800"),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["type", "text", "$ref", "enum", "1"]), inner)
    ),
    max_leaves=5,
)


def mostly(valid):
    return st.integers(0, 24).flatmap(lambda roll: JUNK if roll == 24 else valid)


def record(required=None, /, **optional):
    loosened = [{name: mostly(each) for name, each in fields.items()} for fields in (required or {}, optional)]
    return st.fixed_dictionaries(loosened[0], optional=loosened[1])


def one_of(*values):
    return st.sampled_from(values)


WORDS = st.text(max_size=12) | one_of(SUM, "<|image_pad|>", "<tool_call>", "</think>", "a" * 300, "Weather in Paris?")
IDS = st.lists(st.integers(5, 330), max_size=20)
SCHEMAS = st.recursive(
    record(type=one_of("string", "integer", "null"), enum=st.lists(JUNK, max_size=2), pattern=one_of("^a+$", "(")),
    lambda inner: record(
        properties=st.dictionaries(st.text(max_size=3), inner, max_size=2),
        required=JUNK,
        anyOf=st.lists(inner, max_size=2),
    ),
    max_leaves=3,
)
PICTURES = one_of(*(image_part(painted("red", side=side)) for side in (1, 40, 200)))
CUT_PICTURE = {
    "type": "image_url",
    "image_url": {"url": image_part(painted("red", side=200))["image_url"]["url"][:150]},
}
CALLS = st.lists(record(function=record(name=WORDS, arguments=WORDS), id=WORDS), max_size=2)
MESSAGE = record(
    {"role": one_of("user", "user", "system", "developer", "assistant", "tool")},
    content=WORDS | st.lists(record(type=one_of("text"), text=WORDS) | PICTURES | st.just(CUT_PICTURE), max_size=3),
    tool_calls=CALLS,
    reasoning=WORDS,
)
TOOL = st.just(WEATHER) | record(
    {"function": record({"name": one_of("f", "g")}, parameters=SCHEMAS, strict=st.booleans())}
)
SAMPLING = {
    "stream": st.booleans(),
    "stream_options": record(include_usage=st.booleans(), continuous_usage_stats=st.booleans()),
    "n": st.integers(1, 3),
    "best_of": st.integers(1, 4),
    "min_tokens": st.integers(0, 2),
    "temperature": one_of(0, 1e-9, 0.5, 100),
    "top_p": st.floats(0, 1),
    "top_k": one_of(-1, 0, 1, 10**30),
    "min_p": st.floats(0, 1),
    "seed": st.integers(),
    "repetition_penalty": one_of(1e-300, 0.5, 2),
    "frequency_penalty": st.floats(-2, 2),
    "stop": WORDS | st.lists(WORDS, max_size=2),
    "stop_token_ids": st.lists(st.integers(), max_size=2),
    "logit_bias": st.dictionaries(st.integers(5, 330).map(str), st.floats(), max_size=2),
    "allowed_token_ids": IDS,
    "prompt_logprobs": st.integers(0, 3),
    "truncate_prompt_tokens": st.integers(1, 30),
    "echo": st.booleans(),
    "cache_salt": WORDS,
    "response_format": record(
        {"type": one_of("text", "json_object", "json_schema")}, json_schema=record(schema=SCHEMAS)
    ),
    "guided_regex": WORDS,
    "guided_grammar": WORDS,
    "guided_choice": st.lists(WORDS, max_size=2),
}
CHAT = {
    "tools": st.lists(TOOL, max_size=2),
    "tool_choice": one_of("auto", "none", "required", WEATHER),
    "parallel_tool_calls": st.booleans(),
    "logprobs": st.booleans(),
    "top_logprobs": st.integers(0, 21),
    "continue_final_message": st.booleans(),
    "chat_template_kwargs": record(enable_thinking=st.booleans(), thinking_budget=st.integers()),
    "thinking": record(type=one_of("enabled", "disabled"), budget_tokens=st.integers(0, 3)),
}


@st.composite
def requests_of_any_kind(draw):
    if chat := draw(st.booleans()):
        body, fields = {"messages": draw(mostly(st.lists(MESSAGE, min_size=1, max_size=3)))}, SAMPLING | CHAT
    else:
        body = {"prompt": draw(mostly(WORDS | IDS | st.lists(WORDS | IDS, max_size=3)))}
        fields = SAMPLING | {"logprobs": st.integers(0, 3)}
    names = draw(st.lists(st.sampled_from(sorted(fields)), max_size=6))
    body |= {"max_tokens": draw(mostly(st.integers(2, 9)))} | {name: draw(mostly(fields[name])) for name in names}
    return draw(
        one_of(*["/v1/chat/completions" if chat else "/v1/completions"] * 10, "/tokenize", "/v1/embeddings")
    ), body


@pytest.mark.parametrize("count", [300, pytest.param(5000, marks=pytest.mark.slow)])
def test_generated_requests_get_no_5xx_and_leave_nothing_behind(count):
    statuses = []

    @settings(max_examples=count, suppress_health_check=list(HealthCheck))
    @given(requests_of_any_kind())
    def attempt(request):
        reply = server.post(*request, timeout=60)
        statuses.append(reply.status_code)
        assert reply.status_code in (200, 400), reply.text
        if reply.text.startswith("data: "):
            *chunks, done = reply.text.removeprefix("data: ").split("\n\ndata: ")
            assert done == "[DONE]\n\n" and all("choices" in json.loads(chunk) for chunk in chunks), reply.text

    with serve(talker.checkpoint(), "--max-model-len", 256, "--num-gpu-blocks-override", 32) as server:
        attempt()
        server.assert_idle()
        assert "Traceback" not in server.log
    print(f"{len(statuses)} requests, of which {statuses.count(200)} were served")
    assert min(statuses.count(200), statuses.count(400)) > count / 5


def assert_all_end(server, family, status):
    assert server.process.wait(30) == status
    _, alive = psutil.wait_procs(family, timeout=20)
    assert not [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize("flags", MODES)
def test_when_a_rank_dies_the_server_says_so_and_exits(flags):
    with faulty_server(*flags) as server:
        family = psutil.Process(server.process.pid).children(recursive=True)
        with server.unread("/v1/completions", {"prompt": CRASHES}):
            assert_all_end(server, family, 7 if flags == [IN_PROCESS] else 1)
        assert "-tp" not in flags or "rank 1 died" in server.log


@pytest.mark.slow
@pytest.mark.parametrize("flags", MODES)
def test_sigterm_drains(flags):
    with faulty_server(*flags) as server, ThreadPoolExecutor() as pool:
        family = psutil.Process(server.process.pid).children(recursive=True)
        reply = pool.submit(complete, server, SLEEPS, ignore_eos=True)
        while "prompt tokens" not in server.log:
            time.sleep(0.05)
        os.kill(server.process.pid, signal.SIGTERM)
        assert reply.result().json()["usage"]["completion_tokens"] == 12
        assert_all_end(server, family, 0)


@pytest.mark.slow
def test_a_machine_with_many_cores_gets_few_tokenizer_threads():
    """Rayon takes this variable for the number of cores."""
    with serve(talker.checkpoint(), env=environment(RAYON_RS_NUM_CPUS="64")) as server:
        server.post("/tokenize", {"messages": [user(f"{n} " * 20) for n in range(500)]}).raise_for_status()
        assert psutil.Process(server.process.pid).num_threads() < 40
