"""VLLM_USE_V2_MODEL_RUNNER turns the whole series on. Without it the image behaves as its makers left it."""

import functools
from collections.abc import Callable
from typing import Any

from vllm import envs


def with_runner_v2(hook: Callable[..., Any]) -> Callable[..., Any]:
    """For the target of an `Around` edit."""

    @functools.wraps(hook)
    def switched(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs) if envs.VLLM_USE_V2_MODEL_RUNNER else original(*args, **kwargs)

    return switched
