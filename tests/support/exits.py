"""What a process may say as it ends."""

import subprocess
import sys

from tests.support.trees import NO_NETWORK, environment


def assert_quiet(log):
    assert not [word for word in ("Traceback", "ERROR", "leaked") if word in log], log


def message(*arguments, before=NO_NETWORK, **variables):
    """The one line with which `vllm-graft` fails."""
    options = {"env": environment() | {"HF_HUB_OFFLINE": "1"} | variables, "text": True}
    command = [*before, sys.executable, "-m", "vllm_graft", *arguments]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
    assert_quiet(result.stdout)
    lines = [line for line in result.stdout.splitlines() if "vllm-graft: " in line or "Stopping: " in line]
    assert (result.returncode, len(lines)) == (1, 1), result.stdout
    return lines[0]
