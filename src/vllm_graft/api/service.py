"""What every endpoint needs: the engine, the tokenizer, and a request's way into the engine and out of it."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from pydantic import ValidationError
from vllm.entrypoints.chat_utils import load_chat_template
from vllm.logger import init_logger
from vllm.sampling_params import RequestOutputKind, SamplingParams

from vllm_graft.api.errors import ApiError
from vllm_graft.api.formats import Formats
from vllm_graft.api.prompts import Prompts
from vllm_graft.api.protocol import Addressed, Generation
from vllm_graft.api.tokens import Tokens
from vllm_graft.engine.admission import check_params
from vllm_graft.engine.config import takes_own_engine
from vllm_graft.engine.guide import Extras
from vllm_graft.errors import GraftError
from vllm_graft.models.hf_compat import generation_config

logger = init_logger("vllm.graft")

_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
_AS_GIVEN = {"seed", "presence_penalty", "frequency_penalty", "min_tokens", "ignore_eos", "allowed_token_ids"}
_AS_GIVEN |= {"include_stop_str_in_output", "skip_special_tokens", "spaces_between_special_tokens", "prompt_logprobs"}


def _checked(published: dict[str, Any]) -> dict[str, Any]:
    """A default must be what a request could ask for."""
    try:
        return Generation.model_validate({name: published.get(name) for name in _DEFAULTS}).model_dump(
            exclude_unset=True
        )
    except ValidationError as error:
        first = error.errors()[0]
        raise GraftError(f"generation_config.json has a bad {first['loc'][0]}: {first['msg']}") from None


class Service:
    def __init__(self, engine: Any, model_config: Any, tokenizer: Any, args: Any) -> None:
        self.engine, self.config, self.tokenizer, self.args = engine, model_config, tokenizer, args
        self.names: list[str] = args.served_model_name or [args.model]
        self.tokens = Tokens(tokenizer, model_config.max_model_len, model_config.get_vocab_size())
        template = load_chat_template(args.chat_template) or tokenizer.chat_template
        if isinstance(template, dict):
            template = template.get("default")
        template = template and template.removeprefix("\N{BYTE ORDER MARK}")
        self.prompts = Prompts(self.tokens, template, model_config, args)
        self.formats = Formats(tokenizer, template or "", args.reasoning_parser, args.tool_call_parser)
        self.defaults = _DEFAULTS | _checked(generation_config(model_config))

    def check_model(self, request: Addressed) -> None:
        if request.model and request.model not in self.names:
            message = f"The model `{request.model[:100]}` does not exist; this server has `{self.names[0]}`."
            raise ApiError(message, 404, "model", "model_not_found")

    def header(self, prefix: str, kind: str) -> dict[str, Any]:
        return {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": self.names[0],
        }

    def sampling(
        self, request: Generation, extras: Extras, most_tokens: int | None, logprobs: int | None
    ) -> SamplingParams:
        """The engine ends a reply at the end of the context, so a budget larger than the room left needs no care."""
        context, choices = self.config.max_model_len, request.best_of or request.n
        if most_tokens is not None and most_tokens > context:
            message = f"This model's maximum context length is {context} tokens. However, max_tokens is {most_tokens}."
            raise ApiError(message, param="max_tokens")
        if choices < request.n or (choices > request.n and request.stream):
            raise ValueError("best_of must be at least n, and equal to it in a stream")
        if not takes_own_engine(self.config) and (extras.grammar or choices > min(request.n, self.args.max_num_seqs)):
            raise ValueError(
                "this model runs on vLLM's own runner: no output formats, best_of, or n above --max-num-seqs"
            )

        chosen = self.defaults | request.model_dump(include=set(_DEFAULTS), exclude_none=True)
        if chosen["top_p"] == 0 or (chosen["temperature"] < 1e-5 and choices > 1):  # vLLM refuses both; they mean this
            chosen |= {"temperature": 1.0, "top_p": 1.0, "top_k": 1}
        params = SamplingParams(
            **chosen | {"top_k": chosen["top_k"] or -1} | {name: getattr(request, name) for name in _AS_GIVEN},
            n=choices,
            max_tokens=context if most_tokens is None else most_tokens,
            logprobs=logprobs,
            stop=[stop for stop in request.stop if stop],
            stop_token_ids=request.stop_token_ids,
            logit_bias=dict(request.logit_bias),
            output_kind=RequestOutputKind.DELTA if request.stream else RequestOutputKind.FINAL_ONLY,
            graft=replace(extras, keep=request.n),
        )
        check_params(params, self.config)
        return params

    async def outputs(
        self, name: str, prompts: list[dict[str, Any]], params: Any, priority: int = 0
    ) -> AsyncIterator[tuple[int, Any]]:
        """Each prompt's outputs, with its number. None come before all have their first, so a refusal comes first."""
        if not self.args.disable_log_requests:
            logger.info(
                "Request %s: %d prompt tokens", name, sum(len(prompt["prompt_token_ids"]) for prompt in prompts)
            )
        if not takes_own_engine(self.config):
            prompts = [prompt | {"prompt_token_ids": list(prompt["prompt_token_ids"])} for prompt in prompts]
        run = self.engine.generate if isinstance(params, SamplingParams) else self.engine.encode
        queue: asyncio.Queue[tuple[int, Any]] = asyncio.Queue()

        async def forward(number: int, prompt: dict[str, Any]) -> None:
            try:
                async for output in run(prompt, params, f"{name}-{number}", priority=priority):
                    queue.put_nowait((number, output))
            except Exception as error:
                queue.put_nowait((number, error))

        tasks = [asyncio.create_task(forward(number, prompt)) for number, prompt in enumerate(prompts)]
        unfinished, silent, held = set(range(len(tasks))), set(range(len(tasks))), []
        try:
            while unfinished:
                number, output = await queue.get()
                if isinstance(output, Exception):
                    raise output
                silent.discard(number)
                unfinished -= {number} if output.finished else set()
                held.append((number, output))
                if not silent:
                    for each in held:
                        yield each
                    held = []
        finally:
            for number in unfinished:
                tasks[number].cancel()
                with contextlib.suppress(RuntimeError):  # the engine has not started, or has stopped
                    await self.engine.abort(f"{name}-{number}")


class Usage:
    def __init__(self) -> None:
        self._prompts: dict[int, tuple[int, int]] = {}
        self._reasoning: dict[tuple[int, int], int] = {}
        self._completion = 0

    def add(self, number: int, output: Any) -> None:
        if number not in self._prompts:
            self._prompts[number] = len(output.prompt_token_ids), getattr(output, "num_cached_tokens", 0)
        for choice in output.outputs:
            self._completion += len(choice.token_ids)
            self._reasoning[number, choice.index] = getattr(choice, "num_reasoning_tokens", 0)

    def body(self) -> dict[str, Any]:
        prompt, cached = map(sum, zip(*self._prompts.values()))
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._completion,
            "total_tokens": prompt + self._completion,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": sum(self._reasoning.values())},
        }
