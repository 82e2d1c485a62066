"""Patch, check, diff and revert for one package folder: `vllm`, or its Ascend plugin."""

import ast
import difflib
import email
import fcntl
import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vllm_graft.errors import GraftError
from vllm_graft.patching.record import Entry, Record, digest, read
from vllm_graft.patching.series import ASCEND, PLUGIN, Series, load_series, release_of, render


def package_of(tree: Path) -> str:
    return PLUGIN if tree.resolve().name == PLUGIN else "vllm"


def installed(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None  # a bare folder of that name has no origin


def with_plugin(tree: Path, required: bool = True) -> list[Path]:
    """An installed vLLM, and the installed plugin if the series patches that too."""
    if release_of(version_of(tree)) != ASCEND["vllm"]:
        return [tree]
    plugin = installed(PLUGIN)
    if required and not plugin:
        raise GraftError(f"the patches for vLLM {ASCEND['vllm']} need vllm-ascend {ASCEND[PLUGIN]}, which is missing")
    return [tree, plugin] if plugin else [tree]


def version_of(tree: Path) -> str:
    """Reads the version where a wheel, a vendor or a source release puts it, without importing anything."""
    if package_of(tree) == "vllm" and not (tree / "version.py").is_file():
        raise GraftError(f"{tree} is not a vllm package folder: it has no version.py")
    for name in ("version.py", "_version.py"):
        for node in ast.parse(read(tree / name) or b"").body:
            match node:
                case ast.Assign(targets=targets, value=ast.Constant(value=str(version))):
                    if "__version__" in map(ast.unparse, targets):
                        return version
    if metadata := read(tree.parent / "PKG-INFO"):
        return email.message_from_bytes(metadata)["Version"]
    raise GraftError(f"cannot tell which version {tree} is")


def is_recorded(tree: Path) -> bool:
    """Whether some series, perhaps an older one, has been applied."""
    return bool(Record(tree.resolve()).entries)


def patch(tree: Path, series: Series | None = None) -> list[str]:
    """Brings the tree to its originals plus the series, and returns the files that changed."""
    with _Locked.open(tree) as locked:
        return locked.become(locked.render(series))


def revert(tree: Path) -> list[str]:
    with _Locked.open(tree) as locked:
        return locked.become({})


def check(tree: Path, series: Series | None = None) -> list[str]:
    """The files that `patch` would change."""
    with _Locked.open(tree) as locked:
        return list(locked.changes(locked.render(series)))


def diff(tree: Path) -> str:
    """What the series changes, as a unified diff against the originals."""
    with _Locked.open(tree) as locked:
        lines: list[bytes] = []
        for file, after in locked.render(None).items():
            before = locked.original(file) or b""
            old, new = (f"{side}/{package_of(tree)}/{file}".encode() for side in "ab")
            lines += difflib.diff_bytes(difflib.unified_diff, before.splitlines(True), after.splitlines(True), old, new)
    marked = (line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)
    return b"".join(marked).decode(errors="replace")


class _Locked:
    """A tree that no other run can touch, and in which each recorded file is the original or ours."""

    def __init__(self, tree: Path) -> None:
        self.tree = tree
        self.record = Record(tree)
        foreign = [file for file, entry in self.record.entries.items() if not self._is_known(file, entry)]
        if foreign:
            raise GraftError(
                f"changed by someone else since {tree} was patched: {', '.join(foreign)}. "
                f"Undo that change, or reinstall vLLM and delete {self.record.folder}"
            )

    @classmethod
    @contextmanager
    def open(cls, tree: Path) -> Iterator["_Locked"]:
        if not tree.is_dir():
            raise GraftError(f"{tree} is not a folder")
        descriptor = os.open(tree, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield cls(tree.resolve())
        finally:
            os.close(descriptor)

    def _is_known(self, file: str, entry: Entry) -> bool:
        data = read(self.tree / file)
        return (None if data is None else digest(data)) in (entry.original, *entry.written)

    def original(self, file: str) -> bytes | None:
        return self.record.original(file) if file in self.record.entries else read(self.tree / file)

    def render(self, series: Series | None) -> dict[str, bytes]:
        if series is None:
            series = load_series(version_of(self.tree), package_of(self.tree))
        return render(series, self.original)

    def changes(self, patched: dict[str, bytes]) -> dict[str, bytes | None]:
        wanted = {file: self.original(file) for file in self.record.entries} | patched
        return {file: data for file, data in sorted(wanted.items()) if data != read(self.tree / file)}

    def become(self, patched: dict[str, bytes]) -> list[str]:
        """The record accepts old and new content before any file changes, so a kill leaves a state that it knows."""
        changes = self.changes(patched)
        during, after = dict(self.record.entries), {}
        for file, data in patched.items():
            entry = during.get(file) or Entry(self.record.keep_original(self.original(file)), [])
            during[file] = Entry(entry.original, sorted({*entry.written, digest(data)}))
            after[file] = Entry(entry.original, [digest(data)])
        self.record.save(during)
        for file, content in changes.items():
            self.record.write(self.tree / file, content)
        self.record.save(after)
        return list(changes)
