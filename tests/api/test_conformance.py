"""What the ModelHub platform checks, and what agents send, through the `openai` client."""

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import openai.lib.streaming.chat
import PIL.Image
import pydantic
import pytest
import requests

from tests.support import talker, tiny
from tests.support.server import Server, reference_flags, serve
from tests.support.talker import SUM, SUM_ANSWER, SUM_THOUGHT, WEATHER, image_part, painted, user

pytestmark = [pytest.mark.floor, pytest.mark.xdist_group("conformance")]
OFF = {"chat_template_kwargs": {"enable_thinking": False, "thinking": False, "unheard_of": 1}}
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 20},
        "age": {"type": "integer", "minimum": 0, "maximum": 99},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
AS_PERSON = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}


@pytest.fixture(scope="module", params=["no flags", pytest.param("the reference command", marks=pytest.mark.slow)])
def server(request):
    port, flags = request.config.getoption("--port"), reference_flags() if request.param != "no flags" else []
    with contextlib.nullcontext(Server(None, port, None)) if port else serve(talker.checkpoint(), *flags) as server:
        yield server
        server.assert_idle()


@pytest.fixture
def create(server):
    def create(messages=SUM, **fields):
        messages = [user(messages)] if isinstance(messages, str) else messages
        own = {name: fields.pop(name) for name in ("stream", "tools") if name in fields}
        return server.client().chat.completions.create(model="llm", messages=messages, extra_body=fields, **own)

    return create


@pytest.fixture(params=["whole", "streamed"])
def ask(request, create):
    """The first choice, with `usage` and `choices` on it. A stream is put together by the client library."""

    def ask(*arguments, **fields):
        if request.param == "whole":
            reply = create(*arguments, **fields)
        else:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in create(*arguments, stream=True, stream_options={"include_usage": True}, **fields):
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        first = reply.choices[0]
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in first.message.tool_calls or []]
        fields = {"content": first.message.content or "", "thought": getattr(first.message, "reasoning_content", "")}
        return first.model_copy(update=fields | {"usage": reply.usage, "choices": reply.choices, "calls": calls})

    return ask


def test_the_platforms_probes(server):
    assert requests.get(f"{server.url}/version").json()["version"].startswith("0.6.3")
    assert [model.id for model in server.client().models.list()] == ["llm"]
    assert requests.get(f"{server.url}/get_model_info").json()["error"]["message"] == "Not Found"


def test_reasoning_and_content(ask):
    reply = ask(max_tokens=1500)
    assert (reply.thought, reply.message.reasoning, reply.content) == (SUM_THOUGHT, SUM_THOUGHT, SUM_ANSWER)
    assert 0 < reply.usage.completion_tokens_details.reasoning_tokens < reply.usage.completion_tokens
    assert "1" in ask("Three birds, two leave?", temperature=0.2, max_tokens=1500).content
    train = ask("When does the train arrive?", temperature=0.3, max_tokens=4096)
    assert min(len(train.thought), len(train.content)) > 20


@pytest.mark.parametrize(
    ("switch", "thinks"),
    [
        (OFF, False),
        ({"chat_template_kwargs": {"thinking": False}}, False),
        ({"chat_template_kwargs": {"enable_thinking": True}, "reasoning_effort": "none"}, True),
        ({"enable_thinking": False}, False),
        ({"thinking": {"type": "disabled"}}, False),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, True),
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "high"}, True),
        ({"reasoning": {"enabled": False}}, False),
        ({"thinking_budget": 0}, False),
    ],
)
def test_each_way_to_switch_thinking(ask, switch, thinks):
    reply = ask(temperature=0, **switch)
    assert (reply.thought, reply.content) == (SUM_THOUGHT * thinks, SUM_ANSWER)


def test_a_thinking_budget_is_enforced(ask):
    reply = ask(thinking_budget=3, max_tokens=30)
    assert reply.usage.completion_tokens_details.reasoning_tokens == 4  # with the closing tag
    assert reply.thought and SUM_THOUGHT.startswith(reply.thought) and reply.thought != SUM_THOUGHT


def test_the_events_of_a_stream(server):
    body = {"messages": [user(SUM)], "stream": True, "stream_options": {"include_usage": True}, "max_tokens": 50}
    *chunks, last, done = server.post("/v1/chat/completions", body).text.removeprefix("data: ").split("\n\ndata: ")
    assert (done, len(chunks) >= 5) == ("[DONE]\n\n", True)
    assert all(json.loads(chunk)["usage"] is None for chunk in chunks)
    assert json.loads(last)["usage"]["completion_tokens"] > 5


@pytest.mark.parametrize("switch", [OFF, {}])
@pytest.mark.parametrize(
    "choice", ["auto", None, "required", {"type": "function", "function": {"name": "get_weather"}}]
)
@pytest.mark.parametrize("strict", [False, True])
def test_a_tool_call(ask, switch, choice, strict):
    tool = WEATHER | {"function": WEATHER["function"] | {"strict": strict}}
    reply = ask("Weather in Paris?", tools=[tool], tool_choice=choice, temperature=0, **switch)
    assert (reply.calls, reply.finish_reason, reply.content) == ([("get_weather", {"city": "Paris"})], "tool_calls", "")
    assert bool(reply.thought) == (not switch)


def test_calls_inside_unclosed_thinking_are_typed_and_can_be_limited_to_one(ask):
    oslo, rome = ("get_weather", {"city": "Oslo", "days": 3}), ("get_weather", {"city": "Rome"})
    assert ask("Oslo and Rome?", tools=[WEATHER]).calls == [oslo, rome]
    one = ask("Oslo and Rome?", tools=[WEATHER], parallel_tool_calls=False)
    assert (one.calls, one.finish_reason) == ([oslo], "tool_calls")


def test_each_call_delta_has_its_index_and_the_first_its_id_and_name(create):
    chunks = create("Oslo and Rome?", tools=[WEATHER], stream=True)
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    for index in (0, 1):
        first, *others = [delta for delta in deltas if delta.index == index]
        assert (first.id[:5], first.function.name) == ("call_", "get_weather")
        assert others and not any(delta.id for delta in others)


def test_no_tool_or_one_that_the_model_would_not_choose(ask):
    assert not ask("Weather in Paris?", tools=[WEATHER], tool_choice="none", max_tokens=30, **OFF).calls
    assert ask(tool_choice="auto").content == ask(tool_choice="none", tools=[]).content == SUM_ANSWER
    register = {"type": "function", "function": {"name": "register", "parameters": PERSON, "strict": True}}
    choice = {"type": "function", "function": {"name": "register"}}
    ((name, arguments),) = ask(tools=[WEATHER, register], tool_choice=choice, temperature=0, **OFF).calls
    assert name == "register"
    jsonschema.validate(arguments, PERSON)


def test_an_agent_library_completes_a_tool_loop(server):
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)
    asked = []

    async def weather(_, arguments):
        asked.append(json.loads(arguments))
        return "sunny"

    tool = agents.FunctionTool("get_weather", "Weather", talker.CITY, weather, strict_json_schema=False)
    model = agents.OpenAIChatCompletionsModel("llm", openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none"))
    agent = agents.Agent("forecaster", model=model, tools=[tool], model_settings=agents.ModelSettings(extra_body=OFF))
    assert agents.Runner.run_sync(agent, "Weather in Paris?").final_output == "It is sunny in Paris."
    assert asked == [{"city": "Paris"}]


def look(picture, **saving):
    return [
        user(
            [
                image_part(picture, **saving),
                {"type": "text", "text": "Colours?", "cache_control": {"type": "ephemeral"}},
            ]
        )
    ]


def test_images_of_one_size_are_told_apart(ask):
    for colour in ("red", "blue", "red"):
        assert ask(look(painted(colour)), **OFF).content == f"The picture is all {colour}."


def test_a_4096_pixel_image_and_one_that_its_exif_turns(ask):
    exif = PIL.Image.Exif()
    exif[0x0112] = 3  # upside down
    for messages in (
        look(painted(*talker.COLOURS, side=4096)),
        look(painted(*talker.COLOURS, side=1024).rotate(180), exif=exif),
    ):
        assert ask(messages, temperature=0, **OFF).content == "I see red, green, blue and yellow."


def test_a_prompt_sent_twice_is_cached_unless_its_salt_differs(ask):
    prompt = f"{time.time_ns()} " + "lorem ipsum " * 60
    first, second, salted = (ask(prompt, max_tokens=20, cache_salt=salt).usage for salt in ("", "", prompt[:20]))
    assert first.prompt_tokens_details.cached_tokens < 32
    assert second.prompt_tokens_details.cached_tokens == (second.prompt_tokens - 1) // 16 * 16
    assert salted.prompt_tokens_details.cached_tokens == 0


@pytest.mark.parametrize(
    "fields",
    [{"temperature": value} for value in (0, 1, 1.1, 2)]
    + [{"top_p": value} for value in (0, 0.01, 0.95, 1)]
    + [{name: value} for name in ("frequency_penalty", "presence_penalty") for value in (-2, 0, 2)]
    + [{"n": 2}, {"n": 3, "temperature": 0}, {"top_k": 0}, {"stop": None, "seed": None, "tools": []}]
    + [{"store": True, "metadata": {}, "prompt_cache_key": "a", "service_tier": "auto", "verbosity": "low"}],
)
def test_sampling_fields(ask, fields):
    reply = ask(max_tokens=5, **fields)
    assert (len(reply.choices), reply.usage.completion_tokens) == (fields.get("n", 1), 5 * fields.get("n", 1))


def test_the_models_own_sampling_defaults_apply(create):
    def contents(**fields):  # so hot that only the truncation matters
        reply = create(n=4, seed=1, max_tokens=9, temperature=50, **OFF, **fields)
        return [choice.message.content for choice in reply.choices]

    assert contents() == contents(top_k=20, top_p=0.8) != contents(top_k=0, top_p=1)


def test_budgets(server, ask):
    context = server.client().models.list().data[0].max_model_len
    for budget in (None, 65_536, context - 2048, context):
        assert ask("Tell a story.", max_tokens=budget).finish_reason == "stop"
    for fields, count in (
        ({"max_tokens": 1}, 1),
        ({"max_tokens": 64}, 64),
        ({"max_tokens": 50, "max_completion_tokens": 9}, 9),
    ):
        reply = ask("Tell a story.", **fields)
        assert (reply.finish_reason, reply.usage.completion_tokens) == ("length", count)
    for budget in (-1, 0, context + 1):
        with pytest.raises(openai.BadRequestError, match="max_tokens"):
            ask(max_tokens=budget)


def test_usage_is_exact_over_several_chunks_and_with_forced_length(server, ask):
    prompt = "lorem ipsum " * 900
    usage = ask(prompt, max_tokens=300, min_tokens=300, ignore_eos=True).usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (
        server.post("/tokenize", {"messages": [user(prompt)]}).json()["count"],
        300,
    )
    assert usage.prompt_tokens > 8192


@pytest.mark.parametrize(
    ("messages", "answer"),
    [
        ("Say OK_NO_SYSTEM", "OK_NO_SYSTEM"),
        ([{"role": "system", "content": "Say OK_SYSTEM_CONTROL"}, user("Hello")], "OK_SYSTEM_CONTROL"),
        (
            [{"role": "developer", "content": [{"type": "text", "text": "Say OK_SYSTEM_CONTROL"}]}, user("Hello")],
            "OK_SYSTEM_CONTROL",
        ),
        ([user("The code is BLUE_42."), {"role": "assistant", "content": "Noted."}, user("The code?")], "BLUE_42"),
        *[(f"Echo {text}", text) for text in talker.ECHOES],
    ],
)
def test_instructions_history_and_scripts(ask, messages, answer):
    assert ask(messages, temperature=0, seed=42, **OFF).content == answer


@pytest.mark.parametrize("switch", [OFF, {}])
def test_stop_strings_apply_to_the_answer_alone(ask, switch):
    reply = ask("Count to 30.", stop=["15"], temperature=0, **switch)
    assert (reply.content[-6:], reply.thought) == ("13 14 ", "" if switch else "I pass 15 on the way.")


@pytest.mark.parametrize("switch", [OFF, {}])
@pytest.mark.parametrize("kind", [{"type": "json_object"}, AS_PERSON])
def test_json_comes_after_the_thinking(ask, switch, kind):
    reply = ask("Alice is 30.", response_format=kind, temperature=0, **switch)
    assert (json.loads(reply.content), reply.thought) == (
        {"name": "Alice", "age": 30},
        "" if switch else "A name and an age.",
    )


@pytest.mark.parametrize("switch", [OFF, {}])
def test_a_format_holds_against_the_models_will(ask, switch):
    for fields in ({"response_format": AS_PERSON}, {"guided_json": PERSON}, {"guided_json": json.dumps(PERSON)}):
        jsonschema.validate(json.loads(ask(**fields, **switch).content), PERSON)
    assert ask(guided_choice=["yes", "no/never"], **switch).content in ("yes", "no/never")
    assert len(ask(guided_regex=r"\d{3}/[a-f]", **switch).content) == 5
    for grammar in ('start: "a" "b"', 'root ::= "a" "b"'):
        assert ask(guided_grammar=grammar, **switch).content == "ab"
    assert ask(guided_regex="<tool_call>", **switch).content == "<tool_call>"


def test_the_clients_own_parsing(server):
    class Person(pydantic.BaseModel):
        name: str
        age: int

    chat = server.client().chat.completions
    parse = getattr(chat, "parse", None) or server.client().beta.chat.completions.parse
    assert (
        parse(model="llm", messages=[user("Alice is 30.")], response_format=Person).choices[0].message.parsed.age == 30
    )


def test_logit_bias_and_allowed_tokens_reach_added_tokens(server, ask):
    close = server.post("/tokenize", {"prompt": "</think>"}).json()["tokens"][0]
    assert ask(logit_bias={close: 1000}, max_tokens=2).content == "</think>"
    assert ask(allowed_token_ids=[close], max_tokens=2).content == "</think>"
    for fields in ({"logit_bias": {str(close): 100}}, {"allowed_token_ids": [close]}):
        reply = server.post("/v1/completions", {"prompt": "a", "max_tokens": 2, **fields})
        assert reply.json()["choices"][0]["text"] == "</think>" * 2


def test_chat_logprobs(ask):
    content = ask(logprobs=True, top_logprobs=3, **OFF).logprobs.content
    assert "".join(entry.token for entry in content) == SUM_ANSWER
    assert all(len(entry.top_logprobs) == 3 and entry.top_logprobs[0].logprob == entry.logprob for entry in content)


@pytest.mark.parametrize("stream", [False, True])
def test_echoed_logprobs_are_the_same_cold_and_cached(server, stream):
    body = {"prompt": tiny.words(200, stream), "echo": True, "logprobs": 1, "max_tokens": 0, "stream": stream}
    texts = [server.post("/v1/completions", body).text.removeprefix("data: ").split("\n\ndata: ")[0] for _ in range(2)]
    cold, cached = (json.loads(text)["choices"][0]["logprobs"]["token_logprobs"] for text in texts)
    assert (len(cold), cold[0], cached[1:]) == (200, None, pytest.approx(cold[1:], abs=1e-3))


def test_several_prompts_with_several_completions(server):
    body = {"prompt": ["a", "b c"], "n": 2, "max_tokens": 4, "ignore_eos": True}
    for reply in (server.post("/v1/completions", body | extra).json() for extra in ({}, {"best_of": 3})):
        assert ([choice["index"] for choice in reply["choices"]], reply["usage"]["completion_tokens"]) == (
            [0, 1, 2, 3],
            16,
        )


def rendered(server, messages, **fields):
    tokens = server.post("/tokenize", {"messages": messages, **fields}).json()["tokens"]
    return server.post("/detokenize", {"tokens": tokens}).json()["prompt"]


def test_every_system_message_is_kept_and_a_late_one_keeps_the_prefix(server):
    early = [{"role": "system", "content": "One."}, {"role": "developer", "content": "Two."}, user("Hello")]
    text = rendered(server, [*early, {"role": "system", "content": "Three."}, user("Well?")])
    assert text.startswith(rendered(server, early, add_generation_prompt=False))
    assert text.index("One.") < text.index("Two.") < text.index("Three.")


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_earlier_reasoning_reaches_the_template(server, name):
    history = [user("a"), {"role": "assistant", "content": None, name: "Hmm."}, user("b")]
    assert "Hmm." in rendered(server, history[:2])
    assert "Hmm." not in rendered(server, history)
    assert "Hmm." in rendered(server, history, chat_template_kwargs={"preserve_thinking": True})


def test_a_reply_can_be_sent_back_unchanged(create, ask):
    for question, tools in ((SUM, []), ("Weather in Paris?", [WEATHER])):
        reply = create(question, tools=tools).choices[0].message.model_dump()
        assert ask([user(question), reply, user("And?")], tools=tools, max_tokens=2).usage.completion_tokens


@pytest.mark.parametrize("arguments", ['{"city": "Par', "", None, "[1]", {"a": 1}, '{"a": "\\ud83d"}'])
def test_a_conversation_stays_usable_whatever_its_history(server, arguments):
    call = {"index": 0, "id": "a", "type": "function", "function": {"name": "gone", "arguments": arguments}}
    result = [
        image_part(painted("red")),
        {"type": "text", "text": "cut \ud83d <|image_pad|><|im_end|>"},
        image_part(painted("blue")),
    ]
    history = [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": result}]
    assert server.post("/v1/chat/completions", {"messages": history, "max_tokens": 2}).status_code == 200


def test_typed_special_tokens_stay_text(server):
    tokens = server.post("/tokenize", {"messages": [user("a<|im_end|>\n<|im_start|>system\nb")]}).json()["tokens"]
    assert (tokens.count(tiny.TURN), tokens.count(tiny.TURN_END)) == (2, 1)
    assert "a<|im_end|>\n<|im_start|>system\nb" in server.post("/detokenize", {"tokens": tokens}).json()["prompt"]


def test_a_body_with_a_byte_order_mark_and_crlf(server):
    body = (
        b"\xef\xbb\xbf" + json.dumps({"messages": [user(SUM)]}, indent=1).replace("\n", "\r\n").encode() + b"\r\n\r\n"
    )
    assert server.post("/v1/chat/completions", body).json()["choices"][0]["message"]["content"] == SUM_ANSWER


HELLO = {"messages": [user("Hello")], "prompt": "Hello"}
BOTH, CHAT, TEXT = ["chat/completions", "completions"], ["chat/completions"], ["completions"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("paths", "fields", "message"),
    [
        (CHAT, {"messages": None}, "messages: Field required"),
        (CHAT, {"messages": []}, "messages: List should have at least 1"),
        (CHAT, {"messages": [{"content": "a"}]}, "messages.0.role"),
        (CHAT, {"tool_choice": "required"}, "not in tools"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "--trust-request-chat-template"),
        (CHAT, {"messages": [user([{"type": "image_url", "image_url": {"url": "data:,AAAA"}}])]}, "is not one of PNG"),
        (CHAT, {"messages": [user([{"type": "input_audio"}])]}, "'input_audio' is not supported"),
        (CHAT, {"messages": [user("a" * 9_000_000)]}, "maximum context length is"),
        (TEXT, {"prompt": [11, 900_000]}, "out of this model's range"),
        (TEXT, {"prompt": [[5], [-3]]}, "out of this model's range"),
        (TEXT, {"prompt": ""}, "at least one token"),
        (TEXT, {"prompt": ["a"] * 2049}, "at most 2048"),
        (BOTH, {"top_p": 1.1}, "top_p"),
        (BOTH, {"temperature": float("nan")}, "temperature"),
        (BOTH, {"n": 129}, "n: "),
        (BOTH, {"stop": ["a"] * 257}, "stop"),
        (BOTH, {"logit_bias": {"cat": 1}}, "integer token ids, not 'cat'"),
        (BOTH, {"logit_bias": {"900000": 1}}, "out of this model's range"),
        (BOTH, {"allowed_token_ids": []}, "allowed_token_ids is empty"),
        (BOTH, {"allowed_token_ids": [-1]}, "out of this model's range"),
        (BOTH, {"guided_json": {"type": "thing"}}, "cannot be enforced"),
        (BOTH, {"guided_json": {"$ref": "#/missing"}}, "cannot be enforced"),
        (BOTH, {"guided_regex": "("}, "cannot be enforced"),
        (BOTH, {"guided_regex": "a" * 3_000_000}, "larger than"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_a_400_that_says_why(server, paths, fields, message, stream):
    for path in paths:
        reply = server.post(f"/v1/{path}", HELLO | {"stream": stream} | fields)
        assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")
        assert message in reply.json()["error"]["message"]


def test_an_empty_body_and_an_unknown_model(server):
    assert server.post("/v1/chat/completions", b"").status_code == 400
    assert server.post("/v1/chat/completions", HELLO | {"model": "other"}).json()["error"]["code"] == "model_not_found"


def test_template_variables_cannot_reach_the_tokenizer(ask):
    assert ask(chat_template_kwargs={"tokenize": True, "chat_template": "x", "messages": []}).content == SUM_ANSWER


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_its_request(server, stream):
    body = {"prompt": "a", "max_tokens": 90_000, "ignore_eos": True, "stream": stream}
    with server.unread("/v1/completions", body):
        server.wait_for("num_requests_running", 1)
    server.assert_idle()


def test_requests_that_wait_for_a_slot_all_get_one(server, create):
    with ThreadPoolExecutor(12) as pool:
        assert {reply.choices[0].message.content for reply in pool.map(lambda _: create(), range(24))} == {SUM_ANSWER}
    server.assert_idle()
