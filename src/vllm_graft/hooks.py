"""The decorator that an `Around` edit puts on one of vLLM's functions."""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any


def around(target: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Calls `module:function` in place of the decorated function, which becomes its first argument.

    The module is imported at the first call, when vLLM has finished importing and no cycle can form.
    """
    resolve = functools.cache(lambda: pkgutil.resolve_name(target))

    def decorate(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            return resolve()(original, *args, **kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            return await call(*args, **kwargs)

        return functools.wraps(original)(call_async if inspect.iscoroutinefunction(original) else call)

    return decorate
