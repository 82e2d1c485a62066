"""Decides whether Triton may run, by trying it in a child process that can be killed."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from vllm_graft import settings
from vllm_graft.devices import Device, detect
from vllm_graft.paths import cache_folder

TIME_LIMIT_S = 90  # importing torch and compiling take about 10 s
_TRIAL = Path(__file__).with_name("triton_trial.py")


@dataclass(frozen=True)
class Verdict:
    usable: bool
    reason: str


@functools.cache
def verdict() -> Verdict:
    return judge(detect())


def judge(device: Device, trial: Path = _TRIAL, time_limit: float = TIME_LIMIT_S) -> Verdict:
    asked, interpreted = settings.triton(), settings.triton_interpreted()
    if asked is False:
        return Verdict(False, "VLLM_GRAFT_TRITON=0")
    if device.triton_off and not (asked and (interpreted or device.torch_type != "cpu")):
        return Verdict(False, device.triton_off)
    if importlib.util.find_spec("triton") is None:
        return Verdict(False, "it is not installed")

    # A vendor may ship Triton under another name, so its files identify it as well as its version.
    versions = [found.version for found in importlib.metadata.distributions(name="triton")]
    key = [
        device.name,
        torch.__version__,
        versions,
        _installed_at("triton"),
        sys.version,
        interpreted,
        trial.read_text(),
    ]
    stored = cache_folder() / "triton" / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.json"
    with suppress(OSError, ValueError, TypeError):
        return Verdict(**json.loads(stored.read_bytes()))

    failure = _run(trial, device.torch_type, time_limit)
    result = (
        Verdict(False, f"{failure} (delete {stored} to try again)") if failure else Verdict(True, "its trial passed")
    )
    with suppress(OSError):  # with a read-only home, the trial runs at each start
        stored.parent.mkdir(parents=True, exist_ok=True)
        stored.write_text(json.dumps(asdict(result)))
    return result


def _installed_at(module: str) -> str | None:
    spec = importlib.util.find_spec(module)
    return spec.origin if spec else None


def _run(trial: Path, torch_type: str, time_limit: float) -> str | None:
    command = [sys.executable, str(trial), torch_type]
    child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True)
    try:
        output, _ = child.communicate(timeout=time_limit)
    except subprocess.TimeoutExpired:
        return f"its trial kernel did not finish in {time_limit:g} s"
    finally:
        if child.poll() is None:  # and no wait: a process stuck in the driver may never die
            os.killpg(child.pid, signal.SIGKILL)
    if child.returncode == 0:
        return None
    last_line = output.decode(errors="replace").strip().rpartition("\n")[2]
    return f"its trial kernel failed with status {child.returncode}: {last_line[:200]}"
