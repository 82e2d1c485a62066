"""No request stops the engine, and a lost engine stops the server."""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import talker, tiny
from tests.support.exits import assert_quiet
from tests.support.faults.sitecustomize import CRASHES, RAISES, SLEEPS
from tests.support.server import serve
from tests.support.talker import SUM, SUM_ANSWER, image_part, painted, user
from tests.support.trees import ROOT, environment

IN_PROCESS = "--disable-frontend-multiprocessing"
MODES = [
    pytest.param([], id="engine process", marks=pytest.mark.xdist_group("engine process")),
    pytest.param([IN_PROCESS], id="one process", marks=[pytest.mark.slow, pytest.mark.xdist_group("one process")]),
    pytest.param(["-tp", 2], id="tp2, engine process", marks=[pytest.mark.slow, pytest.mark.xdist_group("tp2 a")]),
    pytest.param(["-tp", 2, IN_PROCESS], id="tp2", marks=pytest.mark.xdist_group("tp2 b")),
]
LATE_TO_REPORT = """
import time
from vllm import LLMEngine

LLMEngine.is_tracing_enabled = lambda self: bool(time.sleep(3))  # between the question and its answer
"""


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
        assert_quiet(server.log)


@pytest.mark.slow
def test_a_machine_with_many_cores_gets_few_tokenizer_threads():
    """Rayon takes this variable for the number of cores."""
    with serve(talker.checkpoint(), env=environment(RAYON_RS_NUM_CPUS="64")) as server:
        server.post("/tokenize", {"messages": [user(f"{n} " * 20) for n in range(500)]}).raise_for_status()
        assert psutil.Process(server.process.pid).num_threads() < 40


@pytest.mark.slow
def test_a_start_whose_report_comes_too_late(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(LATE_TO_REPORT)
    with serve(talker.checkpoint(), env=environment(tmp_path, VLLM_RPC_TIMEOUT="1000")) as server:
        assert answer(server) == SUM_ANSWER
