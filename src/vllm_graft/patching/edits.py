"""The edits that a patch is made of.

`file` is relative to the package. `scope` is the dotted name of a class or function, or empty for the module.
An opening is the first words of a statement as `ast.unparse` writes them.
"""

import ast
from dataclasses import dataclass

from vllm_graft.patching.source import Source, Splice, TargetError


@dataclass(frozen=True)
class Around:
    """Hands every call of a function to `target`, a `module:function` that gets the original as first argument."""

    file: str
    scope: str
    target: str

    def splices(self, source: Source) -> list[Splice]:
        function = source.scope(self.scope)
        if not isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            raise TargetError(f"`{self.scope}` is not a function")
        indent, first, header = source.indent(function), source.span(function)[0], function.lineno - 1
        return [
            Splice(first, first, "import vllm_graft.hooks", indent),
            Splice(header, header, f'@vllm_graft.hooks.around("{self.target}")', indent),
        ]


@dataclass(frozen=True)
class Replace:
    """Puts `code` in place of a statement."""

    file: str
    scope: str
    opening: str
    code: str

    def splices(self, source: Source) -> list[Splice]:
        node = source.statement(self.scope, self.opening)
        return [Splice(*source.span(node), self.code, source.indent(node))]


class Before(Replace):
    """Puts `code` in front of a statement."""

    def splices(self, source: Source) -> list[Splice]:
        return [Splice(s.start, s.start, s.code, s.indent) for s in super().splices(source)]


@dataclass(frozen=True)
class Append:
    """Puts `code` at the end of a scope."""

    file: str
    scope: str
    code: str

    def splices(self, source: Source) -> list[Splice]:
        last = source.scope(self.scope).body[-1]
        _, end = source.span(last)
        return [Splice(end, end, self.code, source.indent(last))]


@dataclass(frozen=True)
class Cut:
    """Removes whatever lies between two statements, for code that some vendors have already removed."""

    file: str
    scope: str
    after: str
    before: str

    def splices(self, source: Source) -> list[Splice]:
        _, start = source.span(source.statement(self.scope, self.after))
        stop, _ = source.span(source.statement(self.scope, self.before))
        if stop < start:
            raise TargetError(f"`{self.before}` does not follow `{self.after}`")
        return [Splice(start, stop, "")]


@dataclass(frozen=True)
class Overridable:
    """Lets a subclass stand in for globals that one method uses, with attributes of the same names."""

    file: str
    scope: str
    names: str  # separated by spaces

    def splices(self, source: Source) -> list[Splice]:
        splices = []
        for name in self.names.split():
            node = source.first_use(self.scope, name)
            start, _ = source.span(node)
            code = f'{name} = getattr(self, "{name}", globals()["{name}"])'
            splices.append(Splice(start, start, code, source.indent(node)))
        return splices


@dataclass(frozen=True)
class Provide:
    """Adds a file, unless the tree has its own."""

    file: str
    code: str


Edit = Around | Replace | Append | Cut | Overridable | Provide
