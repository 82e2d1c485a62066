"""A Python file whose statements can be found by name and rewritten by line."""

import ast
import copy
import io
import textwrap
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class TargetError(Exception):
    """An edit's target is missing or ambiguous."""


@dataclass(frozen=True)
class Splice:
    """Puts `code` in place of lines `start` to `stop`, counted from 0 with `stop` excluded."""

    start: int
    stop: int
    code: str
    indent: str = ""


class Source:
    def __init__(self, data: bytes) -> None:
        self.encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        self.lines = io.StringIO(data.decode(self.encoding), newline="").readlines()
        self.newline = "\r\n" if self.lines and self.lines[0].endswith("\r\n") else "\n"
        self.module = ast.parse(data)

    def scope(self, dotted_name: str) -> ast.Module | Definition:
        """The class or function of that name; the module for an empty name."""
        node: ast.Module | Definition = self.module
        for name in filter(None, dotted_name.split(".")):
            found = [s for s in _statements(node) if isinstance(s, Definition) and s.name == name]
            _expect_one(len(found), f"`{dotted_name}`")
            node = found[0]
        return node

    def statement(self, scope: str, opening: str) -> ast.stmt:
        """The one statement of `scope` that starts with `opening`, whatever its layout and comments."""
        found = [s for s in _statements(self.scope(scope)) if _words(s).startswith(opening)]
        _expect_one(len(found), f"`{opening}` in {f'`{scope}`' if scope else 'the module'}")
        return found[0]

    def first_use(self, scope: str, name: str) -> ast.stmt:
        """The first of the outermost statements of `scope` in which a variable occurs."""
        for statement in self.scope(scope).body:
            if any(isinstance(node, ast.Name) and node.id == name for node in ast.walk(statement)):
                return statement
        raise TargetError(f"`{scope}` does not use `{name}`")

    def span(self, node: ast.stmt) -> tuple[int, int]:
        """The lines of a statement with its decorators, which it must not share with other code."""
        assert node.end_lineno is not None
        before = self.lines[node.lineno - 1].encode()[: node.col_offset]
        after = self.lines[node.end_lineno - 1].encode()[node.end_col_offset :].strip()
        if before.strip() or (after and not after.startswith(b"#")):
            raise TargetError(f"`{_words(node)[:60]}` shares line {node.lineno} with other code")
        return min(n.lineno for n in [node, *getattr(node, "decorator_list", [])]) - 1, node.end_lineno

    def indent(self, node: ast.stmt) -> str:
        return self.lines[node.lineno - 1][: node.col_offset]

    def spliced(self, splices: list[Splice]) -> bytes:
        """The file after `splices`, which are in order and do not overlap."""
        lines = list(self.lines)
        if lines and not lines[-1].endswith(("\n", "\r")):
            lines[-1] += self.newline
        for splice in reversed(splices):
            code = textwrap.indent(textwrap.dedent(splice.code).strip("\n"), splice.indent)
            lines[splice.start : splice.stop] = [line + self.newline for line in code.splitlines()]
        return "".join(lines).encode(self.encoding)


def _statements(node: ast.AST) -> Iterator[ast.stmt]:
    """Every statement of a scope, inside `if` and `try` too, but not those of the scopes within it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        if not isinstance(child, Definition | ast.expr):
            yield from _statements(child)


def _words(node: ast.stmt) -> str:
    if isinstance(node, Definition):
        node = copy.copy(node)
        node.decorator_list, node.body = [], []
    return " ".join(ast.unparse(node).split())


def _expect_one(count: int, target: str) -> None:
    if count != 1:
        raise TargetError(f"found {target} {count} times" if count else f"cannot find {target}")
