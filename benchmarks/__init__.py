"""Run each as `python -m benchmarks.NAME`. They import the vendored, patched vLLM."""

import os
import sys

from vllm_graft.vendoring import patched_tree

sys.path.insert(0, str(patched_tree().parent))
os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # for the servers that they start
