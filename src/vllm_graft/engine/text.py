"""Turns tokens into text one at a time, at a cost that does not grow with the sequence."""

from typing import Any

from vllm.transformers_utils.detokenizer import convert_prompt_ids_to_tokens, detokenize_incrementally


class Decoder:
    def __init__(self, tokenizer: Any, params: Any, preceding: list[int]) -> None:
        self.tokenizer = tokenizer
        self.options = params.skip_special_tokens, params.spaces_between_special_tokens
        self.window, self.start, self.read = convert_prompt_ids_to_tokens(tokenizer, preceding, self.options[0])

    def peek(self, token: int) -> str:
        return self._step(token)[1]

    def push(self, token: int) -> str:
        """The text that this token completes: none in the middle of a character."""
        pieces, text, start, read = self._step(token)
        self.window, self.start, self.read = (self.window + pieces)[start:], 0, read - start
        return text

    def _step(self, token: int) -> tuple[list[str], str, int, int]:
        return detokenize_incrementally(self.tokenizer, [token], self.window, self.start, self.read, *self.options)


class StoppedText:
    """Text that ends at the first stop string. What might be the start of one is held back."""

    def __init__(self, stops: list[str], include_stop: bool) -> None:
        self.stops, self.include_stop = stops, include_stop
        self._longest = max(map(len, stops), default=1) - 1
        self._tail = ""  # the last `_longest` characters
        self._held = 0  # how many of them have not been given out

    def push(self, text: str, may_stop: bool = True) -> tuple[str, str | None]:
        """The text that is now certain, and the stop string if one has appeared."""
        joined, given = self._tail + text, len(self._tail) - self._held
        found = [(joined.find(stop, max(0, len(self._tail) - len(stop) + 1)), stop) for stop in self.stops if may_stop]
        if ends := [(at + len(stop), at, stop) for at, stop in found if at >= 0]:
            end, start, stop = min(ends)
            self._held = 0
            return joined[given : end if self.include_stop else start], stop
        self._tail = joined[max(0, len(joined) - self._longest) :]
        self._held = 0 if self.include_stop else len(self._tail)
        return joined[given : len(joined) - self._held], None

    def flush(self) -> str:
        held, self._held = self._tail[len(self._tail) - self._held :], 0
        return held
