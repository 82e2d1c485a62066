"""A series of patches, and the files that it makes of a tree's originals."""

import itertools
import runpy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from vllm_graft.errors import GraftError
from vllm_graft.patching.edits import Edit, Provide
from vllm_graft.patching.source import Source, Splice, TargetError
from vllm_graft.paths import PATCHES

Series = Mapping[str, Sequence[Edit]]

PLUGIN = "vllm_ascend"
ASCEND = {"vllm": "0.12.0", PLUGIN: "0.12.0rc1"}  # the trees that one series patches together

# For each package: its name in messages, the list that holds its edits in a patch, and each version's folder.
_PACKAGES = {
    "vllm": ("vLLM", "EDITS", {"0.6.3": "v0_6_3", ASCEND["vllm"]: "ascend"}),
    PLUGIN: ("vllm-ascend", "PLUGIN_EDITS", {ASCEND[PLUGIN]: "ascend"}),
}


def release_of(version: str) -> str:
    """Without a vendor's `+suffix`."""
    return version.partition("+")[0]


def load_series(version: str, package: str = "vllm") -> Series:
    """The patches for a version of a package, by name."""
    project, variable, folders = _PACKAGES[package]
    if (folder := folders.get(release_of(version))) is None:
        raise GraftError(f"there are no patches for {project} {version}; supported: {', '.join(folders)}")
    patches = {path.stem: runpy.run_path(str(path)) for path in sorted((PATCHES / folder).glob("*.py"))}
    return {name: patch[variable] for name, patch in patches.items() if variable in patch}


def render(series: Series, original: Callable[[str], bytes | None]) -> dict[str, bytes]:
    """Every file that the series changes. Each edit sees only originals, so no patch depends on another."""
    by_file: dict[str, list[tuple[str, Edit]]] = defaultdict(list)
    for name, edits in series.items():
        for edit in edits:
            by_file[edit.file].append((name, edit))

    files = {}
    for file, named_edits in sorted(by_file.items()):
        before = original(file)
        after = _render_file(file, before, named_edits)
        if after != before:
            files[file] = after
    return files


def _render_file(file: str, data: bytes | None, edits: list[tuple[str, Edit]]) -> bytes:
    splices: list[tuple[Splice, str]] = []
    source = None
    for name, edit in edits:
        try:
            source = source or Source(data or b"")
            if isinstance(edit, Provide):
                splices += [(Splice(0, 0, edit.code), name)] if data is None else []
            elif data is None:
                raise TargetError("the file does not exist")
            else:
                splices += [(splice, name) for splice in edit.splices(source)]
        except (TargetError, SyntaxError, ValueError) as error:
            raise GraftError(f"patch {name} does not fit {file}: {error}") from error
    if not splices and data is not None:
        return data

    splices.sort(key=lambda pair: (pair[0].start, pair[0].stop))
    for (first, first_name), (second, second_name) in itertools.pairwise(splices):
        if second.start < first.stop:
            raise GraftError(f"patches {first_name} and {second_name} both change line {second.start + 1} of {file}")

    assert source is not None
    result = source.spliced([splice for splice, _ in splices])
    try:
        compile(result, file, "exec", dont_inherit=True)
    except SyntaxError as error:
        names = ", ".join(dict.fromkeys(name for name, _ in edits))
        raise GraftError(f"{file} does not compile after {names}: {error}") from error
    return result
