"""/v1/chat/completions"""

import asyncio
import uuid
from collections.abc import AsyncIterator, Iterator
from typing import Any

from vllm_graft.api import replies
from vllm_graft.api.protocol import ChatRequest
from vllm_graft.api.replies import Body
from vllm_graft.api.service import Service
from vllm_graft.parsers.events import Call, Content, Event, Parser, Reasoning


async def chat(service: Service, request: ChatRequest) -> AsyncIterator[Body]:
    prompt = await asyncio.to_thread(service.prompts.make, request)
    reply = await asyncio.to_thread(service.formats.of, request, prompt.ending)
    most_tokens = request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens
    params = service.sampling(request, reply.extras, most_tokens, request.top_logprobs if request.logprobs else None)
    params.stop_token_ids += reply.stops
    params.logit_bias |= dict.fromkeys(reply.barred, -100.0)
    tokens = service.tokens.checked(prompt.tokens[-(request.truncate_prompt_tokens or 0) :])
    images = prompt.images if len(prompt.images) > 1 else next(iter(prompt.images), None)
    inputs = {"prompt_token_ids": tokens} | ({"multi_modal_data": {"image": images}} if images else {})

    header = service.header("chatcmpl", "chat.completion.chunk" if request.stream else "chat.completion")
    choices = [Choice(service, request, reply.parser()) for _ in range(request.n)]

    def choices_of(_: int, output: Any) -> Iterator[Body]:
        if output.prompt_logprobs and not request.stream:
            header["prompt_logprobs"] = replies.prompt_logprobs(output)
        for news in output.outputs:
            yield from choices[news.index].take(news)

    return replies.bodies(
        request, header, service.outputs(header["id"], [inputs], params, request.priority), choices_of
    )


class Choice:
    """A whole reply is the one delta that has everything."""

    def __init__(self, service: Service, request: ChatRequest, parser: Parser) -> None:
        self.service, self.request, self.parser = service, request, parser
        self.calls, self.started, self.finished = 0, False, False

    def take(self, news: Any) -> Iterator[Body]:
        if self.finished:  # vLLM's own engine repeats a choice while others go on
            return
        request, last = self.request, self.request.messages[-1]
        echoes = not self.started and request.echo and last.role == "assistant" and isinstance(last.content, str)
        events: list[Event] = [Content(str(last.content))] if echoes else []
        events += self.parser.feed(news.text)
        if news.finish_reason:
            events += self.parser.finish(
                complete=news.finish_reason == "stop" and not isinstance(news.stop_reason, str)
            )
        delta, ending = self._delta(events), replies.ending(news)
        if self.calls and news.finish_reason == "stop" and not isinstance(news.stop_reason, str):
            ending = {"finish_reason": "tool_calls", "stop_reason": None}
        rest = {"index": news.index, "logprobs": self._logprobs(news) if request.logprobs else None, **ending}

        opening = {"role": self.service.args.response_role, "content": ""}
        if not request.stream:
            for call in delta.get("tool_calls", ()):
                del call["index"]
            yield rest | {"message": opening | ({"content": None} if self.calls else {}) | delta}
            return
        if not self.started:
            yield {"index": news.index, "delta": opening, "logprobs": None, "finish_reason": None}
        if delta or news.finish_reason or request.logprobs:
            yield rest | {"delta": delta}
        self.started, self.finished = True, bool(news.finish_reason)

    def _delta(self, events: list[Event]) -> Body:
        delta: Body = {}
        if content := "".join(event.text for event in events if isinstance(event, Content)):
            delta["content"] = content
        if thought := "".join(event.text for event in events if isinstance(event, Reasoning)):
            delta["reasoning_content"] = delta["reasoning"] = thought

        calls: dict[int, Body] = {}
        arguments: dict[int, list[str]] = {}
        for event in events:
            if isinstance(event, Call):
                calls[self.calls] = {
                    "id": f"call_{uuid.uuid4().hex[:24]}",
                    "type": "function",
                    "function": {"name": event.name},
                }
                self.calls += 1
            elif not isinstance(event, Content | Reasoning):
                arguments.setdefault(self.calls - 1, []).append(event.text)
        for index, pieces in arguments.items():
            if self.request.parallel_tool_calls or index == 0:
                call: Body = {"index": index} | calls.get(index, {"function": {}})
                call["function"]["arguments"] = "".join(pieces)
                delta.setdefault("tool_calls", []).append(call)
        return delta

    def _logprobs(self, news: Any) -> Body:
        def described(token: int, entry: Any) -> Body:
            text, logprob = replies.token_and_logprob(self.service, token, entry)
            return {"token": text, "logprob": logprob, "bytes": list((entry.decoded_token or "").encode())}

        content = []
        for token, entries in zip(news.token_ids, news.logprobs):
            likeliest = sorted(entries.items(), key=lambda pair: -pair[1].logprob)[: self.request.top_logprobs]
            content.append(
                described(token, entries[token]) | {"top_logprobs": [described(*pair) for pair in likeliest]}
            )
        return {"content": content}
