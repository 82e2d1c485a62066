"""Separates thinking from the answer."""

from vllm_graft.parsers.events import Event, Parser, Reasoning
from vllm_graft.parsers.scanner import Marks, Scanner
from vllm_graft.parsers.xml_calls import OPENERS

OPEN, CLOSE = "<think>", "</think>"
_ENDS = {False: Marks(["\n" + CLOSE, CLOSE]), True: Marks(["\n" + CLOSE, CLOSE, *OPENERS])}


class Thinking:
    """Splits each piece of text into its thinking and its answer.

    `opened` says whether the prompt has opened a block; if it has not, the reply may. With `calls`, a tool call ends
    the thinking too, since models forget to close it. Newlines next to the tags belong to neither part.
    """

    def __init__(self, opened: bool, calls: bool) -> None:
        self.active: bool | None = opened or None  # None until the reply shows whether it opens a block
        self._ends, self._scanner, self._after_tag = _ENDS[calls], Scanner(), False

    def split(self, text: str) -> tuple[str, str]:
        if self.active is False:
            return "", self._trimmed(text)
        self._scanner.add(text)
        if self.active is None:
            self.active = self._scanner.skip(OPEN)
            self._after_tag = bool(self.active)
            if not self.active:
                return "", "" if self.active is None else self._scanner.rest()
        thought, end = self._scanner.until(self._ends)
        thought = self._trimmed(thought)
        if end is None:
            return thought, ""
        self.active, self._after_tag = False, True
        return thought, self._trimmed(("" if end.endswith(CLOSE) else end) + self._scanner.rest())

    def flush(self) -> tuple[str, str]:
        rest = self._trimmed(self._scanner.rest())
        return (rest, "") if self.active else ("", rest)

    def _trimmed(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        return text


class WithReasoning:
    """Passes the answer on to another parser."""

    def __init__(self, thinking: Thinking, answer: Parser) -> None:
        self.thinking, self.answer = thinking, answer

    def feed(self, text: str) -> list[Event]:
        return self._events(*self.thinking.split(text))

    def finish(self, complete: bool) -> list[Event]:
        return self._events(*self.thinking.flush()) + self.answer.finish(complete)

    def _events(self, thought: str, answer: str) -> list[Event]:
        return [*([Reasoning(thought)] if thought else []), *self.answer.feed(answer)]
