"""What a reply is made of."""

from typing import NamedTuple, Protocol


class Reasoning(NamedTuple):
    text: str


class Content(NamedTuple):
    text: str


class Call(NamedTuple):
    name: str


class Arguments(NamedTuple):
    """More of the JSON arguments of the latest call."""

    text: str


Event = Reasoning | Content | Call | Arguments


class Parser(Protocol):
    def feed(self, text: str) -> list[Event]: ...

    def finish(self, complete: bool) -> list[Event]:
        """`complete` is false if the text was cut short, and then a call in progress must not look whole."""


class Plain:
    def feed(self, text: str) -> list[Event]:
        return [Content(text)] if text else []

    def finish(self, complete: bool) -> list[Event]:
        return []
