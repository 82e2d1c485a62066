import codecs
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.support import talker, tiny
from tests.support.engine import SMOLLM
from tests.support.server import serve
from vllm_graft.parsers.events import Arguments, Call, Content

HERMES = "Write <tool_call>JSON</tool_call>"


def test_a_hermes_template_gets_vllms_parser():
    from vllm_graft.api.formats import Formats
    from vllm_graft.api.protocol import ChatRequest

    request = ChatRequest(messages=[talker.user("Weather?")], tools=[talker.WEATHER])
    parser = Formats(tiny.tokenizer(), HERMES, "auto", "auto").of(request, "").parser()
    parser.feed('Well.<tool_call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</tool_call>')
    assert parser.finish(True) == [Content("Well."), Call("get_weather"), Arguments('{"city": "Oslo"}')]


def test_a_hermes_template_without_its_tokens_does_not_stop_start_up():
    from vllm_graft.api.formats import Formats

    assert Formats(AutoTokenizer.from_pretrained(SMOLLM), HERMES, "auto", "auto").tool_parser == "none"


@pytest.mark.slow
def test_a_template_saved_on_windows_gives_the_same_prompt(tmp_path):
    clean, saved = Path(tiny.__file__).with_name("chat_template.jinja").read_bytes(), tmp_path / "template.jinja"
    saved.write_bytes(codecs.BOM_UTF8 + clean.replace(b"\n", b"\r\n"))
    body = {"messages": [talker.user("Hello")]}
    with serve(talker.checkpoint(), "--chat-template", saved, "--trust-request-chat-template") as server:
        tokens = server.post("/tokenize", body).json()["tokens"]
        assert tokens == server.post("/tokenize", body | {"chat_template": clean.decode()}).json()["tokens"]
