"""Stands in front of every route."""

import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from vllm_graft.api.errors import ApiError

MOST_HEADER_BYTES = 64 << 10


class Guard:
    """With a key, only /health and a browser's preflight go without it."""

    def __init__(self, app: ASGIApp, key: str | None, root_path: str | None) -> None:
        self.app, self.key, self.open_paths = app, key and key.encode(), {"/health", f"{root_path or ''}/health"}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else self._refusal(scope)
        await (refusal.response if refusal else self.app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        if sum(len(name) + len(value) for name, value in scope["headers"]) > MOST_HEADER_BYTES:
            return ApiError(f"the headers are larger than {MOST_HEADER_BYTES} bytes", 431)
        headers = dict(scope["headers"])
        # The CORS middleware answers these itself.
        preflight = scope["method"] == "OPTIONS" and {b"origin", b"access-control-request-method"} <= set(headers)
        if not self.key or preflight or scope["path"] in self.open_paths:
            return None
        scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() == b"bearer" and hmac.compare_digest(given, self.key):
            return None
        return ApiError("Incorrect API key provided.", 401, code="invalid_api_key")
