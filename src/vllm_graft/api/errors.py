"""Errors in OpenAI's shape."""

from typing import Any

import pydantic
from starlette.responses import JSONResponse
from vllm.logger import init_logger

from vllm_graft.engine.request import FailedOutput

logger = init_logger("vllm.graft")


class ApiError(ValueError):
    def __init__(self, message: str, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        message = str(self)[:1000].encode(errors="replace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    @property
    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status)


def as_api_error(error: Exception) -> ApiError:
    """A ValueError is the request's fault, and is written for its sender. Other exceptions' text stays in the log."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, pydantic.ValidationError):
        deepest = max(
            error.errors(include_input=False), key=lambda each: (each["type"] == "too_long", len(each["loc"]))
        )
        where = ".".join(str(step) for step in deepest["loc"] if not any(mark in str(step) for mark in "[-"))
        return ApiError(f"{where or 'the body'}: {deepest['msg'].removeprefix('Value error, ')}", param=where or None)
    if isinstance(error, ValueError):
        return ApiError(str(error))
    if isinstance(error, FailedOutput):
        return ApiError(str(error), 500)
    logger.error("A request failed", exc_info=error)
    return ApiError("the server failed to answer; its log says why", 500)
