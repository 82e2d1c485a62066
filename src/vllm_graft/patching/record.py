"""The record beside a patched tree: the originals, and what we may have written over them.

Format 1 is a folder `<tree>.graft` with `originals/<sha256>` and `record.json`:

    {"format": 1, "files": {"<path in the tree>": {"original": "<sha256>" or null, "written": ["<sha256>", ...]}}}

`written` has several hashes only while an upgrade is under way.
"""

import hashlib
import json
import os
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from vllm_graft.errors import GraftError

FORMAT = 1


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def read(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


@dataclass(frozen=True)
class Entry:
    original: str | None  # None for a file that we added
    written: list[str]


class Record:
    def __init__(self, tree: Path) -> None:
        self.folder = tree.with_name(tree.name + ".graft")
        self._index = self.folder / "record.json"
        self._originals = self.folder / "originals"
        self.entries = self._load()

    def _load(self) -> dict[str, Entry]:
        if not self._index.exists():
            return {}
        try:
            stored = json.loads(self._index.read_bytes())
            if stored["format"] != FORMAT:
                raise GraftError(f"{self._index} has format {stored['format']}; it needs a newer vllm-graft")
            return {file: Entry(**entry) for file, entry in stored["files"].items()}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise GraftError(f"{self._index} is damaged ({error!r}); reinstall vLLM and delete it") from error

    def original(self, file: str) -> bytes | None:
        name = self.entries[file].original
        if name is None:
            return None
        data = read(self._originals / name)
        if data is None or digest(data) != name:
            raise GraftError(f"the saved original of {file} is damaged; reinstall vLLM and delete {self.folder}")
        return data

    def keep_original(self, data: bytes | None) -> str | None:
        if data is None:
            return None
        self.write(self._originals / digest(data), data)
        return digest(data)

    def save(self, entries: dict[str, Entry]) -> None:
        """Replaces the index, then drops what it no longer names. With no entries, removes the record."""
        self.entries = entries
        if not entries:
            self._index.unlink(missing_ok=True)
            if self.folder.exists():
                shutil.rmtree(self.folder)
            return
        stored = {"format": FORMAT, "files": {file: asdict(entry) for file, entry in sorted(entries.items())}}
        self.write(self._index, json.dumps(stored, indent=1).encode() + b"\n")
        needed = {entry.original for entry in entries.values()}
        for path in [*self._originals.glob("*"), *self.folder.glob("scratch")]:
            if path.name not in needed:
                path.unlink()

    def write(self, path: Path, data: bytes | None) -> None:
        """Gives a file its new content, or removes it, in one step. The scratch file stays out of the tree."""
        if read(path) == data:
            return
        if data is None:
            path.unlink()
            return
        self._originals.mkdir(parents=True, exist_ok=True)
        scratch = self.folder / "scratch"
        scratch.unlink(missing_ok=True)
        with scratch.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, scratch)
        scratch.replace(path)
