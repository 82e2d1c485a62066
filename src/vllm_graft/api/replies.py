"""What the replies of chat and completions share."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import aclosing
from typing import Any

from vllm_graft.api.protocol import Generation
from vllm_graft.api.service import Service, Usage

Body = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


async def bodies(
    request: Generation, header: Body, outputs: Any, choices_of: Callable[[int, Any], Iterable[Body]]
) -> AsyncIterator[Body]:
    """A stream's chunks, or the one body of a whole reply."""
    usage, options = Usage(), request.stream_options
    choices: list[Body] = []
    async with aclosing(outputs):
        async for number, output in outputs:
            usage.add(number, output)
            if not request.stream:
                choices += choices_of(number, output)
                continue
            so_far = usage.body() if options.continuous_usage_stats else None
            for choice in choices_of(number, output):
                yield header | {"choices": [choice]} | ({"usage": so_far} if options.include_usage else {})
    if options.include_usage or not request.stream:
        yield header | {"choices": sorted(choices, key=lambda choice: choice["index"]), "usage": usage.body()}


def ending(choice: Any) -> Body:
    return {"finish_reason": choice.finish_reason, "stop_reason": choice.stop_reason}


def token_and_logprob(service: Service, token: int, entry: Any) -> tuple[str, float]:
    text = f"token_id:{token}" if service.args.return_tokens_as_token_ids else entry.decoded_token or ""
    return text, max(entry.logprob, _LEAST_LOGPROB)


def prompt_logprobs(output: Any) -> list[Body | None]:
    """vLLM's own field."""
    return [
        entries
        and {
            str(token): vars(entry) | {"logprob": max(entry.logprob, _LEAST_LOGPROB)}
            for token, entry in entries.items()
        }
        for entries in output.prompt_logprobs
    ]
