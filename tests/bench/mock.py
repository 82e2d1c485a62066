"""A small OpenAI-style server with Qwen's template, a choice of tokenizers and a perfect prefix cache."""

import contextlib
import json
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import jinja2

TEMPLATE = jinja2.Template((Path(__file__).parents[1] / "support/chat_template.jinja").read_text())
TOKENIZERS = {"bytes": list, "words": re.compile(r" ?\w{1,9}|\s+|\W{1,2}").findall}
BLOCK, IMAGE_TOKENS = 4, 50


def chunk(finish_reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


@dataclass
class Mock:
    tokenize: Callable = TOKENIZERS["words"]
    key: str | None = None
    context: int | None = None
    lists_models: bool = True
    caches: bool = True
    # Given a body and its reply's chunks, returns other chunks, a status, or None to leave them.
    fault: Callable = lambda body, chunks: None
    url: str = ""
    bodies: list = field(default_factory=list)
    blocks: set = field(default_factory=set)

    def reply(self, body):
        self.bodies.append(body)
        messages = [
            message | {"tool_calls": [_parsed(call["function"]) for call in message.get("tool_calls", [])]}
            for message in body["messages"]
        ]
        text = TEMPLATE.render(messages=messages, tools=body.get("tools"), add_generation_prompt=True)
        tokens = self.tokenize(text.replace("<|image_pad|>", "x " * IMAGE_TOKENS))
        if self.context and len(tokens) >= self.context:
            return 400
        keys = [0]
        for end in range(BLOCK, len(tokens), BLOCK):
            keys.append(hash((keys[-1], *tokens[end - BLOCK : end])))
        usage = {"prompt_tokens": len(tokens), "completion_tokens": body.get("max_tokens", 7)}
        if self.caches:
            usage["prompt_tokens_details"] = {"cached_tokens": BLOCK * len(self.blocks.intersection(keys[1:]))}
        chunks = [chunk(role="assistant", content=""), chunk(content="Hi"), chunk("length")]
        chunks.append({"choices": [], "usage": usage})
        if (faulty := self.fault(body, chunks)) is None:
            self.blocks.update(keys)
        return chunks if faulty is None else faulty


def _parsed(function):
    return {"function": function | {"arguments": json.loads(function["arguments"])}}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        mock = self.server.mock
        models = json.dumps({"data": [{"id": "mocked", "max_model_len": mock.context}]})
        self._answer(lambda: models if self.path == "/v1/models" and mock.lists_models else 404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_known = self.path == "/v1/chat/completions" and body["model"] == "mocked"
        self._answer(lambda: self.server.mock.reply(body) if is_known else 404)

    def _answer(self, make):
        key = self.server.mock.key
        reply, status = 401 if key and self.headers["Authorization"] != f"Bearer {key}" else make(), 200
        if isinstance(reply, int):
            status, reply = reply, json.dumps({"error": {"message": "refused\nby the mock"}})
        kind = "application/json" if isinstance(reply, str) else "text/event-stream"
        if isinstance(reply, list):
            events = [each if isinstance(each, str) else json.dumps(each) for each in [*reply, "[DONE]"]]
            reply = "".join(f"data: {event}\n\n" for event in events)
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(reply.encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mocked(**options):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.mock = Mock(url=f"http://127.0.0.1:{server.server_port}", **options)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.mock
        finally:
            server.shutdown()
