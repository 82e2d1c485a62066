"""Runner v2's sampler, with the options that vLLM's own leaves unread."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors, SamplerOutput

from vllm_graft.ascend import logits as forms
from vllm_graft.kernels.sampling import Draw, sample

_BIAS_LIMIT = 100.0


class Rules:
    """One request's sampling options. `length` counts the tokens before the one being drawn."""

    def __init__(self, params: Any, prompt_len: int, vocab_size: int, device: torch.device) -> None:
        self.params, self.prompt_len = params, prompt_len
        self.penalises = bool(params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty)
        self.logprobs, self.prompt_logprobs = (
            vocab_size if count == -1 else count for count in (params.logprobs, params.prompt_logprobs)
        )
        self._bias = self._stops = None
        if params.logit_bias or params.allowed_token_ids:
            bias = torch.full((vocab_size,), -torch.inf if params.allowed_token_ids else 0.0)
            bias[params.allowed_token_ids or []] = 0.0
            if params.logit_bias:
                amounts = torch.tensor(list(params.logit_bias.values()), dtype=torch.float32)
                bias[list(params.logit_bias)] += amounts.clamp(-_BIAS_LIMIT, _BIAS_LIMIT)
            self._bias = bias.to(device)
        if params.min_tokens and (stops := [token for token in params.all_stop_token_ids if 0 <= token < vocab_size]):
            self._stops = torch.tensor(stops, device=device)

    def adjust(self, logits: Tensor, row: int, length: int) -> None:
        if self._bias is not None:
            logits[row].add_(self._bias)
        if self._stops is not None and length - self.prompt_len < self.params.min_tokens:
            logits[row].index_fill_(0, self._stops, -torch.inf)

    def draw(self, length: int) -> Draw:
        """The seed is keyed by position, so that neither chunks nor a preemption change the noise."""
        params = self.params
        seed = None if params.seed is None else hash((params.seed, length)) % (1 << 63)
        return Draw(params.temperature, max(0, params.top_k), params.top_p, params.min_p, seed)


@dataclass
class Batch:
    metadata: Any  # vLLM's, which has the penalties and their statistics
    rules: list[Rules]
    lengths: list[int]


class AscendSampler:
    def __init__(self, logprobs_mode: str) -> None:
        """The configuration admits one mode: the model's own logprobs."""

    def __call__(self, logits: Tensor, batch: Batch) -> SamplerOutput:
        """The rules come in the order of the plugin's other runner: biases, then penalties."""
        adjusted = logits.to(torch.float32, copy=True)
        for row, (rules, length) in enumerate(zip(batch.rules, batch.lengths)):
            rules.adjust(adjusted, row, length)
        if any(rules.penalises for rules in batch.rules):
            forms.apply_penalties(adjusted, batch.metadata)
        tokens = sample(adjusted, [rules.draw(length) for rules, length in zip(batch.rules, batch.lengths)])
        counts = [rules.logprobs for rules in batch.rules if rules.logprobs is not None]
        return SamplerOutput(tokens[:, None], score(logits, tokens, max(counts)) if counts else None)


def score(logits: Tensor, tokens: Tensor, count: int) -> LogprobsTensors:
    """For each row, its token's logprob and those of its `count` likeliest. Ranks start at 1, as the API has them."""
    ids = tokens[:, None]
    if count:
        ids = torch.cat([ids, logits.topk(min(count, logits.shape[1])).indices], 1)
    return LogprobsTensors(ids, forms.token_logprobs(logits, ids), forms.count_likelier(logits, tokens) + 1)
