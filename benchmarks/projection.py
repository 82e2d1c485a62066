"""A projection for four BI-V100s, not a measurement: the real code's counts, priced with what others measured there."""

import json

import numpy as np

from benchmarks.counts import Counter
from benchmarks.timing import arguments
from vllm_graft.bench import plan, score

# Seconds for each unit. Nothing is taken to overlap. The card's float16 rate is not known: both ends are claims.
SLOW = {"launches": 30e-6, "narrow_bytes": 1 / 64e9, "fp16_flops": 1 / 2.2e12, "collectives": 27e-6}
FAST = {"launches": 10e-6, "narrow_bytes": 1 / 90e9, "fp16_flops": 1 / 32e12, "collectives": 21e-6}
KNOWN = {"bytes": 1 / 584e9, "fp32_flops": 1 / 11.7e12, "host_reads": 370e-6, "collective_bytes": 1 / 22e9}
WITHOUT_IPC = 250e-6  # an all-reduce

# The public submission dylanyunlon/project_6. Launches were profiled on an H100, and host reads counted in its source.
_DECODE = {"launches": 4155, "host_reads": 31, "narrow_bytes": 1.5e9, "collectives": 81}
_PREFILL = {"launches": 236_900, "host_reads": 10_340, "fp16_flops": 10e12, "fp32_flops": 2.2e12, "bytes": 16e9}
_PREFILL |= {"collectives": 81, "collective_bytes": 81 * 8192 * 4096}

CONTEXTS, CHUNKS = [0, 32_768, 131_072, 245_760], [16, 256, 1024, 4096, 16_384]
TOKENS_A_STEP = {0: 1, 2: 1 + 0.75 + 0.75 * 0.65}  # assumed: the head's first guess is right 75% of the time, then 65%


def seconds(counts, prices):
    return sum(count * prices[name] for name, count in counts.items())


def all_prices():
    """`middle` takes the means of both ends, but the launch cost that gives the public entry's 12 tok/s."""
    middle = KNOWN | {name: (SLOW[name] * FAST[name]) ** 0.5 for name in SLOW} | {"launches": 0}
    middle["launches"] = (1 / 12 - seconds(_DECODE, middle)) / _DECODE["launches"]
    return {"slow": KNOWN | SLOW, "middle": middle, "fast": KNOWN | FAST}


def public_entry(prices):
    return {
        "decode; reported 12": 1 / seconds(_DECODE, prices),
        "decode without IPC; reported 8": 1 / seconds(_DECODE, prices | {"collectives": WITHOUT_IPC}),
        "prefill 8,192; reported 590 to 880": 8192 / seconds(_PREFILL, prices),
    }


def replay():
    """Each request's cached, prompt and output tokens, if the cache loses nothing."""
    agents = set()
    for conversation, turn in plan.plan(881, 0):
        cached = conversation.prompts[turn - 1] if turn else plan.HEAD * (conversation.agent in agents)
        agents |= {conversation.agent} - {None}
        yield cached, conversation.prompts[turn], conversation.outputs[turn]


def ours(prefills, decodes, prices):
    def step(counts, context):
        return np.interp(context, CONTEXTS, [seconds(each, prices) for each in counts])

    def prefill(cached, prompt):
        chunks = [(min(CHUNKS[-1], prompt - at), at) for at in range(cached, prompt, CHUNKS[-1])]
        return sum(np.interp(new, CHUNKS, [step(prefills[size], at) for size in CHUNKS]) for new, at in chunks)

    requests = list(replay())
    cached, prompt, output = map(sum, zip(*requests))
    waits = [prefill(*request[:2]) for request in requests]
    found = {"prefill 8,192": 8192 / prefill(0, 8192), "TTFT P90, s": np.percentile(waits, 90)}
    for drafts, tokens in TOKENS_A_STEP.items():
        total = sum(waits) + sum(count * step(decodes[drafts], at) / tokens for _, at, count in requests)
        earned = score.points({"output": output, "uncached": prompt - cached, "cached": cached}, total)
        found |= {f"decode at {at:,}, {drafts} drafts": tokens / step(decodes[drafts], at) for at in (4096, 65_536)}
        found[f"score, {drafts} drafts"] = sum(earned.values())
    return found


def main():
    parser = arguments(__doc__, "projection.json")
    output, count = parser.parse_args().output, Counter()
    prefills = {new: [count(new, cached) for cached in CONTEXTS] for new in CHUNKS}
    decodes = {drafts: [count(1, cached, drafts) for cached in CONTEXTS] for drafts in TOKENS_A_STEP}
    steps = {"decode at 4,096": (1, 4096), "with 2 drafts": (1, 4096, 2), "prefill 2,048": (2048, 0)}
    results = {"counts": {name: count(*step) for name, step in steps.items()}}
    for name, prices in all_prices().items():
        figures = {"public entry": public_entry(prices), "ours": ours(prefills, decodes, prices)}
        results[name] = {who: {key: round(each, 1) for key, each in some.items()} for who, some in figures.items()}
        results[name]["launch_us"] = round(prices["launches"] * 1e6, 1)
    output.write_text(text := json.dumps(results, indent=1) + "\n")
    print(text)


if __name__ == "__main__":
    main()
