"""`patch`, `check`, `diff` and `revert` on an installed vLLM 0.12.0 and its plugin, with only the standard library."""

import os
import subprocess
import sys

import pytest

from tests.ascend.stack import original_trees
from tests.support.trees import ROOT, contents

pytestmark = pytest.mark.slow


@pytest.fixture
def trees(tmp_path):
    return original_trees(tmp_path)


def graft(command, *installed):
    path = os.pathsep.join(map(str, [ROOT / "src", *(tree.parent for tree in installed)]))
    options = {"env": {"PYTHONPATH": path}, "cwd": "/", "capture_output": True, "text": True}
    return subprocess.run([sys.executable, "-S", "-m", "vllm_graft", command], **options)


def test_each_command_covers_both_trees(trees, tmp_path):
    before = contents(tmp_path)
    assert [graft(command, *trees).returncode for command in ("check", "patch")] == [1, 0]
    assert graft("check", *trees).stdout.splitlines() == [f"{tree} is fully patched" for tree in trees]
    changes = graft("diff", *trees).stdout
    assert "+++ b/vllm/v1/worker/gpu/states.py" in changes and "+++ b/vllm_ascend/platform.py" in changes
    assert graft("revert", *trees).returncode == 0
    assert contents(tmp_path) == before


def test_vllm_is_left_alone_if_the_plugin_is_missing_or_of_another_version(trees, tmp_path):
    (trees[1] / "_version.py").write_text("__version__ = '0.13.0'\n")
    before = contents(tmp_path)
    for installed, cause in [(trees[:1], "which is missing"), (trees, "no patches for vllm-ascend 0.13.0")]:
        result = graft("patch", *installed)
        assert (result.returncode, cause in result.stderr) == (1, True)
    assert contents(tmp_path) == before
