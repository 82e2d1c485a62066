"""Finds marks in text that arrives in pieces."""

import re
from collections.abc import Iterable


class Marks:
    """None of them may be the beginning of another."""

    def __init__(self, marks: Iterable[str]) -> None:
        marks = list(marks)
        self.pattern = re.compile("|".join(map(re.escape, marks)))
        self.beginnings = {mark[:length] for mark in marks for length in range(1, len(mark))}
        self.longest = max(map(len, marks))


class Scanner:
    def __init__(self) -> None:
        self._text, self._at = "", 0

    def add(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def until(self, marks: Marks) -> tuple[str, str | None]:
        """The text before the next mark, and that mark. Without one, all the text that cannot be the start of one."""
        text, start = self._text, self._at
        if found := marks.pattern.search(text, start):
            self._at = found.end()
            return text[start : found.start()], found[0]
        undecided = (
            at for at in range(max(start, len(text) - marks.longest), len(text)) if text[at:] in marks.beginnings
        )
        self._at = next(undecided, len(text))
        return text[start : self._at], None

    def skip(self, mark: str) -> bool | None:
        """Passes over `mark` if it comes next. None while that cannot be told."""
        coming = self._text[self._at : self._at + len(mark)]
        if coming == mark:
            self._at += len(mark)
        return None if coming != mark and mark.startswith(coming) else coming == mark

    def rest(self) -> str:
        rest, self._text, self._at = self._text[self._at :], "", 0
        return rest
