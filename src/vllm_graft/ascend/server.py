"""vLLM's HTTP server, with the defaults of ours."""

import asyncio
import copy
import socket
from collections.abc import Awaitable, Callable
from typing import Any

import pydantic
from fastapi import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm import envs

from vllm_graft.api import listener
from vllm_graft.api.guard import MOST_BODY_BYTES, MOST_HEADER_BYTES, Guard
from vllm_graft.ascend.switch import with_runner_v2
from vllm_graft.errors import GraftError


@with_runner_v2
def safe_flags(original: Callable[[Any], Any], parser: Any) -> Any:
    original(parser).set_defaults(
        host=listener.default_host(),
        allowed_origins=[],
        disable_fastapi_docs=True,
        h11_max_incomplete_event_size=MOST_HEADER_BYTES,
    )
    return parser


@with_runner_v2
def log_flags(original: Callable[[Any], None], args: Any) -> None:
    shown = copy.copy(args)
    for secret in ("api_key", "hf_token"):
        if getattr(args, secret, None):
            setattr(shown, secret, "(hidden)")
    original(shown)


@with_runner_v2
def bind(_original: object, address: tuple[str, int]) -> socket.socket:
    """vLLM's socket would share a port with another server, and the two would split the requests."""
    return listener.bind(*address)


@with_runner_v2
def guarded_app(original: Callable[[Any], Any], args: Any) -> Any:
    app = original(args)
    app.middleware_stack = None  # vLLM has had it built already; Starlette builds it again at the first call
    app.add_middleware(_limit_body)
    app.add_middleware(Guard, key=args.api_key or envs.VLLM_API_KEY, root_path=args.root_path)
    return app


def _limit_body(app: ASGIApp) -> ASGIApp:
    async def limited(scope: Scope, receive: Receive, send: Send) -> None:
        size, declared = 0, int(dict(scope.get("headers", ())).get(b"content-length", 0))

        async def counted() -> Message:
            nonlocal size
            if max(size, declared) > MOST_BODY_BYTES:
                raise HTTPException(413, f"the body is larger than {MOST_BODY_BYTES} bytes")
            message = await receive()
            size += len(message.get("body", b""))
            return message

        await app(scope, counted, send)

    return limited


@with_runner_v2
async def serve_http(original: Callable[..., Awaitable[Any]], *args: Any, **options: Any) -> Any:
    """After SIGTERM vLLM would stop the engine first, and then wait for ever for the requests that were running."""
    drain = await original(*args, **options | {"http": "h11", "ws": "none"})  # h11 is the parser that limits headers
    await drain
    return asyncio.sleep(0)  # the caller awaits this in its place


@with_runner_v2
async def run_server(original: Callable[..., Awaitable[None]], args: Any, **options: Any) -> None:
    try:
        await original(args, **options)
    except (GraftError, pydantic.ValidationError) as error:
        # A refusal of the configuration comes wrapped by pydantic.
        cause = error if isinstance(error, GraftError) else error.errors()[0].get("ctx", {}).get("error")
        if not isinstance(cause, GraftError):
            raise
        raise SystemExit(f"vllm-graft: {cause}") from None
