"""Steers one sequence's output: follows its thinking, keeps that within a budget, and holds the answer to a grammar."""

import functools
import json
from dataclasses import dataclass
from typing import Any

import llguidance
import llguidance.hf
import numpy as np
import torch
from llguidance.gbnf_to_lark import any_to_lark

from vllm_graft.parsers import grammars, reasoning, xml_calls

MOST_GRAMMAR_BYTES = 2 << 20
# Otherwise fixed text that spells a special token is forced as that token, which the grammar then rejects.
_NO_FORCING = '%llguidance {"no_forcing": true}\n'


@dataclass(frozen=True)
class Extras:
    """What a request needs beyond vLLM's `SamplingParams`, in whose field `graft` it travels."""

    grammar: str | None = None
    thinking: bool | None = None  # whether the prompt has opened a block; None if replies are not split at all
    calls_end_thinking: bool = False
    thinking_budget: int | None = None
    keep: int | None = None  # return only this many choices, the likeliest
    salt: str = ""


def extras_of(params: Any) -> Extras:
    return params.graft or Extras()


def grammar_of(guided: Any) -> str | None:
    """From vLLM's `GuidedDecodingParams`."""
    if guided.json is not None:
        return grammars.whole(
            grammars.json_rule(json.loads(guided.json) if isinstance(guided.json, str) else guided.json)
        )
    if guided.json_object:
        return grammars.whole(grammars.json_rule({"type": "object"}))
    if guided.regex is not None:
        return grammars.whole(grammars.regex_rule(guided.regex))
    if guided.choice is not None:
        return grammars.whole(grammars.choice_rule(guided.choice))
    try:
        return guided.grammar and any_to_lark(guided.grammar)
    except Exception as error:  # its parser has no exception type of its own
        raise ValueError(f"guided_grammar is neither Lark nor GBNF: {error}") from None


class Vocabulary:
    """A tokenizer as the guides need it."""

    def __init__(self, tokenizer: Any, width: int) -> None:
        self.tokenizer, self.width = tokenizer, width

    @functools.cached_property
    def for_grammars(self) -> llguidance.LLTokenizer:
        """Takes about a second for 250,000 tokens."""
        return llguidance.hf.from_tokenizer(self.tokenizer, n_vocab=max(self.width, len(self.tokenizer)))

    def compile(self, grammar: str) -> llguidance.LLMatcher:
        if len(grammar) > MOST_GRAMMAR_BYTES:
            raise ValueError(f"the output format is larger than {MOST_GRAMMAR_BYTES} bytes")
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self.for_grammars, _NO_FORCING + grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            raise ValueError(f"the output format cannot be enforced: {matcher.get_error().splitlines()[0][:300]}")
        return matcher

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)


class Guide:
    def __init__(
        self, extras: Extras, vocabulary: Vocabulary, matcher: llguidance.LLMatcher | None, ends: set[int]
    ) -> None:
        self.vocabulary, self.budget = vocabulary, extras.thinking_budget
        self.matcher = matcher and matcher.deep_copy()
        # A grammar leaves no room to open a block that the prompt has not opened.
        splits = extras.thinking is not None and (extras.thinking or not matcher)
        self._thinking = reasoning.Thinking(bool(extras.thinking), extras.calls_end_thinking) if splits else None
        self.thinking_tokens = 0
        self._forced: list[int] = []
        if matcher and splits:  # the thinking must be closed, or there would be no answer to constrain
            call = vocabulary.encode(xml_calls.OPEN)
            self._barred = [
                token for token in [*ends, *(call if len(call) == 1 else [])] if 0 <= token < vocabulary.width
            ]

    @property
    def thinking(self) -> bool:
        return bool(self._thinking and self._thinking.active)

    @property
    def constrains(self) -> bool:
        return bool(self.matcher or self._forced)

    def constrain(self, logits: torch.Tensor) -> None:
        if self._forced:
            logits.fill_(-torch.inf)[self._forced[0]].fill_(0)
        elif self.thinking:
            logits.index_fill_(0, torch.tensor(self._barred).to(logits.device, non_blocking=True), -torch.inf)
        elif self.matcher:
            allowed = np.unpackbits(np.frombuffer(self.matcher.compute_bitmask(), dtype=np.uint8), bitorder="little")
            self._check()
            logits.masked_fill_(
                torch.from_numpy(allowed[: len(logits)] == 0).to(logits.device, non_blocking=True), -torch.inf
            )

    def advance(self, token: int, text: str) -> int:
        """Returns how much of the token's text is thinking, to which stop strings do not apply."""
        was_thinking = self.thinking
        if self._forced:
            self._forced.pop(0)
        elif self.matcher and not was_thinking:
            self.matcher.consume_token(token)
            self._check()
        if not self._thinking or self._thinking.active is False:
            return 0

        _, answer = self._thinking.split(text)
        if not (was_thinking or self.thinking):
            return 0
        self.thinking_tokens += 1
        if not self.thinking:
            self._forced = self.vocabulary.encode("\n\n") if self.matcher else []  # as the model is used to
        elif self.budget is not None and self.thinking_tokens >= self.budget and not self._forced:
            self._forced = self.vocabulary.encode(reasoning.CLOSE)
        return max(0, len(text) - len(answer))

    def _check(self) -> None:
        if self.matcher and self.matcher.is_error():
            raise RuntimeError("the output format became too costly to enforce")
