"""The bodies of requests. A null field counts as absent, and an unknown one is ignored."""

import json
import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, model_validator
from vllm.logger import init_logger

from vllm_graft.engine.admission import MOST_CHOICES

logger = init_logger("vllm.graft")
T = TypeVar("T", bound=BaseModel)

MOST_MESSAGES, MOST_PARTS, MOST_TOOLS, MOST_PROMPTS = 100_000, 10_000, 2048, 2048
MOST_STOPS, LONGEST_STOP, MOST_TOKEN_IDS = 256, 4096, 1 << 20

_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_reported: set[str] = set()


def parse(body: bytes, kind: type[T]) -> T:
    try:
        fields = json.loads(body.decode("utf-8-sig", errors="replace"))
        if _SURROGATE.search(body):  # JavaScript clients cut text in the middle of a character
            fields = json.loads(
                json.dumps(fields, ensure_ascii=False).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            )
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the body is not valid JSON: {error}") from None
    request = kind.model_validate(fields)
    if len(_reported) < 200 and (new := {name[:40] for name in fields if name not in kind.model_fields} - _reported):
        _reported.update(new := set(sorted(new)[:20]))
        logger.info("Ignoring the request fields %s", sorted(new))
    return request


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _with_integer_keys(bias: Any) -> Any:
    if (
        isinstance(bias, dict)
        and (key := next((key for key in bias if not re.fullmatch(r"-?[0-9]{1,18}", key)), None)) is not None
    ):
        raise ValueError(f"its keys must be integer token ids, not {key[:40]!r}")
    return bias


TokenIds = Annotated[list[StrictInt], Field(max_length=MOST_TOKEN_IDS)]
Count = Annotated[int, Field(ge=0)]


class Lenient(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        return (
            {name: value for name, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
        )


class StreamOptions(Lenient):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Lenient):
    schema_: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Lenient):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Addressed(Lenient):
    model: str | None = None


class Generation(Addressed):
    """What chat and completions share."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    best_of: int | None = Field(None, ge=1, le=MOST_CHOICES)
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count = 0
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, gt=0, le=2)
    stop: Annotated[
        list[Annotated[str, Field(max_length=LONGEST_STOP)]], BeforeValidator(_as_list), Field(max_length=MOST_STOPS)
    ] = []
    stop_token_ids: list[StrictInt] = Field([], max_length=MOST_STOPS)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    logit_bias: Annotated[dict[int, float], BeforeValidator(_with_integer_keys), Field(max_length=MOST_TOKEN_IDS)] = {}
    allowed_token_ids: TokenIds | None = None
    prompt_logprobs: Count | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=1)
    use_beam_search: Literal[False] = False
    priority: int = 0
    cache_salt: str = Field("", max_length=1024)
    response_format: ResponseFormat | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = Field(None, max_length=100_000)
    guided_grammar: str | None = None


class CompletionRequest(Generation):
    prompt: str | TokenIds | Annotated[list[str | TokenIds], Field(max_length=MOST_PROMPTS)]
    echo: bool = False
    logprobs: Count | None = None
    suffix: Literal[""] = ""
    add_special_tokens: bool = True


class EmbeddingRequest(Addressed):
    input: str | TokenIds | Annotated[list[str | TokenIds], Field(max_length=MOST_PROMPTS)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: None = None


class ImageUrl(Lenient):
    url: str


class Part(Lenient):
    type: str = "text"
    text: str = ""
    refusal: str = ""
    thinking: str = ""
    image_url: ImageUrl | str | None = None


class CalledFunction(Lenient):
    name: str = ""
    arguments: Any = ""


class ToolCall(Lenient):
    id: str = ""
    function: CalledFunction = CalledFunction()


class Message(Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Annotated[list[Part | str], Field(max_length=MOST_PARTS)] = ""
    name: str | None = None
    reasoning_content: str = ""
    reasoning: Any = ""
    tool_calls: list[ToolCall] = Field([], max_length=MOST_TOOLS)
    tool_call_id: str | None = None


class Function(Lenient):
    name: str = Field(min_length=1, max_length=256, pattern=r"^[^<>\s]+$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Lenient):
    type: Literal["function"] = "function"
    function: Function


class ThinkingOptions(Lenient):
    type: str | None = None
    enabled: bool | None = None
    effort: str | None = None
    budget_tokens: Count | None = None
    max_tokens: Count | None = None


class Conversation(Addressed):
    """All that decides a chat's prompt."""

    messages: list[Message] = Field(min_length=1, max_length=MOST_MESSAGES)
    tools: list[Tool] = Field([], max_length=MOST_TOOLS)
    documents: list[dict[str, str]] | None = Field(None, max_length=MOST_PARTS)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    cache_salt: str = Field("", max_length=1024)
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    thinking: bool | ThinkingOptions | None = None
    reasoning: ThinkingOptions | None = None
    thinking_budget: Count | None = None
    thinking_token_budget: Count | None = None

    @property
    def _thinking_options(self) -> ThinkingOptions:
        return self.thinking if isinstance(self.thinking, ThinkingOptions) else self.reasoning or ThinkingOptions()

    @property
    def budget(self) -> int | None:
        options, variables = self._thinking_options, self.chat_template_kwargs
        budgets = [self.thinking_budget, self.thinking_token_budget, options.budget_tokens, options.max_tokens]
        return next((each for each in [*budgets, variables.get("thinking_budget")] if type(each) is int), None)

    @property
    def wants_thinking(self) -> bool | None:
        """The most direct of the switches that are set."""
        options, variables = self._thinking_options, self.chat_template_kwargs
        effort = self.reasoning_effort or options.effort
        switches = [variables.get("enable_thinking"), variables.get("thinking"), self.enable_thinking, self.thinking]
        switches += [options.enabled, options.type and options.type != "disabled", self.budget != 0 and None]
        return next((each for each in [*switches, effort and effort != "none"] if isinstance(each, bool)), None)


class ChatRequest(Conversation, Generation):
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Count = 0
    echo: bool = False


class TokenizeRequest(Conversation):
    messages: list[Message] = Field([], max_length=MOST_MESSAGES)
    prompt: str | None = None


class DetokenizeRequest(Addressed):
    tokens: TokenIds
