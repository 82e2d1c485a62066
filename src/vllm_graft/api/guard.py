"""Stands in front of every route. It imports no vLLM, as the servers of both series use it."""

import hmac

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

MOST_HEADER_BYTES = 64 << 10
MOST_BODY_BYTES = 256 << 20


class Guard:
    """With a key, or several, only /health and a browser's preflight go without one."""

    def __init__(self, app: ASGIApp, key: str | list[str] | None, root_path: str | None) -> None:
        self.app, self.open_paths = app, {"/health", f"{root_path or ''}/health"}
        self.keys = [each.encode() for each in ([key] if isinstance(key, str) else key or []) if each]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else self._refusal(scope)
        await (refusal or self.app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        if sum(len(name) + len(value) for name, value in scope["headers"]) > MOST_HEADER_BYTES:
            return _error(f"the headers are larger than {MOST_HEADER_BYTES} bytes", 431)
        headers = dict(scope["headers"])
        # The CORS middleware answers these itself.
        preflight = scope["method"] == "OPTIONS" and {b"origin", b"access-control-request-method"} <= set(headers)
        if not self.keys or preflight or scope["path"] in self.open_paths:
            return None
        scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() == b"bearer" and any(hmac.compare_digest(given, key) for key in self.keys):
            return None
        return _error("Incorrect API key provided.", 401, "invalid_api_key")


def _error(message: str, status: int, code: str | None = None) -> JSONResponse:
    return JSONResponse(
        {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}, status
    )
