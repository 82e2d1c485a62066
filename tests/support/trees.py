"""Copies of vLLM's tree, and Python processes that import them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from vllm_graft.patching.series import load_series
from vllm_graft.patching.tree import patch, revert
from vllm_graft.vendoring import VLLM_VERSION, patched_tree

ROOT = Path(__file__).parents[2]
SERIES = load_series(VLLM_VERSION)
# An unpatched vLLM calls out, and so may Ray: they get a network of their own, with nothing but loopback.
NO_NETWORK = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'PATH="$PATH:/sbin" ip link set lo up && exec "$@"',
    "-",
]


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def original_tree(folder):
    shutil.copytree(patched_tree().parent, folder, dirs_exist_ok=True)
    revert(folder / "vllm")
    return folder / "vllm"


def tree_without(name, folder):
    patch(tree := original_tree(folder), {other: edits for other, edits in SERIES.items() if other != name})
    return tree


def environment(*folders, **variables):
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*folders, os.environ["PYTHONPATH"]]))} | variables


def python(code, *folders, **variables):
    """Runs code off the network, with `folders` ahead of the patched tree."""
    options = {"env": environment(*folders, HF_HUB_OFFLINE="1", **variables), "text": True}
    command = [*NO_NETWORK, sys.executable, "-c", code]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
