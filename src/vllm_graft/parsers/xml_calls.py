"""Tool calls as Qwen3-Coder and Qwen3.5 write them, each tag on a line of its own:

<tool_call> <function=NAME> <parameter=KEY> VALUE </parameter> ... </function> </tool_call>
"""

import json
from collections.abc import Callable
from typing import Any

from vllm_graft.parsers.events import Arguments, Call, Content, Event
from vllm_graft.parsers.scanner import Marks, Scanner
from vllm_graft.parsers.values import as_json, properties_of, types_of

OPEN, CLOSE = "<tool_call>", "</tool_call>"
OPENERS = [f"{OPEN}\n<function=", f"{OPEN}<function="]
_PARAMETER, _END_FUNCTION = "<parameter=", "</function>"

_START = Marks(newlines + opener for newlines in ("\n\n", "\n", "") for opener in OPENERS)
_NAME_END = Marks(">")
_NEXT = Marks([_PARAMETER, _END_FUNCTION, CLOSE])
_AFTER_FUNCTION = Marks([CLOSE, "<function="])
# A value may itself mention </parameter>, so that ends it only with the next tag behind it.
_VALUE_END = Marks(
    [
        f"{a}</parameter>{b}{tag}"
        for a in ("\n", "")
        for b in ("\n\n", "\n", "")
        for tag in (_PARAMETER, _END_FUNCTION, CLOSE)
    ]
    + [f"\n{_END_FUNCTION}\n{CLOSE}"]
)


class XmlCalls:
    """A state is a method that reads on, and returns whether it is worth calling the next."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        """`parameters` has each tool's schema, by the tool's name."""
        self._parameters, self._scanner = parameters, Scanner()
        self._state: Callable[[], bool] = self._text
        self._events: list[Event] = []
        self._pending: list[str] = []  # a name or a value that is of no use until it is whole
        self._schema: Any = None
        self._types: set[str] = set()
        self._after_call = self._in_call = False
        self._separator = ""

    def feed(self, text: str) -> list[Event]:
        self._scanner.add(text)
        while self._state():
            pass
        events, self._events = self._events, []
        return events

    def finish(self, complete: bool) -> list[Event]:
        rest = self._scanner.rest()
        if self._state == self._text:
            self._content(rest)
        elif self._state == self._name:
            self._content(OPENERS[0] + "".join(self._pending))
        elif complete and self._in_call:
            if self._state in (self._value_start, self._value):
                self._add_to_value(rest.partition("</parameter>")[0].partition(_END_FUNCTION)[0].removesuffix("\n"))
                self._end_value()
            self._follow(CLOSE)
        return self._events

    def _content(self, text: str) -> None:
        if text := text.lstrip() if self._after_call else text:
            self._events.append(Content(text))
            self._after_call = False

    def _text(self) -> bool:
        text, mark = self._scanner.until(_START)
        self._content(text)
        self._state = self._name if mark else self._text
        return bool(mark)

    def _word(self) -> str | None:
        text, mark = self._scanner.until(_NAME_END)
        self._pending.append(text)
        if not mark:
            return None
        word, self._pending = "".join(self._pending).strip(), []
        return word

    def _name(self) -> bool:
        if (name := self._word()) is not None:
            self._events += [Call(name), Arguments("{")]
            self._schema = self._parameters.get(name)
            self._separator = ""
            self._in_call = True
            self._state = self._between
        return name is not None

    def _between(self) -> bool:
        return self._follow(self._scanner.until(_NEXT)[1])

    def _follow(self, mark: str | None) -> bool:
        if mark and mark.endswith(_PARAMETER):
            self._state = self._key
        elif mark:
            self._events.append(Arguments("}"))
            self._in_call, self._after_call = False, True
            self._state = self._text if mark.endswith(CLOSE) else self._after_function
        return bool(mark)

    def _after_function(self) -> bool:
        if mark := self._scanner.until(_AFTER_FUNCTION)[1]:
            self._state = self._text if mark == CLOSE else self._name
        return bool(mark)

    def _key(self) -> bool:
        if (key := self._word()) is not None:
            known = properties_of(self._schema)
            self._types = types_of(known[key], self._schema) if key in known else set()
            quote = '"' if self._types == {"string"} else ""
            self._events.append(Arguments(f"{self._separator}{json.dumps(key, ensure_ascii=False)}: {quote}"))
            self._separator, self._state = ", ", self._value_start
        return key is not None

    def _value_start(self) -> bool:
        if self._scanner.skip("\n") is not None:
            self._state = self._value
        return self._state == self._value

    def _value(self) -> bool:
        text, mark = self._scanner.until(_VALUE_END)
        self._add_to_value(text)
        if mark:
            self._end_value()
        return self._follow(mark)

    def _add_to_value(self, text: str) -> None:
        if self._types != {"string"}:
            self._pending.append(text)
        elif text:  # a string streams as it comes
            self._events.append(Arguments(json.dumps(text, ensure_ascii=False)[1:-1]))

    def _end_value(self) -> None:
        self._events.append(
            Arguments('"' if self._types == {"string"} else as_json("".join(self._pending), self._types))
        )
        self._pending = []
