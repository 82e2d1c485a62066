"""Tokenizes prompts. A conversation's earlier turns come from a cache, so the work follows the new text."""

import hashlib
import itertools
import re
import threading
from array import array
from collections import OrderedDict
from typing import Any

from vllm_graft.api.errors import ApiError
from vllm_graft.engine.admission import checked_prompt

# Text is tokenized in separate pieces on either side of this. No request can hold it: it is half a character.
SEAM = "\ud800"
_CACHED_TOKENS = 4 << 20  # several times what a KV cache holds, in 16 MiB
_MOST_CHARACTERS_A_TOKEN = 32  # on average over a whole context


class Tokens:
    def __init__(self, tokenizer: Any, context: int, width: int) -> None:
        self.tokenizer, self.context, self.width = tokenizer, context, width
        special = [
            token for token in tokenizer.added_tokens_decoder.values() if token.special and len(token.content) > 1
        ]
        by_length = sorted((token.content for token in special), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, by_length)) or "(?!)")
        # A tokenizer splits at these anyway, so a cut in front of one changes no token.
        plain = [token.content for token in special if not (token.lstrip or token.normalized or token.single_word)]
        turn_mark = next((mark for mark in ("<|im_start|>", tokenizer.eos_token) if mark in plain), None)
        self._cuts = re.compile(f"{SEAM}|(?={re.escape(turn_mark)})" if turn_mark else SEAM)
        self._cache: OrderedDict[bytes, array[int]] = OrderedDict()
        self._cached_tokens, self._lock = 0, threading.Lock()

    def as_text(self, value: Any) -> Any:
        """Breaks up each special token that a user typed, at any depth, lest it pose as a turn or an image."""
        if isinstance(value, str):
            return self._special.sub(lambda found: found[0][0] + SEAM + found[0][1:], value)
        if isinstance(value, dict):
            return {self.as_text(key): self.as_text(item) for key, item in value.items()}
        return [self.as_text(item) for item in value] if isinstance(value, list) else value

    def of_conversation(self, text: str, salt: str) -> list[int]:
        self._check_characters(text)
        pieces = [piece for piece in self._cuts.split(text) if piece]
        keys = [hashlib.sha256(f"{len(salt)} {salt}{piece}".encode()).digest() for piece in pieces]
        with self._lock:
            known = {key: self._cache[key] for key in keys if key in self._cache}
        if new := {key: piece for key, piece in zip(keys, pieces) if key not in known}:
            encoded = self.tokenizer(list(new.values()), add_special_tokens=False, verbose=False)["input_ids"]
            known |= {key: array("i", ids) for key, ids in zip(new, encoded)}
        self._remember(known)
        return list(itertools.chain.from_iterable(known[key] for key in keys))

    def of_prompt(self, prompt: str | list[int], add_special_tokens: bool = True) -> list[int]:
        if isinstance(prompt, list):
            return prompt
        self._check_characters(prompt)
        return self.tokenizer([prompt], add_special_tokens=add_special_tokens, verbose=False)["input_ids"][0]

    def checked(self, tokens: list[int], room: int = 1) -> "array[int]":
        """`room` is how many tokens must still fit behind the prompt. An array reaches the engine sooner."""
        if len(tokens) + room > self.context:
            raise self._too_long(f"{len(tokens)} tokens")
        return checked_prompt(tokens, self.width)

    def _check_characters(self, text: str) -> None:
        if len(text) > _MOST_CHARACTERS_A_TOKEN * self.context:
            raise self._too_long(f"{len(text)} characters")

    def _too_long(self, size: str) -> ApiError:
        message = f"This model's maximum context length is {self.context} tokens. However, the prompt has {size}."
        return ApiError(message, code="context_length_exceeded")

    def _remember(self, used: dict[bytes, "array[int]"]) -> None:
        with self._lock:
            for key, ids in used.items():
                self._cached_tokens += 0 if key in self._cache else len(ids) + 64  # an entry's own bytes, in tokens
                self._cache[key] = ids
                self._cache.move_to_end(key)
            while self._cached_tokens > _CACHED_TOKENS:
                self._cached_tokens -= len(self._cache.popitem(last=False)[1]) + 64
