"""Made-up code, instructions, tools and screenshots, each of an exact size."""

import base64
import functools
import io
import random
import string
from typing import Any

import PIL.Image
import PIL.ImageDraw

_WORDS = {
    "noun": "account batch buffer cache channel client column config cursor entry event field frame header index job "
    "key ledger limit message node offset order packet path queue record report route row schema session shard token",
    "verb": "build check close collect decode encode fetch flush load merge open parse read remove render resolve "
    "save scan send sort split update validate write",
    "kind": "active broken current empty expired final local missing nested pending remote shared stale unique",
    "type": "bool bytes dict float int list str",
    "error": "KeyError OSError RuntimeError TimeoutError TypeError ValueError",
    "number": "0 1 2 3 5 8 12 16 27 30 41 64 93 100 128 250 404 512 1024",
}
_CODE = [
    "def {verb}_{noun}({noun2}: {type}, {noun3}: {type2} = None) -> {type3}:\n"
    '    """Return the {kind} {noun} for this {noun2}."""\n'
    "    {noun} = {verb2}_{noun4}({noun2}, limit={number})\n    if {noun} is None:\n"
    '        raise {error}(f"cannot {verb} the {noun}: {{{noun2}}}")\n    return {noun}.{verb3}({noun3})\n\n',
    "def {verb}_{kind}_{noun}s(self):\n    {kind} = []\n    for {noun} in self.{noun2}.{noun}s:\n"
    "        if {noun}.{noun3} > {number} and not {noun}.is_{kind2}:\n            {kind}.append({noun}.{verb2}())\n"
    "    return sorted({kind}, key=lambda {noun}: {noun}.{noun4})\n\n",
    "try:\n    {noun} = await {noun2}.{verb}({noun3}, timeout={number})\nexcept {error} as error:\n"
    "    # A {kind} {noun3} must not stop the {noun2}.\n"
    '    logger.warning("could not {verb} %s: %s", {noun3}, error)\n\n',
    "def test_{verb}_{kind}_{noun}({noun2}):\n    {noun} = {noun2}.{verb}({noun3}={number})\n"
    "    assert len({noun}.{noun4}s) == {number2}\n\n",
    "export function {verb}({noun}, {noun2}) {{\n  const {noun3} = {noun}.filter((each) => each.{kind});\n"
    "  return {noun3}.length > {number} ? {noun2}.{verb2}({noun3}) : null;\n}}\n\n",
    "src/{noun}/{noun2}.py:{number}:    {noun3} = {verb}_{noun4}({noun2})\n"
    "src/{noun}/{noun3}.py:{number2}:from {noun}.{noun2} import {verb}_{noun4}\n",
    "FAILED tests/test_{noun}.py::test_{verb}_{noun2} - {error}: {kind} {noun3}\n"
    "{number} passed, 1 failed in {number2} seconds\n",
]
_PROSE = [
    "Before you {verb} a {noun}, {verb2} the {kind} {noun2} that it depends on. ",
    "Never {verb} a {kind} {noun} unless the user has asked for it. ",
    "If the {noun} is {kind}, {verb} it again and say which {noun2} changed. ",
    "Prefer to {verb} one {noun} at a time, and keep each {noun2} under {number} lines. ",
    "When a tool reports {error}, {verb} the {noun} and explain the cause.\n",
]
_POOL = 4000  # pieces of each kind: drawing from a pool is far quicker than filling in a form each time
_SHORTEST_PIECE = 50
TOOL_NAMES = [f"{verb}_{noun}" for noun in ("file", "folder", "test", "note") for verb in ("read", "edit", "find")]


def code(rng: random.Random, characters: int) -> str:
    return _draw(_pool(*_CODE), rng, characters)


def prose(rng: random.Random, characters: int) -> str:
    return _draw(_pool(*_PROSE), rng, characters)


def tool(rng: random.Random, name: str, characters: int) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
    function = {"name": name, "description": prose(rng, characters), "parameters": parameters}
    return {"type": "function", "function": function}


def path(rng: random.Random) -> str:
    return "src/{}/{}.py".format(*rng.sample(_WORDS["noun"].split(), 2))


def screenshot(rng: random.Random, width: int) -> dict[str, Any]:
    picture = PIL.Image.new("RGB", (width, width * 3 // 4), "white")
    draw = PIL.ImageDraw.Draw(picture)
    for _ in range(20):
        (left, right), (top, bottom) = (sorted(rng.sample(range(side), 2)) for side in picture.size)
        draw.rectangle((left, top, right, bottom), fill=tuple(rng.randbytes(3)))
    picture.save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def _draw(pool: list[str], rng: random.Random, characters: int) -> str:
    return "".join(rng.choices(pool, k=characters // _SHORTEST_PIECE + 1))[:characters]


@functools.cache
def _pool(*forms: str) -> list[str]:
    rng, words = random.Random(0), {kind: text.split() for kind, text in _WORDS.items()}
    blanks = {form: sorted({name for _, name, *_ in string.Formatter().parse(form) if name}) for form in forms}
    return [
        form.format_map({blank: rng.choice(words[blank.rstrip(string.digits)]) for blank in blanks[form]})
        for form in rng.choices(forms, k=_POOL)
    ]
