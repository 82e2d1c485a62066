import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.trees import contents, original_tree
from vllm_graft.cli import main
from vllm_graft.errors import GraftError
from vllm_graft.patching import Append, Around, Before, Cut, Overridable, Provide, Replace
from vllm_graft.patching.tree import check, diff, patch, revert

pytestmark = pytest.mark.floor

SOURCE = '''\
"""Größe = 1"""
FIRST = 1
GONE = 2  # a comment
LAST = 3


class Shape:
    @staticmethod
    def area(width,
             height):
        if width:
            result = (width *
                      height)
        return result'''
SERIES = {
    "add": [Replace("a.py", "Shape.area", "result = width * height", "result = width + height")],
    "hook": [Around("a.py", "Shape.area", "builtins:print"), Cut("a.py", "", after="FIRST =", before="LAST =")],
    "more": [Append("a.py", "Shape", "sides = 4"), Before("b.py", "", "x =", "y = 0"), Provide("new.py", "z = 1")],
}
NEWER = {"add": [Replace("a.py", "", "LAST =", "LAST = 9")], "other": [Append("c.py", "", "w = 2")]}


@pytest.fixture
def tree(tmp_path):
    tree = tmp_path / "vllm"
    tree.mkdir()
    files = {"version.py": '__version__ = "0.6.3+vendor"\n', "a.py": SOURCE, "b.py": "x = 1\n", "c.py": "v = 1\n"}
    for name, text in files.items():
        (tree / name).write_text(text, encoding="utf-8")
    (tree / "b.py").chmod(0o755)
    return tree


def run(tree):
    namespace = {}
    exec((tree / "a.py").read_bytes(), namespace)
    return namespace


def test_each_kind_of_edit(tree, capsys):
    assert patch(tree, SERIES) == ["a.py", "b.py", "new.py"]
    found = run(tree)
    assert found["Shape"].area.__wrapped__(2, 5) == 7
    assert (found["Shape"].sides, "GONE" in found, found["LAST"]) == (4, False, 3)
    found["Shape"].area(2, 5)
    assert capsys.readouterr().out.endswith(" 2 5\n")
    assert (tree / "b.py").read_text() == "y = 0\nx = 1\n"
    assert os.access(tree / "b.py", os.X_OK)


def test_a_subclass_can_stand_in_for_a_global_in_one_method(tree):
    methods = "".join(f"    def {name}(self):\n        return SIDES\n" for name in ("sides", "corners"))
    (tree / "a.py").write_text(f"SIDES = 4\nclass Shape:\n{methods}")
    with pytest.raises(GraftError, match=r"patch bad does not fit a\.py.*EDGES"):
        patch(tree, {"bad": [Overridable("a.py", "Shape.sides", "EDGES")]})
    patch(tree, {"seam": [Overridable("a.py", "Shape.sides", "SIDES")]})
    shape = run(tree)["Shape"]
    triangle = type("Triangle", (shape,), {"SIDES": 3})()
    assert (shape().sides(), triangle.sides(), triangle.corners()) == (4, 3, 4)


def test_a_second_run_writes_nothing_and_revert_restores_everything(tree):
    before = contents(tree.parent)
    assert check(tree, SERIES)
    patch(tree, SERIES)
    written = {path: path.stat().st_mtime_ns for path in tree.parent.rglob("*")}
    assert patch(tree, SERIES) == check(tree, SERIES) == []
    assert written == {path: path.stat().st_mtime_ns for path in tree.parent.rglob("*")}
    revert(tree)
    assert contents(tree.parent) == before
    assert list(tree.parent.iterdir()) == [tree]


@pytest.mark.parametrize(
    "saved", [lambda data: data.replace(b"\n", b"\r\n"), lambda data: b"\xef\xbb\xbf" + data + b"\n\n\n"]
)
def test_a_file_keeps_its_line_ends_and_byte_order_mark(tree, saved):
    patch(tree, SERIES)
    expected = saved((tree / "a.py").read_bytes()).rstrip()
    revert(tree)
    (tree / "a.py").write_bytes(original := saved(SOURCE.encode()))
    patch(tree, SERIES)
    assert (tree / "a.py").read_bytes().rstrip() == expected
    revert(tree)
    assert (tree / "a.py").read_bytes() == original


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (Replace("a.py", "", "MIDDLE =", ""), "patch bad does not fit a.py: cannot find `MIDDLE =`"),
        (Replace("a.py", "Shape.area", "re", ""), "patch bad does not fit a.py: found `re` in `Shape.area` 2 times"),
        (Replace("a.py", "", "result =", ""), "cannot find `result =` in the module"),
        (Around("a.py", "Shape.volume", "m:f"), "patch bad does not fit a.py: cannot find `Shape.volume`"),
        (Append("d.py", "", "x = 1"), "patch bad does not fit d.py: the file does not exist"),
        (Replace("a.py", "", "GONE =", ""), "both change line 3 of a.py"),
        (Append("c.py", "", "def ("), "c.py does not compile after bad"),
    ],
)
def test_a_patch_that_does_not_fit_stops_the_run_before_any_write(tree, edit, message):
    before = contents(tree.parent)
    with pytest.raises(GraftError, match=message):
        patch(tree, SERIES | {"bad": [edit]})
    assert contents(tree.parent) == before


def test_a_statement_that_shares_its_line_is_refused(tree):
    (tree / "b.py").write_text("x = 1; keep = 2\n")
    with pytest.raises(GraftError, match="shares line 1"):
        patch(tree, SERIES)


@pytest.mark.parametrize("action", [revert, lambda tree: patch(tree, NEWER), lambda tree: check(tree, SERIES)])
def test_a_file_that_someone_else_changed_is_refused_by_name(tree, action):
    patch(tree, SERIES)
    (tree / "b.py").write_text("x = 5\n")
    before = contents(tree.parent)
    with pytest.raises(GraftError, match=r"changed by someone else.*b\.py"):
        action(tree)
    assert contents(tree.parent) == before


def test_an_upgrade_gives_what_a_first_run_would(tree):
    patch(tree, NEWER)
    expected = contents(tree.parent)
    revert(tree)
    patch(tree, SERIES)
    patch(tree, NEWER)
    assert contents(tree.parent) == expected


def killed(action, at):
    """Runs `action` in a child that dies, with no clean-up, just before its `at`-th change to the file system."""
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] != 0
    changes = []

    def audit(event, arguments):
        if event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod") or (
            event == "open" and arguments[1] == "w"
        ):
            changes.append(event)
            if len(changes) == at:
                os._exit(1)

    sys.addaudithook(audit)
    try:
        action()
    finally:
        os._exit(0)


@pytest.mark.parametrize("interrupted", ["patch", "upgrade", "revert"])
@pytest.mark.parametrize("finish", ["patch", "revert"])
def test_after_a_kill_at_any_point_the_next_run_finishes(tree, interrupted, finish):
    actions = {
        "patch": lambda: patch(tree, SERIES),
        "upgrade": lambda: patch(tree, SERIES),
        "revert": lambda: revert(tree),
    }
    actions[finish]()
    expected = contents(tree.parent)
    for at in range(1, 200):
        revert(tree)
        if interrupted != "patch":
            patch(tree, NEWER)
        was_killed = killed(actions[interrupted], at)
        actions[finish]()
        assert contents(tree.parent) == expected
        if not was_killed:
            break
    assert 8 < at < 199


def test_a_record_of_format_1_opens(tree):
    """Spelled out, so that no change to the writer can move it."""
    original, written = "9e26bf369911c45c243c684147b23fc9e1dcfcf257d299a1c632016a6fcd33f4", "x = 2\n"
    record = tree.with_name("vllm.graft")
    (record / "originals").mkdir(parents=True)
    (tree / "b.py").rename(record / "originals" / original)
    (tree / "b.py").write_text(written)
    entry = {"original": original, "written": ["4205c4809ab1b080fd32b6bf9640e5feaa6d1b69bf9fa684954ab710157ec141"]}
    (record / "record.json").write_text(json.dumps({"format": 1, "files": {"b.py": entry}}))
    assert revert(tree) == ["b.py"]
    assert (tree / "b.py").read_text() == "x = 1\n"


@pytest.mark.parametrize(("text", "message"), [('{"format": 2}', "newer vllm-graft"), ("{", "is damaged")])
def test_a_record_that_cannot_be_read_is_left_alone(tree, text, message):
    patch(tree, SERIES)
    (tree.with_name("vllm.graft") / "record.json").write_text(text)
    with pytest.raises(GraftError, match=message):
        revert(tree)


def test_an_unknown_version_is_refused(tree, capsys):
    (tree / "version.py").write_text("__version__ = version = '0.6.3.post1'\n")
    assert main(["patch", "--tree", str(tree)]) == 1
    assert "no patches for vLLM 0.6.3.post1; supported: 0.6.3" in capsys.readouterr().err


def test_the_commands_on_the_real_tree_with_crlf(tmp_path, capsys):
    tree = original_tree(tmp_path)
    for path in tree.rglob("*.py"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    before = contents(tmp_path)
    commands = ["check", "patch", "check", "revert", "check"]
    assert [main([command, "--tree", str(tree)]) for command in commands] == [1, 0, 0, 0, 1]
    assert contents(tmp_path) == before


def test_the_diff_is_what_patch_does(tmp_path):
    ours, theirs = original_tree(tmp_path / "ours"), original_tree(tmp_path / "theirs")
    subprocess.run(["patch", "-sp1"], input=diff(theirs), text=True, cwd=theirs.parent, check=True)
    patch(ours)
    assert contents(ours) == contents(theirs)


def test_patching_needs_only_the_standard_library(tmp_path):
    source = Path(sys.modules["vllm_graft"].__file__).parents[1]
    command = [sys.executable, "-S", "-m", "vllm_graft", "patch", "--tree", original_tree(tmp_path)]
    subprocess.run(command, env={"PYTHONPATH": str(source)}, check=True)
