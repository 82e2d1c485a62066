"""`vllm-graft serve`, over HTTP."""

import http.client
import os
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import requests
import yaml

from tests.ascend.image.engine import SMALL, greedy, logprobs, words
from tests.support.server import assert_answers, serve

COMMAND = [sys.executable, "-m", "vllm_graft", "serve"]
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
ENVIRONMENT = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
KEY = "a-key-for-this-test"
WITH_KEY = {"Authorization": f"Bearer {KEY}"}


def test_smollm2_answers_with_the_flags_of_the_deployment_and_drains():
    """In the checkpoint's bfloat16, as on a card."""
    deployment = next(yaml.safe_load_all(Path("deploy/base/server.yaml").read_text()))
    flags = [flag.replace("$(RANKS)", "1") for flag in deployment["spec"]["template"]["spec"]["containers"][0]["args"]]
    with serve(os.environ["SMOLLM2"], *flags[1:], *FLAGS, "--dtype=auto", command=COMMAND, env=ENVIRONMENT) as server:
        assert_answers(server)
        assert "Model runner v2 serves" in server.log
        assert_sigterm_lets_a_request_finish(server)


def assert_sigterm_lets_a_request_finish(server):
    options = {"max_tokens": 30, "stream": True, "extra_body": {"ignore_eos": True}, "timeout": 60}
    chunks = server.client().completions.create(model="llm", prompt="Once", **options)
    next(chunks)
    server.process.terminate()
    assert list(chunks)[-1].choices[0].finish_reason == "length"
    server.process.wait(60)


@pytest.fixture(scope="module")
def server(tiny):
    with serve(tiny, *FLAGS, "-tp", 2, "--api-key", "another", KEY, command=COMMAND, env=ENVIRONMENT) as server:
        yield server


def complete(server, **body):
    return server.post("/v1/completions", body, headers=WITH_KEY | {"Content-Type": "application/json"})


def test_two_ranks_give_transformers_tokens_and_draw_alike(server, tiny):
    """If the ranks drew different tokens, the logprobs that follow would be of no one text."""
    prompt = words(70)
    (choice,) = complete(server, prompt=prompt, temperature=0, return_token_ids=True).json()["choices"]
    assert choice["token_ids"] == greedy(tiny, prompt)
    (choice,) = complete(server, prompt=prompt, temperature=3, logprobs=0, return_token_ids=True).json()["choices"]
    rows = logprobs(tiny, prompt + choice["token_ids"])[69:]
    wanted = [row[token].item() for row, token in zip(rows, choice["token_ids"])]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(wanted, abs=1e-3)


def test_options_and_refusals(server):
    options = {"allowed_token_ids": [500, 501], "logit_bias": {"501": 100}, "min_p": 0.5, "return_token_ids": True}
    chat = {"messages": [{"role": "user", "content": "Hello"}], "bad_words": ["no"]}
    refusals = {
        "token id -3": complete(server, prompt=[5, -3]),
        "bad_words": requests.post(f"{server.url}/v1/chat/completions", json=chat, headers=WITH_KEY),
    }
    assert [(reply.status_code, cause in reply.text) for cause, reply in refusals.items()] == [(400, True)] * 2
    assert complete(server, prompt="a", max_tokens=3, **options).json()["choices"][0]["token_ids"] == [501] * 3
    echoed = complete(server, prompt=[500, 501, 502], echo=True, logprobs=2, max_tokens=1).json()["choices"][0]
    assert len(echoed["logprobs"]["token_logprobs"]) == 4


@pytest.mark.parametrize("path", ["/v1/models", "/tokenize", "/invocations", "/metrics", "/version", "/pause"])
def test_all_but_health_needs_a_key(server, path):
    assert requests.get(f"{server.url}/health").status_code == 200
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Host": "a/health?"}):
        reply = requests.get(server.url + path, headers=headers)
        assert (reply.status_code, reply.json()["error"]["code"]) == (401, "invalid_api_key")
    for key in (KEY, "another"):
        assert requests.get(server.url + path, headers={"Authorization": f"Bearer {key}"}).status_code != 401


def test_the_log_has_neither_key_nor_prompt(server):
    assert complete(server, prompt="my diary").status_code == 200
    assert "api_key" in server.log and KEY not in server.log and "my diary" not in server.log


def test_every_process_listens_on_loopback_or_in_a_private_folder(server):
    parent = psutil.Process(server.process.pid)
    family = [parent, *parent.children(recursive=True)]
    listening = [each.laddr for one in family for each in one.net_connections("inet") if each.status == "LISTEN"]
    assert {address.ip for address in listening} == {"127.0.0.1"}
    paths = [Path(each.laddr) for one in family for each in one.net_connections("unix") if each.laddr]
    assert {stat.S_IMODE(path.parent.stat().st_mode) for path in paths} == {0o700}


def test_no_other_origin_may_read_replies(server):
    reply = requests.get(f"{server.url}/v1/models", headers=WITH_KEY | {"Origin": "http://localhost:1"})
    assert (reply.status_code, reply.headers.get("access-control-allow-origin")) == (200, None)


def test_headers_and_bodies_have_limits(server):
    assert requests.get(f"{server.url}/health", headers={"X-Long": "a" * 70_000}).status_code in (400, 431)
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)
    connection.request("POST", "/v1/completions", headers=WITH_KEY | {"Content-Length": str(1 << 30)})
    assert connection.getresponse().status == 413


@pytest.mark.parametrize("cause", ["cannot listen on 127.0.0.1", "does not support LoRA"])
def test_a_start_that_fails_says_why_in_one_line(server, tiny, cause):
    flags = ["--enable-lora"] if "LoRA" in cause else [f"--port={server.port}"]
    result = subprocess.run([*COMMAND, tiny, *FLAGS, *flags], env=ENVIRONMENT, capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert cause in result.stderr.splitlines()[-1]
