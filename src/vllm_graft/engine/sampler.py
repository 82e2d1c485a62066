"""Turns a step's logits into tokens and logprobs. That takes one host read, unless logprobs are wanted.

A draft is accepted only if it is the very token that is drawn at its position. So drafts decide how many tokens a step
gives, and never which.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from vllm.sequence import Logprob

from vllm_graft.engine.graphs import Outcome, Output
from vllm_graft.engine.plan import Work
from vllm_graft.engine.rules import Sampling
from vllm_graft.kernels.sampling import Draw
from vllm_graft.kernels.upload import download

Logprobs = dict[int, Logprob]
Sample = Callable[[torch.Tensor, list[Draw]], torch.Tensor]
_LARGEST = 1e30  # of a logit after the rules, so that it survives the least temperature


@dataclass
class Sampled:
    token: int | None = None  # None in the middle of a prompt
    logprobs: Logprobs | None = None
    prompt_logprobs: list[Logprobs] = field(default_factory=list)


class _Row(NamedTuple):
    number: int  # among the logits
    rule: Sampling
    ahead: int | None  # the drafts before it; None if its token is not wanted, as in the middle of a prompt

    @property
    def has_rules(self) -> bool:
        return self.ahead is not None and (self.rule.adjusts or self.rule.guide.constrains)

    @property
    def wants_logprobs(self) -> bool:
        return self.ahead is not None and self.rule.logprobs is not None


def accepts(draft: Any, drawn: Any) -> Any:
    """For numbers and for tensors."""
    return draft == drawn


class Drawing:
    """One step's sampling. Making it launches the draws, and `results` waits for them."""

    def __init__(self, output: Output, work: list[Work], rules: list[Sampling], sample: Sample) -> None:
        assert output.logits is not None
        self.logits, self.work, self.rules, self.sample = output.logits, work, rules, sample
        self.each, self.ends = 1 + work[0].drafts, list(itertools.accumulate(item.logits for item in work))
        self.rows: list[_Row] = []
        for item, rule, end in zip(work, rules, self.ends):
            ready = not rule.released and item.position + len(item.tokens) >= len(rule.sequence.tokens)
            self.rows += [_Row(end - self.each + ahead, rule, ahead if ready else None) for ahead in range(self.each)]
        tokens = self._draw(self.rows)
        self._drawn = torch.cat([tokens, output.tokens]) if self.each > 1 else tokens
        self._read: Callable[[], list[int]] = self._drawn.tolist

    @property
    def needs_logits_again(self) -> bool:
        return any(row.wants_logprobs or (row.ahead and row.has_rules) for row in self.rows)

    def outcome(self) -> Outcome:
        """For a decode without drafts, or of one sequence."""
        self._read = download(self._drawn)
        if self.each == 1:
            return Outcome(self._drawn, None)
        accepted = accepts(self._drawn[self.each + 1 :], self._drawn[: self.each - 1]).cumprod(0).sum(0, keepdim=True)
        return Outcome(self._drawn.index_select(0, accepted), accepted)

    def results(self) -> list[Iterator[Sampled]] | str:
        """Each sequence's new tokens. It must take one before it asks for the next. Text is why the step failed."""
        read, rows, each = self._read(), self.rows, self.each
        if -1 in read:
            return "the logits are not finite"
        results, sent = self._results(rows, read), read[len(rows) :]
        for item, rule, result, end in zip(self.work, self.rules, results[::each], self.ends):
            sequence = rule.sequence
            if sequence.wants_scores:  # row n of the prompt scores token n + 1
                first = max(item.position, sequence.scored or 0)
                targets = sequence.tokens[first + 1 : min(item.position + item.logits + 1, sequence.prompt_length)]
                scoring = self.logits[end - item.logits + first - item.position :][: len(targets)]
                result.prompt_logprobs = _logprobs(scoring, targets, [rule.params.prompt_logprobs] * len(targets))
        shares = (slice(first, first + each) for first in range(0, len(rows), each))
        return [self._verified(rows[own], results[own], sent[own][1:]) for own in shares]

    def _verified(self, rows: list[_Row], results: list[Sampled], drafts: list[int]) -> Iterator[Sampled]:
        """A rule can depend on the tokens just accepted, so a row that has any is drawn anew when its turn comes."""
        yield (result := results[0])
        for row, draft, drawn_already in zip(rows[1:], drafts, results[1:]):
            if not accepts(draft, result.token):
                return
            yield (result := self._draw_again(row) if row.has_rules else drawn_already)

    def _draw_again(self, row: _Row) -> Sampled:
        rows = [row._replace(ahead=0)]
        return self._results(rows, self._draw(rows).tolist())[0]

    def _draw(self, rows: list[_Row]) -> torch.Tensor:
        """The token is -1 for bad logits."""
        own = _picked(self.logits, rows)
        if rules := [(number, row.rule) for number, row in enumerate(rows) if row.ahead == 0 and row.has_rules]:
            own = _ruled(own, rules)
        return self.sample(own, [Draw() if ahead is None else rule.draw(ahead) for _, rule, ahead in rows])

    def _results(self, rows: list[_Row], tokens: list[int]) -> list[Sampled]:
        """Logprobs are the model's own, before any rule."""
        results = [Sampled(None if row.ahead is None else token) for row, token in zip(rows, tokens)]
        if wanted := [n for n, row in enumerate(rows) if row.wants_logprobs]:
            some, counts = _picked(self.logits, [rows[n] for n in wanted]), [rows[n].rule.logprobs or 0 for n in wanted]
            for n, logprobs in zip(wanted, _logprobs(some, [tokens[n] for n in wanted], counts)):
                results[n].logprobs = logprobs
        return results


def _ruled(logits: torch.Tensor, rules: list[tuple[int, Sampling]]) -> torch.Tensor:
    """A copy, with each rule applied to its row. No rule makes a row bad, or hides that it is."""
    own = logits.to(torch.float32, copy=True)
    zero_or_nan = own.amax(-1, keepdim=True).mul_(0)
    for number, rule in rules:
        if rule.adjusts:
            rule.adjust(own[number])
        if rule.guide.constrains:
            rule.guide.constrain(own[number])
    return own.nan_to_num_(-_LARGEST).clamp_(-_LARGEST, _LARGEST).add_(zero_or_nan)


def _picked(logits: torch.Tensor, rows: list[_Row]) -> torch.Tensor:
    first, last = rows[0].number, rows[-1].number
    if last - first + 1 == len(rows):
        return logits[first : last + 1]
    return logits[torch.tensor([row.number for row in rows]).to(logits.device, non_blocking=True)]


def rehearse(sample: Sample, logits: torch.Tensor, rows: int) -> None:
    """Takes as much memory as a `Drawing` can for these logits, and runs the same kernels."""
    for own in (logits[:rows], _ruled(logits[:rows], [])):
        sample(own, [Draw(1.0, top_p=0.5, min_p=0.1)] * rows)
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
