import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_graft.parsers import scanner
from vllm_graft.parsers.events import Arguments, Call, Content, Reasoning
from vllm_graft.parsers.reasoning import Thinking, WithReasoning
from vllm_graft.parsers.xml_calls import XmlCalls

pytestmark = pytest.mark.floor
TYPES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "items": {"type": "array"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "level": {"$ref": "#/$defs/level"},
    "loop": {"$ref": "#/$defs/loop"},
}
SCHEMA = {"properties": TYPES, "$defs": {"level": {"enum": ["1", "2"]}, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}]}}}


def read(pieces, opened=True, complete=True):
    parser = WithReasoning(Thinking(opened, calls=True), XmlCalls({"f": SCHEMA}))
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish(complete)
    calls = []
    for event in events:
        if isinstance(event, Call):
            calls.append([event.name, ""])
        elif isinstance(event, Arguments):
            calls[-1][1] += event.text
    return *("".join(e.text for e in events if isinstance(e, kind)) for kind in (Reasoning, Content)), calls


def call(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def arguments(**values):
    ((_, found),) = read(["</think>" + call(**values)])[2]
    return json.loads(found)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("text", "007", "007"),
        ("text", "\n  indented\n", "\n  indented\n"),
        ("text", 'a "</parameter>" \\ b', 'a "</parameter>" \\ b'),
        ("text", "", ""),
        ("count", "3.0", 3),
        ("count", "many", "many"),
        ("count", "true", "true"),
        ("ratio", "1e999", "1e999"),
        ("ratio", "NaN", "NaN"),
        ("flag", "True", True),
        ("items", '[1, {"a": null}]', [1, {"a": None}]),
        ("items", "[1] * 9", "[1] * 9"),
        ("items", "[" * 5000, "[" * 5000),
        ("maybe", "null", None),
        ("maybe", "12", "12"),
        ("level", "2", "2"),
        ("loop", "2", 2),
        ("unknown", '{"a": 1}', {"a": 1}),
    ],
    ids=lambda value: str(value)[:12],
)
def test_values_take_the_schemas_types(key, text, value):
    assert arguments(**{key: text}) == {key: value}


@given(st.text(), st.integers(), st.lists(st.text(max_size=3), max_size=3))
def test_what_the_template_writes_is_read_back(text, count, items):
    assert arguments(text=text, count=count, items=json.dumps(items)) == {"text": text, "count": count, "items": items}


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<function=f>", "</function>", "</parameter>", "\n"]
FRAGMENTS += [
    "<parameter=text>",
    "<parameter=count>",
    "<tool_call>\n<function=f>\n",
    call(text="x"),
    "<",
    ">",
    "1",
    " ",
]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=25), st.booleans(), st.booleans(), st.randoms())
def test_any_cut_gives_the_same_reply(fragments, opened, complete, rng):
    text = "".join(fragments)
    cuts = sorted(rng.randint(0, len(text)) for _ in range(5))
    whole = read([text], opened, complete)
    assert read(text, opened, complete) == whole
    assert read([text[start:stop] for start, stop in zip([0, *cuts], [*cuts, None])], opened, complete) == whole
    assert not complete or all(isinstance(json.loads(found), dict) for _, found in whole[2])


def test_the_parts_of_a_reply():
    both = [["f", '{"count": 1}'], ["f", "{}"]]
    assert read([f"Hmm.\n</think>\n\nSo:\n\n{call(count=1)}\n{call()}\n"]) == ("Hmm.", "So:", both)
    assert read([f"Hmm.{call(count=1)}{call()}"]) == ("Hmm.", "", both)
    assert read(["<think>\nHmm.\n</think>\n\nYes."], opened=False) == ("Hmm.", "Yes.", [])
    assert read(["\nUse <tool_call> or <think>."], opened=False) == ("", "\nUse <tool_call> or <think>.", [])


def test_a_call_that_was_cut_short_does_not_look_whole():
    assert read([call(text="abcdef")[:-42]], complete=False)[2] == [["f", '{"text": "ab']]


def test_a_long_string_streams_as_it_comes():
    parser = XmlCalls({"f": SCHEMA})
    parser.feed("<tool_call>\n<function=f>\n<parameter=text>\n")
    assert all(parser.feed("a line\n") for _ in range(300))


def test_no_text_is_scanned_again_and_again(monkeypatch):
    held, add = [], scanner.Scanner.add
    monkeypatch.setattr(scanner.Scanner, "add", lambda self, text: (add(self, text), held.append(len(self._text))))
    read("\n" * 2000 + "</think>" + "<" * 2000 + call(text="</parameter>\n" * 300, items=[1] * 900))
    assert max(held) < 40
