"""Checks a request and makes its sequences. Whatever could fail a step is refused here, with a ValueError."""

import math
from collections.abc import Iterable
from typing import Any

from vllm.sampling_params import SamplingParams

from vllm_graft.engine.sequence import Sequence
from vllm_graft.models.images import ImageRules

MOST_CHOICES = 128
_TURN_MARK = "<|im_start|>"


class Admission:
    def __init__(self, model_config: Any, tokenizer: Any, has_vision: bool) -> None:
        self.config, self.images = model_config, ImageRules.of(model_config) if has_vision else None
        self.turn_mark = tokenizer and tokenizer.get_added_vocab().get(_TURN_MARK)

    def sequences(self, inputs: dict[str, Any], params: Any, order: tuple[float, ...]) -> list[Sequence]:
        self._check_params(params)
        tokens, limit = list(inputs["prompt_token_ids"] or ()), self.config.max_model_len
        if not tokens:
            raise ValueError("the prompt is empty")
        self._check_ids("the prompt", tokens)

        media, images = dict(inputs.get("multi_modal_data") or {}), []
        if "image" in media and self.images:
            tokens, images = self.images.insert(tokens, media.pop("image"), limit)
        if media:
            raise ValueError(f"this model takes no {' or '.join(media)} input")
        if len(tokens) > limit:
            raise ValueError(f"the prompt has {len(tokens)} tokens; this model's maximum context length is {limit}")

        # Later prompts share the system turn, and all before the last turn, whose thinking a template may drop.
        turns = [at for at, token in enumerate(tokens) if token == self.turn_mark]
        most_length = min(limit, len(tokens) + (params.max_tokens or limit))
        return [
            Sequence(list(tokens), most_length, (*order, n), images, turns[1:2] + turns[-1:]) for n in range(params.n)
        ]

    def _check_params(self, params: Any) -> None:
        if not isinstance(params, SamplingParams):
            raise ValueError("this model generates text; it gives no embeddings")
        if params.n > MOST_CHOICES:
            raise ValueError(f"n and best_of can be at most {MOST_CHOICES}, not {params.n}")
        if max(params.logprobs or 0, params.prompt_logprobs or 0) > self.config.max_logprobs:
            raise ValueError(f"at most {self.config.max_logprobs} logprobs can be returned for a token")
        if not math.isfinite(params.temperature):
            raise ValueError("temperature must be finite")
        if any(math.isnan(bias) for bias in (params.logit_bias or {}).values()):
            raise ValueError("logit_bias must hold numbers")
        self._check_ids("logit_bias", params.logit_bias or ())
        if params.allowed_token_ids is not None:
            self._check_ids("allowed_token_ids", params.allowed_token_ids)
            if not set(params.allowed_token_ids) - (params.all_stop_token_ids if params.min_tokens else set()):
                raise ValueError("allowed_token_ids leaves no token to choose")

    def _check_ids(self, where: str, ids: Iterable[int]) -> None:
        size = self.config.get_vocab_size()
        for token in ids:
            if not (hasattr(token, "__index__") and 0 <= token < size):
                raise ValueError(f"{where} has the token id {token!r}; this model's go from 0 to {size - 1}")
