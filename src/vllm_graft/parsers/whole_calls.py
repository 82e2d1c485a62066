"""Tool calls in a format that can be read only once the reply is whole."""

import json
from collections.abc import Callable

from vllm_graft.parsers.events import Arguments, Call, Content, Event

Extract = Callable[[str], tuple[str | None, list[tuple[str, str]]]]  # text to content, and names with arguments


class WholeCalls:
    def __init__(self, extract: Extract) -> None:
        self._extract = extract
        self._pieces: list[str] = []

    def feed(self, text: str) -> list[Event]:
        self._pieces.append(text)
        return []

    def finish(self, complete: bool) -> list[Event]:
        content, calls = self._extract("".join(self._pieces))
        events: list[Event] = [Content(content)] if content else []
        for name, arguments in calls:
            events += [Call(name), Arguments(arguments)]
        return events


def from_json_list(text: str) -> tuple[str | None, list[tuple[str, str]]]:
    """What `grammars.json_calls` makes a model write."""
    try:
        return None, [(call["name"], json.dumps(call["arguments"])) for call in json.loads(text)]
    except (ValueError, RecursionError):  # cut short
        return text, []
