"""Requests of every shape, most of them nearly valid."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import talker
from tests.support.server import serve
from tests.support.talker import SUM, WEATHER, image_part, painted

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
