"""Turns a conversation, as clients really send it, into the prompt that the model's own template makes of it."""

import inspect
import json
import re
from dataclasses import dataclass
from typing import Any

import jinja2
import PIL.Image
from vllm.entrypoints.chat_utils import MultiModalItemTracker

from vllm_graft.api.media import MOST_PIXELS, open_image
from vllm_graft.api.protocol import Conversation, Message, Part
from vllm_graft.api.tokens import SEAM, Tokens
from vllm_graft.engine.config import takes_own_engine
from vllm_graft.models.images import ImageRules, upright_rgb

_MOST_REQUEST_PIXELS = 16 * MOST_PIXELS
_RESERVED = {"messages", "conversations"}


@dataclass
class Prompt:
    tokens: list[int]
    images: list[PIL.Image.Image]
    ending: str  # the last of its text


class Prompts:
    def __init__(self, tokens: Tokens, template: str | None, model_config: Any, args: Any) -> None:
        self.tokens, self.tokenizer, self.template, self.config = tokens, tokens.tokenizer, template, model_config
        self.hosts, self.trusts_templates = args.allowed_media_domains, args.trust_request_chat_template
        self.rules = ImageRules.of(model_config)
        self._arguments = _RESERVED | set(inspect.signature(self.tokenizer.apply_chat_template).parameters)
        late = [{"role": role, "content": f"({role})"} for role in ("user", "system", "user")]
        try:
            self._takes_late_system = "(system)" in self._render(late, self.template)
        except ValueError:
            self._takes_late_system = False

    def make(self, request: Conversation) -> Prompt:
        if request.chat_template and not self.trusts_templates:
            raise ValueError("a request may bring a chat_template only with --trust-request-chat-template")
        template, pictures = request.chat_template or self.template, Pictures(self)
        messages = self._in_order([self._message(message, pictures) for message in request.messages])
        tools = [
            {"type": "function", "function": tool.function.model_dump(exclude_none=True, exclude={"strict"})}
            for tool in request.tools
        ]
        variables = {"reasoning_effort": request.reasoning_effort} | request.chat_template_kwargs
        if request.wants_thinking is not None:
            variables |= dict.fromkeys(["enable_thinking", "thinking"], request.wants_thinking)
        used = set(re.findall(r"\w+", template or "")) - self._arguments
        text = self._render(
            messages,
            template,
            tools=self.tokens.as_text(tools) or None,
            documents=self.tokens.as_text(request.documents),
            add_generation_prompt=not request.continue_final_message and request.add_generation_prompt is not False,
            continue_final_message=request.continue_final_message,
            **{
                name: self.tokens.as_text(value)
                for name, value in variables.items()
                if name in used and value is not None
            },
        )
        start = self.tokens.of_prompt("") if request.add_special_tokens else []
        return Prompt(start + self.tokens.of_conversation(text, request.cache_salt), pictures.found, text[-32:])

    def _render(self, messages: list[dict[str, Any]], template: str | None, **options: Any) -> str:
        if not template:
            raise ValueError("this model has no chat template; start the server with --chat-template")
        try:
            return self.tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options)
        except Exception as error:  # a template is a program, and fails as it likes
            cause = error.message if isinstance(error, jinja2.TemplateError) else type(error).__name__
            raise ValueError(f"the chat template refuses this conversation: {cause}".replace(SEAM, "")) from None

    def _message(self, message: Message, pictures: "Pictures") -> dict[str, Any]:
        role = {"developer": "system", "function": "tool"}.get(message.role, message.role)
        given = message.content if isinstance(message.content, list) else [message.content]
        parts = [Part(text=part) if isinstance(part, str) else part for part in given]
        thought = message.reasoning_content or (message.reasoning if isinstance(message.reasoning, str) else "")
        fields: dict[str, Any] = {"role": role, "name": message.name, "tool_call_id": message.tool_call_id}
        fields |= dict.fromkeys(["reasoning_content", "reasoning"], thought or "".join(part.thinking for part in parts))
        fields["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.function.name, "arguments": _mapping(call.function.arguments)},
            }
            for call in message.tool_calls
        ]
        content: list[dict[str, str]] = []
        for part in parts:
            if part.image_url is not None:
                content.append(pictures.add(part.image_url if isinstance(part.image_url, str) else part.image_url.url))
            elif part.type in ("text", "input_text", "output_text", "refusal"):
                content.append({"type": "text", "text": self.tokens.as_text(part.text or part.refusal)})
            elif part.type not in ("thinking", "redacted_thinking", "reasoning"):
                raise ValueError(f"a message part of type {part.type[:40]!r} is not supported, or lacks its content")
        only_text = all(part["type"] == "text" for part in content)
        return self.tokens.as_text({name: value for name, value in fields.items() if value}) | {
            "content": "\n".join(part["text"] for part in content) if only_text else content
        }

    def _in_order(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Joins the leading system messages. A later one keeps its place, so the prefix before it stays cached."""
        count = next(
            (n for n, each in enumerate(messages) if each["role"] != "system" or not isinstance(each["content"], str)),
            len(messages),
        )
        system = {"role": "system", "content": "\n\n".join(each["content"] for each in messages[:count])}
        rest = messages[count:]
        for message in rest:
            if message["role"] == "system" and not (self._takes_late_system and isinstance(message["content"], str)):
                message["role"] = "user"
        if not any(message["role"] == "user" for message in rest):  # a compacted history may have lost its question
            rest.insert(0, {"role": "user", "content": ""})
        return [system, *rest] if count else rest


class Pictures:
    """One request's images. Each is scaled down as soon as it is read."""

    def __init__(self, prompts: Prompts) -> None:
        self.prompts, self.rules = prompts, prompts.rules
        self.found: list[PIL.Image.Image] = []
        self._pixels = self._tokens = 0
        self._tracker = (
            None if takes_own_engine(prompts.config) else MultiModalItemTracker(prompts.config, prompts.tokenizer)
        )

    def add(self, url: str) -> dict[str, str]:
        if not self.prompts.config.multimodal_config:
            raise ValueError("this model takes no image input")
        picture = open_image(url, self.prompts.hosts)
        self._pixels += picture.width * picture.height
        if self._pixels > _MOST_REQUEST_PIXELS:
            raise ValueError(f"a request's images can have {_MOST_REQUEST_PIXELS} pixels in all")
        if self._tracker:  # one of vLLM's models, whose templates take the placeholder as text
            self.found.append(picture := upright_rgb(picture))
            return {"type": "text", "text": self._tracker.add("image", picture) or ""}
        assert self.rules
        self.rules.check_count(len(self.found) + 1)
        self.found.append(picture := self.rules.scaled(picture))
        self._tokens += picture.width * picture.height // self.rules.side**2
        self.rules.check_length(self._tokens, self.prompts.tokens.context)
        return {"type": "image"}


def _mapping(arguments: Any) -> dict[str, Any]:
    """Templates want a mapping. An earlier turn may have left anything, such as JSON that was cut short."""
    try:
        value = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        json.dumps(value, ensure_ascii=False).encode()  # an escape may have been cut in half
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else {"arguments": arguments}
