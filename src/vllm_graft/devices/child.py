"""Runs code that might hang a device in a process that can be given up on."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple


class Outcome(NamedTuple):
    output: str
    failure: str | None


def run_python(arguments: Sequence[str], time_limit: float) -> Outcome:
    command = [sys.executable, *arguments]
    child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True)
    try:
        output, errors = (data.decode(errors="replace") for data in child.communicate(timeout=time_limit))
    except subprocess.TimeoutExpired:
        return Outcome("", f"did not finish in {time_limit:g} s")
    finally:
        if child.returncode is None:  # and no wait: a process stuck in the driver may never die
            os.killpg(child.pid, signal.SIGKILL)
    last_line = errors.strip().rpartition("\n")[2][:200]
    return Outcome(output, f"failed with status {child.returncode}: {last_line}" if child.returncode else None)
