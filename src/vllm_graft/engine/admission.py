"""Checks a request and makes its sequences. Whatever could fail a step is refused here, with a ValueError."""

import contextlib
import math
from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np
from vllm.sampling_params import SamplingParams

from vllm_graft.engine.guide import extras_of
from vllm_graft.engine.sequence import Sequence
from vllm_graft.models.images import Image, ImageRules

MOST_CHOICES = 128
_TURN_MARK = "<|im_start|>"


class Admission:
    def __init__(self, model_config: Any, tokenizer: Any, has_vision: bool) -> None:
        self.config, self.images = model_config, ImageRules.of(model_config) if has_vision else None
        self.turn_mark = tokenizer and tokenizer.get_added_vocab().get(_TURN_MARK)

    def sequences(self, inputs: dict[str, Any], params: Any, order: tuple[float, ...]) -> list[Sequence]:
        check_params(params, self.config)
        ids = checked_prompt(inputs["prompt_token_ids"] or (), self.config.get_vocab_size())
        tokens, limit = ids.tolist(), self.config.max_model_len

        media = dict(inputs.get("multi_modal_data") or {})
        images: list[Image] = []
        if "image" in media and self.images:
            tokens, images = self.images.insert(tokens, media.pop("image"), limit)
        if media:
            raise ValueError(f"this model takes no {' or '.join(media)} input")
        if len(tokens) > limit:
            raise ValueError(f"the prompt has {len(tokens)} tokens; this model's maximum context length is {limit}")

        # Later prompts share the system turn, and all before the last turn, whose thinking a template may drop.
        turns = np.flatnonzero(np.asarray(tokens if images else ids) == self.turn_mark).tolist()
        most_length = min(limit, len(tokens) + (params.max_tokens or limit))
        points, salt = turns[1:2] + turns[-1:], extras_of(params).salt.encode()
        return [Sequence(list(tokens), most_length, (*order, n), images, points, salt=salt) for n in range(params.n)]


def check_params(params: Any, model_config: Any) -> None:
    if not isinstance(params, SamplingParams) or model_config.embedding_mode:
        raise ValueError(f"this model gives only {'embeddings' if model_config.embedding_mode else 'text'}")
    if params.n > MOST_CHOICES:
        raise ValueError(f"n and best_of can be at most {MOST_CHOICES}, not {params.n}")
    if max(params.logprobs or 0, params.prompt_logprobs or 0) > model_config.max_logprobs:
        raise ValueError(f"at most {model_config.max_logprobs} logprobs can be returned for a token")
    if not math.isfinite(params.temperature):
        raise ValueError("temperature must be finite")
    if any(math.isnan(bias) for bias in (params.logit_bias or {}).values()):
        raise ValueError("logit_bias must hold numbers")
    _checked_ids("logit_bias", list(params.logit_bias or ()), model_config.get_vocab_size())
    if params.allowed_token_ids is not None:
        _checked_ids("allowed_token_ids", params.allowed_token_ids, model_config.get_vocab_size())
        if not set(params.allowed_token_ids) - (params.all_stop_token_ids if params.min_tokens else set()):
            raise ValueError("allowed_token_ids is empty, or leaves no token to choose")
    if extras_of(params).grammar and (params.allowed_token_ids or params.min_tokens or params.ignore_eos):
        raise ValueError("an output format cannot be combined with allowed_token_ids, min_tokens or ignore_eos")


def checked_prompt(tokens: Iterable[int], vocab_size: int) -> "array[int]":
    if not (packed := _checked_ids("the prompt", tokens, vocab_size)):
        raise ValueError("the prompt is empty; it needs at least one token")
    return packed


def _checked_ids(where: str, ids: Iterable[int], vocab_size: int) -> "array[int]":
    with contextlib.suppress(TypeError, OverflowError):  # quickly, for a long prompt; the search names the culprit
        if np.asarray(packed := array("I", ids)).max(initial=0) < vocab_size:
            return packed
    token = next(token for token in ids if not (hasattr(token, "__index__") and 0 <= token < vocab_size))
    raise ValueError(f"{where} has the token id {token!r}, out of this model's range of 0 to {vocab_size - 1}")
