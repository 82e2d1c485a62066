"""Every environment variable of ours. docs/settings.md describes them."""

import os

from vllm_graft.errors import GraftError


def _number(name: str, low: int, high: int | None = None) -> int | None:
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    if not text.isdecimal() or int(text) < low or (high is not None and int(text) > high):
        allowed = f"{low} or more" if high is None else f"from {low} to {high}"
        raise GraftError(f"{name} must be a whole number {allowed}, not {text!r}")
    return int(text)


def _switch(name: str) -> bool | None:
    """None leaves it to the device."""
    choice = _number(name, 0, 1)
    return None if choice is None else bool(choice)


def triton() -> bool | None:
    return _switch("VLLM_GRAFT_TRITON")


def triton_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def state_slots() -> int | None:
    return _number("VLLM_GRAFT_STATE_SLOTS", 1)


def graphs() -> bool | None:
    return _switch("VLLM_GRAFT_GRAPHS")


def bi_v100() -> bool | None:
    return _switch("VLLM_GRAFT_BI_V100")
