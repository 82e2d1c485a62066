import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from vllm_graft.vendoring import patched_tree

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
torch.set_num_threads(1)  # the cores go to pytest's workers
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of many processes compiles vLLM anew
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > 86_400:  # httpcore2 2.19 overflows on one of 25 days or more
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=40)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests too")
    parser.addoption("--vendor-tree", metavar="DIR", help="a vendor's unpatched vllm package folder; it is copied")
    parser.addoption("--kuberay-crd", metavar="FILE", help="KubeRay's definition of RayCluster")
    parser.addoption("--port", type=int, help="run the conformance tests against a server that is already listening")


def pytest_configure():
    """Tests, and the processes that they start, import the patched tree."""
    folders = [str(patched_tree().parent), str(Path(__file__).parents[1])]
    sys.path.insert(0, folders[0])
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--all"):
            item.add_marker(pytest.mark.skip(reason="runs with --all"))
        if item.get_closest_marker("images") and os.geteuid():
            item.add_marker(pytest.mark.skip(reason="needs root"))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
