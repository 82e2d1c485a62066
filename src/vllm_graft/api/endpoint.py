"""HTTP around a handler: the body, JSON or server-sent events, errors, and a client that goes away."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from vllm_graft.api import protocol
from vllm_graft.api.errors import ApiError, as_api_error
from vllm_graft.api.guard import MOST_BODY_BYTES
from vllm_graft.api.service import Service

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Endpoint:
    """`handler` returns a body, or the bodies that `replies.bodies` gives."""

    def __init__(
        self, service: Service, kind: type[protocol.Addressed], handler: Callable[..., Awaitable[Any]]
    ) -> None:
        self.service, self.kind, self.handler = service, kind, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await _read(scope, receive)
        except ApiError as error:
            return await error.response(scope, receive, send)
        if body is None:
            return None
        answering = asyncio.ensure_future(self._answer(body, scope, receive, send))
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            answering.cancel()  # which frees the request in the engine
        return answering.result() if answering.done() else None

    async def _answer(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        """Nothing is sent before the engine's first output, so every refusal has its own status."""
        try:
            request = await asyncio.to_thread(protocol.parse, body, self.kind)
            self.service.check_model(request)
            if not isinstance(answer := await self.handler(self.service, request), dict):
                async with aclosing(answer) as bodies:
                    answer = await anext(bodies)
                    if getattr(request, "stream", False):
                        return await _stream(answer, bodies, send)
            response = Response(msgspec.json.encode(answer), media_type="application/json")
        except RecursionError:
            response = ApiError("the body is nested too deeply").response
        except Exception as error:
            response = as_api_error(error).response
        return await response(scope, receive, send)


async def _read(scope: Scope, receive: Receive) -> bytes | None:
    pieces, size, declared = [], 0, int(dict(scope["headers"]).get(b"content-length", 0))
    while max(size, declared) <= MOST_BODY_BYTES:
        message = await receive()
        if message["type"] == "http.disconnect":
            return None
        pieces.append(message.get("body", b""))
        size += len(pieces[-1])
        if not message.get("more_body") and size <= MOST_BODY_BYTES:
            return b"".join(pieces)
    raise ApiError(f"the body is larger than {MOST_BODY_BYTES} bytes", 413)


async def _stream(first: dict[str, Any], others: Any, send: Send) -> None:
    async def event(data: bytes, more: bool = True) -> None:
        await send({"type": "http.response.body", "body": b"data: " + data + b"\n\n", "more_body": more})

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        await event(msgspec.json.encode(first))
        async for chunk in others:
            await event(msgspec.json.encode(chunk))
    except Exception as error:
        await event(msgspec.json.encode(as_api_error(error).body))
    await event(b"[DONE]", more=False)
