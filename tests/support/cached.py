"""Work that needs Transformers 5, done once and kept outside the checkout."""

import functools
import hashlib
import importlib
import os
import pickle
import subprocess
import sys
from pathlib import Path

import transformers
from filelock import FileLock

from vllm_graft.paths import cache_folder

_SUPPORT = Path(__file__).parent
_RECIPES = b"".join(
    (_SUPPORT / name).read_bytes()
    for name in ("tiny.py", "oracle.py", "talker.py", "draft_head.py", "chat_template.jinja")
)
FOLDER = cache_folder() / "tests" / hashlib.sha256(_RECIPES).hexdigest()[:12]


def by_transformers_5(function):
    """Under Transformers 4, the Python that ORACLE_PYTHON names does the work."""

    @functools.wraps(function)
    def cached(*args):
        FOLDER.mkdir(parents=True, exist_ok=True)
        path = FOLDER / hashlib.sha256(repr((function.__name__, args)).encode()).hexdigest()[:24]
        if not path.exists() and transformers.__version__.startswith("4."):
            job = pickle.dumps((function.__module__, function.__name__, args))
            subprocess.run(
                [os.environ["ORACLE_PYTHON"], "-m", __name__], input=job, check=True, cwd=_SUPPORT.parents[1]
            )
        with FileLock(f"{path}.lock"):
            if not path.exists():
                path.write_bytes(pickle.dumps(function(*args)))
            return pickle.loads(path.read_bytes())

    return cached


if __name__ == "__main__":
    module, name, arguments = pickle.loads(sys.stdin.buffer.read())
    getattr(importlib.import_module(module), name)(*arguments)
