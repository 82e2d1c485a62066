"""Decides whether Triton may run, by trying it in a child process that can be killed."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from vllm_graft import settings
from vllm_graft.devices import Device, detect
from vllm_graft.devices.child import run_python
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

    result = Verdict(True, "its trial passed")
    if failure := run_python([str(trial), device.torch_type], time_limit).failure:
        result = Verdict(False, f"its trial kernel {failure} (delete {stored} to try again)")
    with suppress(OSError):  # with a read-only home, the trial runs at each start
        stored.parent.mkdir(parents=True, exist_ok=True)
        stored.write_text(json.dumps(asdict(result)))
    return result


def _installed_at(module: str) -> str | None:
    spec = importlib.util.find_spec(module)
    return spec.origin if spec else None
