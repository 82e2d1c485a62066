"""On a machine without a GPU, installs a CPU build of torch if pip's sources offer one. The default brings CUDA."""

import importlib.util
import re
import shutil
import subprocess
import sys

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]

if sys.platform == "linux" and not shutil.which("nvidia-smi") and not importlib.util.find_spec("torch"):
    offered = subprocess.run([*PIP, "index", "versions", "torch"], capture_output=True, text=True).stdout
    if newest := re.search(r"[\d.]+\+cpu\b", offered):
        subprocess.run([*PIP, "install", f"torch=={newest[0]}"], check=True)
    else:
        print("No CPU build of torch is on offer. To skip CUDA, add PyTorch's CPU index to PIP_EXTRA_INDEX_URL.")
