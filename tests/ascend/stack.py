"""The two trees of the Ascend image, and the environment in which they run on a CPU."""

import os
import shutil

from filelock import FileLock

from tests.support.trees import ROOT
from vllm_graft.patching.series import ASCEND
from vllm_graft.patching.tree import patch, revert
from vllm_graft.paths import cache_folder, vendored_trees
from vllm_graft.vendoring import vendor

PYTHON = ROOT / ".venv-ascend/bin/python"
DOUBLE = ROOT / "tests/support/torch_npu_double"
CACHE = cache_folder() / "tests/ascend"


def patched_trees():
    trees = [vendor(version, vendored_trees()) for version in ASCEND.values()]
    for tree in trees:
        patch(tree)
    return trees


def original_trees(folder):
    """Copies, each in a folder of its own, as in the image."""
    copies = [folder / tree.parent.name / tree.name for tree in patched_trees()]
    for tree, copy in zip(patched_trees(), copies):
        shutil.copytree(tree.parent, copy.parent, ignore=shutil.ignore_patterns("__pycache__"))
        revert(copy)
    return copies


def downloaded(name, download):
    """`download` fills the folder that it is given."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"{name}.lock"):
        if not (CACHE / name).exists():
            download(CACHE / f"{name}.part")
            (CACHE / f"{name}.part").rename(CACHE / name)
    return CACHE / name


def environment(with_card=True):
    """With a card, Triton is hidden and runner v2 is on. Without one there is only vLLM, and Triton's interpreter."""
    vllm, plugin = (tree.parent for tree in patched_trees())
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("VLLM_", "PYTEST_"))}
    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, [vllm, *[plugin, DOUBLE] * with_card, ROOT / "src", ROOT])),
        "HF_HUB_OFFLINE": "1",
        "VLLM_CACHE_ROOT": str(CACHE / "vllm"),
    }
    interpreter = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}  # the second keeps vLLM from disabling Triton
    return inherited | variables | ({"VLLM_USE_V2_MODEL_RUNNER": "1"} if with_card else interpreter)
