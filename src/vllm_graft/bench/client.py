"""Sends one request at a time to an OpenAI-style server, and times it as the platform does."""

import time
from dataclasses import dataclass
from typing import Any

import openai

from vllm_graft.errors import GraftError

Body = dict[str, Any]
_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")


@dataclass
class Measurement:
    number: int = 0  # the request's place in the workload
    seconds: float = 0
    ttft: float | None = None  # None if no chunk had any text
    prompt_tokens: int = 0
    cached_tokens: int = 0
    reusable_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None
    status: int | None = None  # of a refusal

    @property
    def wait(self) -> float:
        return self.seconds if self.ttft is None else self.ttft


class Client:
    def __init__(self, url: str, api_key: str | None, model: str | None, extra: Body, timeout: float) -> None:
        url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/chat/completions")
        try:
            self._api = openai.OpenAI(base_url=url, api_key=api_key or "none", max_retries=0, timeout=timeout)
        except Exception as error:  # the HTTP library's own, and which library that is depends on openai's release
            raise GraftError(f"{url} is not a URL: {error}") from None
        if self._api.base_url.path == "/":
            self._api.base_url = f"{url}/v1"
        self.url = str(self._api.base_url.copy_with(userinfo=b"")).rstrip("/")
        self._extra = extra
        listed = self._models()
        if not (model or listed):
            raise GraftError(f"{self.url}/models names no model; check --url, or pass --model")
        self.model = model or next(iter(listed))
        self.context: int | None = listed.get(self.model, {}).get("max_model_len")

    def _models(self) -> dict[str, Body]:
        try:
            reply: Any = self._api.with_options(timeout=30).get("/models", cast_to=object)
            return {model["id"]: model for model in reply["data"]}
        except openai.APIConnectionError as error:
            raise GraftError(f"no answer from {self.url} ({_reason(error)}); start a server, or check --url") from None
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:
            raise GraftError(f"{self.url} wants another key ({_reason(error)}); pass --api-key") from None
        except (openai.APIStatusError, KeyError, TypeError, ValueError):  # a gateway may serve chat and nothing else
            return {}

    def send(self, body: Body) -> Measurement:
        """A failure is returned, not raised."""
        body = body | self._extra | {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        result, start = Measurement(), time.perf_counter()
        try:
            self._read_stream(body, result, start)
        except Exception as error:  # a broken stream raises the HTTP library's errors, a malformed one any other
            result = Measurement(error=_reason(error), status=getattr(error, "status_code", None))
        result.seconds = time.perf_counter() - start
        return result

    def _read_stream(self, body: Body, result: Measurement, start: float) -> None:
        # Not `chat.completions.create`: its checks of every message and chunk would count as the server's time.
        stream: Any = self._api.post(
            "/chat/completions", body=body, cast_to=object, stream=True, stream_cls=openai.Stream[object]
        )
        usage, finished = None, False
        with stream:
            for chunk in stream:
                usage = chunk.get("usage") or usage
                for choice in chunk.get("choices") or []:
                    finished |= bool(choice.get("finish_reason"))
                    if result.ttft is None and any(map((choice.get("delta") or {}).get, _TEXT_FIELDS)):
                        result.ttft = time.perf_counter() - start
        if not (finished and usage):
            raise GraftError(f"the stream ended with no {'usage' if finished else 'finish_reason'}")
        result.prompt_tokens, result.output_tokens = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
        result.cached_tokens = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)


def _reason(error: Exception) -> str:
    """One short line."""
    text = str(error.__cause__ or "") or str(error) or type(error).__name__
    if isinstance(error, openai.APIStatusError):
        text = f"HTTP {error.status_code}: {error.body.get('message', text) if isinstance(error.body, dict) else text}"
    return " ".join(text.split())[:200]
