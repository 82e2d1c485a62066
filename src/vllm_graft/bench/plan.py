"""The shape of the ModelHub platform's replay, in tokens: lengths, conversations and their order. No text."""

import bisect
import itertools
import random
from dataclasses import dataclass, field

import numpy as np

# Quantile: tokens, from the platform's log. The knots that it does not give are set to match its means.
_PROMPTS = {0: 150, 0.08: 1200, 0.092: 2048, 0.0934: 4096, 0.1: 7197, 0.25: 8191, 0.5: 13_381, 0.554: 16_384}
_PROMPTS |= {0.708: 32_768, 0.75: 39_078, 0.837: 65_536, 0.9: 85_506, 0.99: 131_150, 0.997: 170_000, 1: 254_336}
_OUTPUTS = {0: 16, 0.1: 58, 0.25: 95, 0.5: 197, 0.75: 368, 0.85: 620, 0.9: 1600, 0.96: 2500, 0.99: 4640, 1: 10_732}
_REUSABLE = 0.656
_WITH_TOOL_MESSAGES, _WITH_IMAGES = 690 / 881, 27 / 881
_SHORT, _SHORT_OUTPUT_SHARE = 2048, 0.46  # prompts under 2K bring that much of all output

# Our assumptions. A sixth of the logged prompts lie between 7K and 8K, which suggests a shared head just below that.
HEAD = 6500  # an agent's tools and system prompt
_AGENTS = 4
_SHORTEST_FOR_AGENT, _SHORTEST_FOR_IMAGES = 7000, 12_000
_MEDIAN_GROWTH, _MEDIAN_GAP = 900, 12  # tokens that a turn adds; requests until a conversation returns


@dataclass
class Conversation:
    prompts: list[int]  # each turn's length
    outputs: list[int] = field(default_factory=list)
    number: int = 0
    agent: int | None = None  # None is a plain question, with no tools
    has_history: bool = False  # whether its first request already carries tool messages
    images: int = 0


def plan(count: int, seed: int) -> list[tuple[Conversation, int]]:
    """Each request's conversation and turn, in the order of sending. All seeds have the same lengths."""
    rng = random.Random(f"{seed} plan")
    prompts = _lengths(_PROMPTS, count)
    plain = [Conversation([length]) for length in prompts if length < _SHORTEST_FOR_AGENT]
    agents = [Conversation(chain) for chain in _cut(_chains(prompts[len(plain) :], rng), sum(prompts), rng)]
    agents.sort(key=lambda each: each.prompts)
    without_tool_messages = round(count * (1 - _WITH_TOOL_MESSAGES)) - len(plain)
    for rank, conversation in enumerate(agents):
        conversation.agent, conversation.has_history = rng.randrange(_AGENTS), rank >= without_tool_messages
    _give_images(agents, round(count * _WITH_IMAGES), rng)
    _give_outputs(plain + agents, _lengths(_OUTPUTS, count), rng)

    timeline = []
    for number, conversation in enumerate(plain + agents):
        conversation.number = number
        gaps = [_MEDIAN_GAP * rng.lognormvariate(0, 0.7) for _ in conversation.prompts[1:]]
        times = itertools.accumulate(gaps, initial=rng.random() * (count - sum(gaps)))
        timeline += [(time, conversation, turn) for turn, time in enumerate(times)]
    return [(conversation, turn) for _, conversation, turn in sorted(timeline, key=lambda entry: entry[0])]


def _lengths(quantiles: dict[float, int], count: int) -> list[int]:
    """Evenly spaced quantiles, ascending: random draws from so heavy a tail would move the score from seed to seed."""
    logs = np.interp((np.arange(count) + 0.5) / count, list(quantiles), np.log(list(quantiles.values())))
    return [round(length) for length in np.exp(logs).tolist()]


def _chains(lengths: list[int], rng: random.Random) -> list[list[int]]:
    """Ascending lengths, strung into as few growing conversations as they allow."""
    chains: list[list[int]] = []  # sorted by their last length
    for length in lengths:
        growth = 300 + _MEDIAN_GROWTH * rng.lognormvariate(0, 0.8)
        shorter = bisect.bisect(chains, length - growth, key=lambda chain: chain[-1])
        chains.append([*chains.pop(shorter - 1), length] if shorter else [length])
    return chains


def _cut(chains: list[list[int]], total: int, rng: random.Random) -> list[list[int]]:
    """Breaks conversations apart at random until no more than the platform's share is reusable."""
    links = [(number, turn) for number, chain in enumerate(chains) for turn in range(1, len(chain))]
    reusable = sum(chains[number][turn - 1] for number, turn in links) + HEAD * max(len(chains) - _AGENTS, 0)
    surplus, starts = reusable - _REUSABLE * total, [[0] for _ in chains]
    for number, turn in rng.sample(links, len(links)):
        if (loss := chains[number][turn - 1] - HEAD) <= surplus:
            surplus -= loss
            starts[number].append(turn)
    return [
        chain[start:stop]
        for chain, turns in zip(chains, starts)
        for start, stop in itertools.pairwise([*sorted(turns), len(chain)])
    ]


def _give_images(conversations: list[Conversation], requests: int, rng: random.Random) -> None:
    for conversation in rng.sample(conversations, len(conversations)):
        if conversation.prompts[0] >= _SHORTEST_FOR_IMAGES and len(conversation.prompts) <= requests:
            conversation.images = rng.choice([1, 1, 2, 3])
            requests -= len(conversation.prompts)


def _give_outputs(conversations: list[Conversation], outputs: list[int], rng: random.Random) -> None:
    """Short prompts draw from the longest outputs: from as many of them as gives those prompts their share."""
    short = sum(conversation.prompts[0] < _SHORT for conversation in conversations)
    wanted = _SHORT_OUTPUT_SHARE * sum(outputs)
    start = min(range(len(outputs) - max(short, 1) + 1), key=lambda at: abs(short * np.mean(outputs[at:]) - wanted))
    places = {start + (2 * n + 1) * (len(outputs) - start) // (2 * short) for n in range(short)}
    long = rng.sample([outputs[at] for at in sorted(places)], short)
    rest = rng.sample([length for at, length in enumerate(outputs) if at not in places], len(outputs) - short)
    for conversation in conversations:
        conversation.outputs = [(long if length < _SHORT else rest).pop() for length in conversation.prompts]
