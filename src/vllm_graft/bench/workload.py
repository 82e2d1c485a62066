"""Writes the plan's requests, at the wanted lengths in the server's own tokens."""

import json
import random
from dataclasses import dataclass
from typing import Any

from vllm_graft.bench import content
from vllm_graft.bench.client import Body
from vllm_graft.bench.plan import HEAD, Conversation

_TASK = "Find the fault in this, fix it, and explain each change.\n"
_TOOL_DESCRIPTION, _REMARK = 400, 80  # characters at full scale
_IMAGE_WIDTH = 1024
_MEDIAN_RESULT = 900  # tokens of a tool's result


@dataclass
class Costs:
    """Tokens that the server counts for each part of a request. None where it does not take that part."""

    base: float = 0
    prose: float = 1  # a character
    code: float = 1
    step: float = 0  # a call and its empty result
    first_tool: float | None = None  # with what the template says about tools
    further_tool: float = 0
    image: float | None = None


@dataclass
class Writer:
    seed: int
    scale: float

    def opening(self, rng: random.Random, tools: int = 0, prose: int = 1) -> Body:
        described = [content.tool(rng, name, self._scaled(_TOOL_DESCRIPTION)) for name in content.TOOL_NAMES[:tools]]
        system = {"role": "system", "content": content.prose(rng, max(prose, 1))}
        return {"messages": [system]} | ({"tools": described} if described else {})

    def task(self, rng: random.Random, code: int = 0, images: int = 0) -> Body:
        text: Any = _TASK + content.code(rng, code)
        pictures = [content.screenshot(rng, max(round(_IMAGE_WIDTH * self.scale**0.5), 64)) for _ in range(images)]
        return {"role": "user", "content": [*pictures, {"type": "text", "text": text}] if images else text}

    def step(self, rng: random.Random, tools: int = 1, code: int = 0) -> list[Body]:
        name, call_id = rng.choice(content.TOOL_NAMES[: max(tools, 1)]), f"{rng.getrandbits(36):09x}"
        function = {"name": name, "arguments": json.dumps({"path": content.path(rng)})}
        calls = [{"id": call_id, "type": "function", "function": function}]
        return [
            {"role": "assistant", "content": content.prose(rng, self._scaled(_REMARK)), "tool_calls": calls},
            {"role": "tool", "tool_call_id": call_id, "content": content.code(rng, max(code, 1))},
        ]

    def request(self, conversation: Conversation, turn: int, costs: Costs) -> Body:
        """Written anew from its seed each time, so that any request can come first and none is kept in memory.

        A conversation grows only by tool calls. A second user message would make Qwen's template drop the earlier
        thinking marks, and so change the prefix.
        """
        rng = random.Random(f"{self.seed} conversation {conversation.number}")
        body, tokens = (
            (self.opening(rng), costs.base) if conversation.agent is None else self._head(conversation, costs)
        )
        lengths = [length * self.scale for length in conversation.prompts[: turn + 1]]
        images = 0 if costs.image is None else conversation.images
        tokens += images * (costs.image or 0)
        room = max(lengths[0] - tokens, 0)
        pasted = min(max(room - costs.step, 0) / 4, _MEDIAN_RESULT * self.scale) if conversation.has_history else room
        body["messages"].append(self.task(rng, round(pasted / costs.code), images))
        tokens += pasted

        for length in lengths if conversation.has_history else lengths[1:]:
            is_last = False
            while not is_last:
                room = max(length - tokens - costs.step, 0)
                result = max(_MEDIAN_RESULT * self.scale, costs.step) * rng.lognormvariate(0, 1)
                is_last = room - result < 2 * costs.step + 1
                result = room if is_last else result
                body["messages"] += self.step(rng, len(body.get("tools", [])), round(result / costs.code))
                tokens += costs.step + result
        return body | {"max_tokens": self._scaled(conversation.outputs[turn])}

    def _head(self, conversation: Conversation, costs: Costs) -> tuple[Body, float]:
        """What all conversations of an agent start with, and its tokens. Tools take up to half."""
        wanted, tokens, tools = HEAD * self.scale, costs.base, 0
        if costs.first_tool is not None:
            fitting = int((wanted / 2 - costs.first_tool) / max(costs.further_tool, 1))
            tools = min(1 + max(fitting, 0), len(content.TOOL_NAMES))
            tokens += costs.first_tool + (tools - 1) * costs.further_tool
        rng = random.Random(f"{self.seed} agent {conversation.agent}")
        return self.opening(rng, tools, round((wanted - tokens) / costs.prose)), max(wanted, tokens)

    def _scaled(self, size: int) -> int:
        return max(round(size * self.scale), 1)
