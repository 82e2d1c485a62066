"""Runs the checks, each in a process of its own, and says what to make of them."""

import contextlib
import importlib.metadata
import importlib.util
import json
import platform
import sys
from pathlib import Path
from typing import Any

from vllm_graft import settings
from vllm_graft.devices.child import run_python
from vllm_graft.doctor import checks
from vllm_graft.errors import GraftError
from vllm_graft.kernels.ops import TOLERANCE
from vllm_graft.patching import tree as patching

_PACKAGES = "vllm-graft torch triton transformers tokenizers numpy llguidance fastapi ixformer"


def doctor(tree: Path | None, risky: bool, as_json: bool, time_limit: float) -> int:
    """Fails if the tree is not patched, or if something that serving cannot do without is wrong."""
    kind = checks.KIND
    report: dict[str, Any] = {"versions": _versions(), "vllm": _patch_state(tree), "device": kind.name}
    report |= {"ranks": checks.ranks(), "dtype": str(checks.DTYPE), "checks": {}}
    out = sys.stderr if as_json else sys.stdout
    print(", ".join(f"{name} {version}" for name, version in report["versions"].items()), file=out)
    print(f"vLLM: {report['vllm']}\nDevice: {kind.name}, {report['dtype']}\n", file=out, flush=True)

    wedged = False
    for name in checks.CHECKS:
        reason = "an earlier check hung, and the card may be stuck" if wedged else _why_not(name, risky)
        report["checks"][name] = result = {"status": "skipped", "detail": reason} if reason else _run(name, time_limit)
        wedged |= kind.torch_type != "cpu" and result["detail"].startswith("did not finish")
        print(f"{name:50}{result['status']:9}{result['detail']}", file=out, flush=True)

    report["recommended"] = _recommended(report["checks"])
    print("\nRecommended: " + " ".join(report["recommended"]), file=out)
    if as_json:
        print(json.dumps(report, indent=1))
    needed = [each["status"] for name, each in report["checks"].items() if name.startswith(("torch", "all-reduce"))]
    return int("failed" in needed or not report["vllm"].endswith("fully patched"))


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _patch_state(tree: Path | None) -> str:
    if tree is None:
        return "neither installed nor vendored"
    try:
        stale = patching.check(tree)
        return f"{patching.version_of(tree)} at {tree}, " + (
            f"{len(stale)} files to patch" if stale else "fully patched"
        )
    except GraftError as error:
        return str(error)


def _why_not(name: str, risky: bool) -> str | None:
    kind = checks.KIND
    if name.startswith("all-reduce") and checks.ranks() == 1:
        return "there is one card"
    if not name.startswith(("Triton", "graph")):
        return None
    if kind.torch_type == "cpu":
        return "not on a CPU"
    if name.startswith("graph") and kind.graphs is None:
        return "this device has none"
    if name.startswith("Triton") and (settings.triton() is False or not importlib.util.find_spec("triton")):
        return "Triton is not installed, or turned off"
    is_safe = kind.graphs if name.startswith("graph") else not kind.triton_off
    return None if is_safe or risky else "it may hang this card until the host is reset; --risky runs it"


def _run(name: str, time_limit: float) -> dict[str, Any]:
    output, failure = run_python(["-m", checks.__name__, name], time_limit)
    if failure:
        return {"status": "failed", "detail": failure}
    error, ms = json.loads(next(line for line in reversed(output.splitlines()) if line.startswith("[")))
    if not error < TOLERANCE[checks.DTYPE]:
        return {"status": "failed", "detail": f"error {error:.1e}"}
    return {"status": "ok", "detail": f"error {error:.1e}, {ms:.3f} ms", "error": error, "ms": ms}


def _recommended(results: dict[str, dict[str, Any]]) -> list[str]:
    def passed(prefix: str) -> bool:
        return all(result["status"] == "ok" for name, result in results.items() if name.startswith(prefix))

    on_card, triton = checks.KIND.torch_type != "cpu", passed("Triton")
    cards = checks.ranks() if on_card and passed("all-reduce") else 1
    graphs = triton and passed("graph") and cards == 1  # a captured all-reduce is not checked
    dtype = [] if checks.KIND.bfloat16 else ["--dtype half"]
    return [f"VLLM_GRAFT_TRITON={int(triton)}", f"VLLM_GRAFT_GRAPHS={int(graphs)}", f"-tp {cards}", *dtype]
