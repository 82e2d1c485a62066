"""/v1/completions"""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from vllm_graft.api import replies
from vllm_graft.api.formats import answer_grammar
from vllm_graft.api.protocol import MOST_PROMPTS, CompletionRequest
from vllm_graft.api.replies import Body
from vllm_graft.api.service import Service
from vllm_graft.engine.guide import Extras

_DEFAULT_TOKENS = 16


def as_prompts(given: Any) -> list[str | list[int]]:
    """One text or list of token ids, or a list of them."""
    return given if given and isinstance(given, list) and not isinstance(given[0], int) else [given]


async def completions(service: Service, request: CompletionRequest) -> AsyncIterator[Body]:
    prompts = as_prompts(request.prompt)
    if len(prompts) * (request.best_of or request.n) > MOST_PROMPTS:
        raise ValueError(f"a request can ask for at most {MOST_PROMPTS} completions")
    asked = next((n for n in (request.max_completion_tokens, request.max_tokens) if n is not None), _DEFAULT_TOKENS)
    only_echo = request.echo and asked == 0  # how evaluation harnesses score a text
    extras = Extras(answer_grammar(request), salt=request.cache_salt)
    params = service.sampling(request, extras, 1 if only_echo else asked, request.logprobs)
    if request.echo and request.logprobs is not None:
        params.prompt_logprobs = max(request.logprobs, request.prompt_logprobs or 0)

    def tokenize(prompt: str | list[int]) -> Sequence[int]:
        tokens = service.tokens.of_prompt(prompt, request.add_special_tokens)
        return service.tokens.checked(tokens[-(request.truncate_prompt_tokens or 0) :], room=0 if only_echo else 1)

    tokens = await asyncio.to_thread(lambda: [tokenize(prompt) for prompt in prompts])
    offsets: dict[int, int] = {}  # how much text each choice's logprobs have covered

    def choices_of(number: int, output: Any) -> Iterator[Body]:
        for news in output.outputs:
            index = number * request.n + news.index
            if only_echo:
                news.text, news.token_ids, news.logprobs, news.finish_reason = "", (), [], "length"
            choice = {"index": index, "text": news.text, "logprobs": None, **replies.ending(news)}
            scored = list(zip(news.token_ids, news.logprobs or ()))
            if index not in offsets and request.echo:
                choice["text"] = service.tokenizer.decode(list(tokens[number])) + news.text
                scored[:0] = zip(tokens[number], output.prompt_logprobs or ())
            if index not in offsets and request.prompt_logprobs is not None:
                choice["prompt_logprobs"] = replies.prompt_logprobs(output)
            offsets.setdefault(index, 0)
            if request.logprobs is not None:
                choice["logprobs"], offsets[index] = _logprobs(service, scored, offsets[index])
            yield choice

    header, inputs = service.header("cmpl", "text_completion"), [{"prompt_token_ids": each} for each in tokens]
    return replies.bodies(request, header, service.outputs(header["id"], inputs, params, request.priority), choices_of)


def _logprobs(service: Service, scored: list[tuple[int, Any]], offset: int) -> tuple[Body, int]:
    columns: Body = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
    for token, entries in scored:
        if entries is None:  # nothing predicts a prompt's first token
            row: list[Any] = [text := service.tokenizer.decode([token]), None, None]
        else:
            likeliest = dict(replies.token_and_logprob(service, *pair) for pair in entries.items())
            row = [*replies.token_and_logprob(service, token, entries[token]), likeliest]
            text = entries[token].decoded_token
        for column, value in zip(columns.values(), [*row, offset]):
            column.append(value)
        offset += len(text or "")
    return columns, offset
