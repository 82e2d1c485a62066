import json
import random

import jsonschema
import numpy as np
import pytest

from tests.support import tiny
from vllm_graft.engine.guide import Vocabulary
from vllm_graft.parsers import grammars, whole_calls
from vllm_graft.parsers.events import Arguments, Call
from vllm_graft.parsers.xml_calls import XmlCalls

pytestmark = pytest.mark.floor
SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[a-z]{2}/[0-9]$"},
        "note": {"type": "string", "minLength": 1, "maxLength": 6},
        "unit": {"enum": ["cm", "in"]},
        "size": {"type": "integer", "minimum": 3, "maximum": 40},
        "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
    },
    "required": ["code", "points"],
    "additionalProperties": False,
    "$defs": {"point": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
}
TOOLS = [grammars.Tool("draw", SCHEMA, True), grammars.Tool("rest", {"additionalProperties": False}, True)]


@pytest.fixture(scope="module")
def vocabulary():
    from vllm.transformers_utils.tokenizer import get_tokenizer

    return Vocabulary(get_tokenizer(tiny.checkpoint("moe")), tiny.VOCABULARY)


def babble(vocabulary, grammar, seed):
    """What a model that picks any allowed token would write."""
    matcher, rng, tokens = vocabulary.compile(grammar), random.Random(seed), []
    while not matcher.is_stopped():
        allowed = np.flatnonzero(np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little"))
        tokens.append(int(rng.choice(allowed)))
        assert matcher.consume_token(tokens[-1])
    return vocabulary.tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("xml", [True, False])
@pytest.mark.parametrize("seed", range(12))
def test_whatever_a_forced_call_may_say_parses_and_fits_its_schema(vocabulary, xml, seed):
    tags = tuple(vocabulary.encode("<tool_call></tool_call>"))
    grammar = grammars.xml_calls(TOOLS, tags, True, True, None) if xml else grammars.json_calls(TOOLS, True)
    schemas = {tool.name: tool.parameters for tool in TOOLS}
    parser = XmlCalls(schemas) if xml else whole_calls.WholeCalls(whole_calls.from_json_list)
    calls = []
    for event in parser.feed(babble(vocabulary, grammar, seed)) + parser.finish(True):
        assert isinstance(event, Call | Arguments)
        calls.append([event.name, ""] if isinstance(event, Call) else [(last := calls.pop())[0], last[1] + event.text])
    assert calls
    for name, found in calls:
        jsonschema.validate(json.loads(found), schemas[name])


def test_a_keyword_that_cannot_be_enforced_matters_only_to_a_strict_tool(vocabulary):
    schema = {"properties": {"ids": {"type": "array", "uniqueItems": True}}}
    vocabulary.compile(grammars.json_calls([grammars.Tool("f", schema, False)], True))
    with pytest.raises(ValueError, match="uniqueItems"):
        vocabulary.compile(grammars.json_calls([grammars.Tool("f", schema, True)], True))
