"""Learns from a few one-token requests what the server takes, and how it counts tokens."""

import random

from vllm_graft.bench.client import Body, Client
from vllm_graft.bench.workload import Costs, Writer
from vllm_graft.errors import GraftError

_SAMPLE = 16_000  # characters at full scale: enough to know a tokenizer's rate to about 1%
_REPEATS = 4


def check(client: Client) -> None:
    """Stops a run in which no request could succeed."""
    _prompt_tokens(client, {"messages": [{"role": "user", "content": "Hello"}]})


def calibrate(client: Client, writer: Writer) -> tuple[Costs, Body, list[str]]:
    """The costs, the fields that hold an output to its length, and notes on what the server refused."""
    notes = []

    def probe(tools: int = 0, prose: int = 1, code: int = 0, images: int = 0, steps: int = 0) -> Body:
        rng = random.Random("calibration")  # not the workload's text, which must find the cache cold
        body = writer.opening(rng, tools, prose)
        body["messages"].append(writer.task(rng, code, images))
        body["messages"] += [message for _ in range(steps) for message in writer.step(rng)]
        return body

    def cost(body: Body) -> int:
        return _prompt_tokens(client, body) - base

    def optional_cost(body: Body, otherwise: str) -> int | None:
        try:
            return cost(body)
        except GraftError as error:
            notes.append(f"{otherwise}: {error}")
            return None

    base, sample = _prompt_tokens(client, probe()), max(round(_SAMPLE * min(writer.scale, 1)), 400)
    costs = Costs(base, prose=cost(probe(prose=sample + 1)) / sample, code=cost(probe(code=sample)) / sample)
    if min(costs.prose, costs.code) <= 0:
        raise GraftError(f"the prompt_tokens that {client.url} reports do not grow with the prompt")
    costs.step = cost(probe(steps=_REPEATS)) / _REPEATS
    costs.image = optional_cost(probe(images=1), "Images are left out")
    costs.first_tool = optional_cost(probe(tools=1), "Tool definitions are left out")
    if costs.first_tool is not None:
        costs.further_tool = (cost(probe(tools=1 + _REPEATS)) - costs.first_tool) / _REPEATS
    holding = {"ignore_eos": True}
    return costs, {} if optional_cost(probe() | holding, "Outputs may end early") is None else holding, notes


def _prompt_tokens(client: Client, body: Body) -> int:
    result = client.send(body | {"max_tokens": 1})
    if result.error:
        advice = "; pass --api-key" if result.status in (401, 403) else ""
        raise GraftError(f"a trial request for {client.model!r} failed ({result.error}){advice}")
    return result.prompt_tokens
