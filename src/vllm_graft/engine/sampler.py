"""Turns a step's logits into tokens and logprobs, with one host read unless logprobs are wanted."""

import hashlib
import inspect
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.sequence import Logprob

from vllm_graft.engine.guide import Guide, extras_of
from vllm_graft.engine.plan import Work
from vllm_graft.engine.sequence import Sequence
from vllm_graft.kernels.sampling import Draw, sample

_GREEDY_BELOW = 1e-5
_BIAS_LIMIT = 100.0

Logprobs = dict[int, Logprob]


@dataclass
class Sampled:
    token: int | None = None  # None in the middle of a prompt
    logprobs: Logprobs | None = None
    prompt_logprobs: list[Logprobs] = field(default_factory=list)


class Sampling:
    """One sequence's sampling rules. Its tensors are its own, and follow its tokens a step at a time."""

    def __init__(self, params: Any, sequence: Sequence, choice: int, guide: Guide) -> None:
        self.params, self.sequence, self.choice, self.guide = params, sequence, choice, guide
        self.logprobs: int | None = (
            0 if params.logprobs is None and params.n > wanted_choices(params) else params.logprobs
        )
        self._processors = [(p, len(inspect.signature(p).parameters) == 3) for p in params.logits_processors or []]
        self._counts: Counter[int] = Counter()
        self._tensors: dict[str, torch.Tensor] = {}
        self._followed = sequence.prompt_length

    def draw(self) -> Draw:
        params = self.params
        if params.temperature < _GREEDY_BELOW:
            return Draw()
        seed = None
        if params.seed is not None:  # keyed by position, so that a retry or a preemption changes nothing
            key = f"{params.seed} {self.choice} {len(self.sequence.tokens)}"
            seed = int.from_bytes(hashlib.sha256(key.encode()).digest()[:7], "little")
        return Draw(params.temperature, max(0, params.top_k), params.top_p, params.min_p, seed)

    def release(self) -> None:
        self._tensors = {}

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


def sample_step(logits: torch.Tensor, work: list[Work], rules: list[Sampling]) -> list[Sampled] | str:
    """Logprobs are the model's own, before any sampling rule. Text is why the step failed."""
    ends, end = [], 0
    for item in work:
        ends.append(end := end + item.logits)
    last = logits if len(logits) == len(work) else logits[torch.tensor(ends).to(logits.device, non_blocking=True) - 1]
    last = last.to(torch.float32, copy=True)
    finite = last.amax(-1).isfinite()

    ready = [item.position + len(item.tokens) == len(rule.sequence.tokens) for item, rule in zip(work, rules)]
    for row, rule in enumerate(rules):
        if ready[row] and rule.adjusts:
            rule.adjust(last[row])
        if ready[row] and rule.guide.constrains:
            rule.guide.constrain(last[row])
    tokens = sample(last, [rule.draw() if is_ready else Draw() for rule, is_ready in zip(rules, ready)])
    chosen = torch.where(finite, tokens, -1).tolist()
    if -1 in chosen:
        return "the logits are not finite"

    results = [Sampled(token if is_ready else None) for token, is_ready in zip(chosen, ready)]
    if rows := [row for row, rule in enumerate(rules) if ready[row] and rule.logprobs is not None]:
        counts = [rules[row].logprobs or 0 for row in rows]
        found = _logprobs(logits[[ends[row] - 1 for row in rows]], [chosen[row] for row in rows], counts)
        for row, logprobs in zip(rows, found):
            results[row].logprobs = logprobs
    for item, rule, result, end in zip(work, rules, results, ends):
        sequence = rule.sequence
        if sequence.wants_scores:  # row n of the prompt scores token n + 1
            first = max(item.position, sequence.scored or 0)
            targets = sequence.tokens[first + 1 : min(item.position + item.logits + 1, sequence.prompt_length)]
            scoring = logits[end - item.logits + first - item.position :][: len(targets)]
            result.prompt_logprobs = _logprobs(scoring, targets, [rule.params.prompt_logprobs] * len(targets))
    return results


def rehearse(logits: torch.Tensor, sequences: int) -> None:
    """Takes as much memory as `sample_step` can for these logits."""
    last = logits[:sequences].to(torch.float32, copy=True)
    sample(last, [Draw(1.0, top_p=0.5, min_p=0.1)] * sequences)
    _logprobs(logits, [0] * len(logits), [1] * len(logits))


def _logprobs(logits: torch.Tensor, tokens: list[int], counts: list[int]) -> list[Logprobs]:
    """For each row, its token's logprob and those of its `count` likeliest."""
    found = []
    for start in range(0, len(tokens), 32):  # comparing and counting take 9 bytes a logit
        rows = slice(start, start + 32)
        logprobs = logits[rows].log_softmax(-1, dtype=torch.float32)
        own = logprobs.gather(-1, torch.tensor(tokens[rows], device=logits.device)[:, None])
        ranks, best = (logprobs > own).sum(-1) + 1, logprobs.topk(min(max(counts[rows]), logits.shape[1]))
        columns = zip(tokens[rows], counts[rows], own[:, 0].tolist(), ranks.tolist(), *(part.tolist() for part in best))
        for token, count, logprob, rank, values, ids in columns:
            likeliest = {ids[n]: Logprob(values[n], n + 1) for n in range(min(count, len(ids)))}
            found.append({token: Logprob(logprob, rank)} | likeliest)
    return found
