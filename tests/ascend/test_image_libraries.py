"""Runs each file of `image/` in `.venv-ascend`, off the network, in a process of its own."""

import subprocess
import sys

import pytest
from huggingface_hub import snapshot_download

from tests.ascend import stack
from tests.support.trees import NO_NETWORK, ROOT
from vllm_graft.cli import DEFAULT_MODEL

pytestmark = pytest.mark.slow
FOLDER = ROOT / "tests/ascend/image"


def real_torch_npu(folder):
    """It links against CANN, so it can be read but not imported."""
    platform = ["--python-version=3.11", "--platform=manylinux_2_28_x86_64", "--only-binary=:all:"]
    command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", *platform, "-d", folder, "torch-npu==2.8.0"]
    subprocess.run(command, check=True)


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("test_*.py")))
def test_it_passes(name):
    variables = stack.environment(with_card=name != "test_forms")
    variables["SMOLLM2"] = snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    variables["TORCH_NPU_WHEEL"] = str(next(stack.downloaded("torch-npu", real_torch_npu).glob("*.whl")))
    command = [stack.PYTHON, "-m", "pytest", "-q", "--tb=short", f"--confcutdir={FOLDER}", FOLDER / f"{name}.py"]
    assert subprocess.run([*NO_NETWORK, *command], env=variables, cwd=ROOT).returncode == 0
