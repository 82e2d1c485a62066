"""Checks a request before the engine gets it. Whatever would fail a step or go unread is refused, by name."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from vllm_graft.ascend.switch import with_runner_v2
from vllm_graft.errors import UnsupportedError

_MOST_CHOICES = 128
_FLOAT32 = 1e-38, 1e38  # about its range, and the sampler computes in it


@with_runner_v2
def admit(original: Callable[..., Any], processor: Any, *args: Any, **kwargs: Any) -> Any:
    request = original(processor, *args, **kwargs)
    params, model = request.sampling_params, processor.model_config
    if params is None:
        raise UnsupportedError("model runner v2 on Ascend only generates; it does no pooling")
    if params.bad_words:
        raise UnsupportedError("model runner v2 on Ascend does not support bad_words")
    _check_numbers(params)
    ids = {
        "the prompt": request.prompt_token_ids,
        "logit_bias": params.logit_bias,
        "allowed_token_ids": params.allowed_token_ids,
    }
    for where, tokens in ids.items():
        _check_ids(where, tokens or (), model.get_vocab_size())

    # Until it has min_tokens, vLLM's scheduler lets a request run past the end of the context.
    if params.min_tokens > (room := model.max_model_len - len(request.prompt_token_ids)):
        raise ValueError(f"min_tokens is {params.min_tokens}, but the context has room for {room} more tokens")
    if params.min_tokens and params.allowed_token_ids and params.all_stop_token_ids >= set(params.allowed_token_ids):
        raise ValueError("allowed_token_ids has only stop tokens, which min_tokens rules out")
    if params.structured_outputs and (params.allowed_token_ids or params.min_tokens or params.ignore_eos):
        raise ValueError("an output format cannot be combined with allowed_token_ids, min_tokens or ignore_eos")
    return request


def _check_numbers(params: Any) -> None:
    least, most = _FLOAT32
    if params.n > _MOST_CHOICES:
        raise ValueError(f"n can be at most {_MOST_CHOICES}, not {params.n}")
    if not params.temperature < most:
        raise ValueError(f"temperature must be below {most}, not {params.temperature}")
    if not least < params.repetition_penalty < most:
        raise ValueError(f"repetition_penalty must be between {least} and {most}, not {params.repetition_penalty}")
    integers = {
        "seed, counted up for each choice,": [] if params.seed is None else [params.seed, params.seed + params.n - 1],
        "top_k": [params.top_k],
        "stop_token_ids": params.stop_token_ids or [],
    }
    for name, values in integers.items():
        if not all(-(1 << 63) <= value < 1 << 63 for value in values):
            raise ValueError(f"{name} must fit 64 bits with a sign")
    if any(math.isnan(bias) for bias in (params.logit_bias or {}).values()):
        raise ValueError("logit_bias must hold numbers")


def _check_ids(where: str, tokens: Iterable[int], vocab_size: int) -> None:
    for token in tokens:
        if type(token) is not int or not 0 <= token < vocab_size:
            raise ValueError(f"{where} has the token id {token!r}, out of this model's range of 0 to {vocab_size - 1}")
