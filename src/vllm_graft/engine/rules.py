"""One sequence's sampling rules."""

import hashlib
import inspect
from collections import Counter
from typing import Any

import torch

from vllm_graft.engine.guide import Guide, extras_of
from vllm_graft.engine.sequence import Sequence
from vllm_graft.kernels.sampling import Draw

_GREEDY_BELOW = 1e-5
_BIAS_LIMIT = 100.0


class Sampling:
    """Its tensors are its own, and follow its tokens a step at a time."""

    def __init__(self, params: Any, sequence: Sequence, choice: int, guide: Guide) -> None:
        self.params, self.sequence, self.choice, self.guide = params, sequence, choice, guide
        self.logprobs: int | None = (
            0 if params.logprobs is None and params.n > wanted_choices(params) else params.logprobs
        )
        self._processors = [(p, len(inspect.signature(p).parameters) == 3) for p in params.logits_processors or []]
        self._counts: Counter[int] = Counter()
        self._tensors: dict[str, torch.Tensor] = {}
        self._followed, self.released = sequence.prompt_length, False

    def draw(self, ahead: int) -> Draw:
        """For the next token, or for one that many drafts later."""
        params = self.params
        if params.temperature < _GREEDY_BELOW:
            return Draw()
        seed = None
        if params.seed is not None:  # keyed by position, so that a retry, a preemption or a draft changes nothing
            key = f"{params.seed} {self.choice} {len(self.sequence.tokens) + ahead}"
            seed = int.from_bytes(hashlib.sha256(key.encode()).digest()[:7], "little")
        return Draw(params.temperature, max(0, params.top_k), params.top_p, params.min_p, seed)

    def release(self) -> None:
        self._tensors, self.released = {}, True

    def adjust(self, logits: torch.Tensor) -> None:
        """Applies the request's rules to one row, in place."""
        params, tokens, prompt_length = self.params, self.sequence.tokens, self.sequence.prompt_length
        for processor, wants_prompt in self._processors:
            history = [tokens[:prompt_length]] if wants_prompt else []
            logits.copy_(processor(*history, tokens[prompt_length:], logits))

        if not self._tensors:
            self._counts, self._followed = Counter(), prompt_length
            self._tensors = self._first_tensors(logits)
        seen, bias = self._tensors.get("seen"), self._tensors.get("bias")
        for token in tokens[self._followed :] if self._tensors else ():
            if seen is not None:
                seen[token].fill_(True)
            if bias is not None and (params.frequency_penalty or params.presence_penalty):
                bias[token].sub_(params.frequency_penalty + params.presence_penalty * (token not in self._counts))
            self._counts[token] += 1
            self._followed += 1

        if seen is not None:
            penalised = torch.where(logits > 0, logits / params.repetition_penalty, logits * params.repetition_penalty)
            logits.copy_(torch.where(seen, penalised, logits))
        if bias is not None:
            logits.add_(bias)
        if "stops" in self._tensors and len(tokens) - prompt_length < params.min_tokens:
            logits.index_fill_(0, self._tensors["stops"], -torch.inf)

    @property
    def adjusts(self) -> bool:
        params = self.params
        penalties = params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
        return bool(self._processors or penalties or params.logit_bias or params.allowed_token_ids or params.min_tokens)

    def _first_tensors(self, logits: torch.Tensor) -> dict[str, torch.Tensor]:
        params, tensors = self.params, {}
        if params.repetition_penalty != 1:
            tensors["seen"] = torch.zeros(len(logits), dtype=torch.bool)
            tensors["seen"][self.sequence.tokens[: self.sequence.prompt_length]] = True
        if params.frequency_penalty or params.presence_penalty or params.logit_bias or params.allowed_token_ids:
            tensors["bias"] = bias = torch.full((len(logits),), -torch.inf if params.allowed_token_ids else 0.0)
            bias[params.allowed_token_ids or []] = 0.0
            if params.logit_bias:
                amounts = torch.tensor(list(params.logit_bias.values()), dtype=torch.float32)
                bias[list(params.logit_bias)] += amounts.clamp(-_BIAS_LIMIT, _BIAS_LIMIT)
        if params.min_tokens and (stops := [token for token in params.all_stop_token_ids if 0 <= token < len(logits)]):
            tensors["stops"] = torch.tensor(stops)
        return {name: tensor.to(logits.device, non_blocking=True) for name, tensor in tensors.items()}


def wanted_choices(params: Any) -> int:
    """With `best_of`, `params.n` is how many are generated."""
    return extras_of(params).keep or params._real_n or params.n


def bytes_per_sequence(vocab_size: int) -> int:
    return 5 * vocab_size
