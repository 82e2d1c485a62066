"""The ModelHub platform's score and gates, and the other figures of a run."""

import operator
from typing import Any

import numpy as np

from vllm_graft.bench.client import Measurement

WEIGHTS = {"output": 10.8, "uncached": 1.8, "cached": 0.36}  # the log's points for a token a minute
LOGGED_PER_POINT = 38.58  # the log's scale over the leaderboard's
GATES = {
    "score": (operator.ge, 8000),
    "speed_p10": (operator.ge, 20),
    "ttft_p90": (operator.le, 5),
    "cached_share": (operator.ge, 0.5),
    "success": (operator.ge, 0.99),
}


def points(tokens: dict[str, int], seconds: float) -> dict[str, float]:
    """What each kind of token adds to the score, on the leaderboard's scale."""
    return {kind: weight * tokens[kind] * 60 / seconds / LOGGED_PER_POINT for kind, weight in WEIGHTS.items()}


def summarise(results: list[Measurement]) -> dict[str, Any]:
    """A failed request adds its time and no tokens. A figure with nothing to go on is None."""
    served = [each for each in results if not each.error]
    prompts, outputs = [each.prompt_tokens for each in served], [each.output_tokens for each in served]
    prompt, cached = sum(prompts), sum(each.cached_tokens for each in served)
    tokens = {"output": sum(outputs), "uncached": prompt - cached, "cached": cached}
    tokens["reusable"] = sum(each.reusable_tokens for each in served)
    # Capped for each request, so that hits from an earlier run cannot hide misses in this one.
    tokens["reused"] = sum(min(each.cached_tokens, each.reusable_tokens) for each in served)
    seconds = sum(each.seconds for each in results)
    earned = points(tokens, seconds)
    decoding = [each for each in served if each.ttft is not None and each.output_tokens > 1]
    summary: dict[str, Any] = {
        "score": sum(earned.values()),
        "speed_p10": _percentile([each.output_tokens / each.seconds for each in served], 10),
        "ttft_p90": _percentile([each.wait for each in served], 90),
        "cached_share": _ratio(cached, prompt),
        "success": len(served) / len(results),
        "reusable_share": _ratio(tokens["reusable"], prompt),
        "reused_share": _ratio(tokens["reused"], tokens["reusable"]),
        "ttft_p50": _percentile([each.wait for each in served], 50),
        "prefill_speed": _ratio(tokens["uncached"], sum(each.wait for each in served)),
        "decode_speed": _ratio(
            sum(each.output_tokens - 1 for each in decoding), sum(each.seconds - each.wait for each in decoding)
        ),
        "requests": len(results),
        "seconds": seconds,
    }
    gates = {name: summary[name] is not None and holds(summary[name], at) for name, (holds, at) in GATES.items()}
    lengths = {"prompt": _distribution(prompts), "output": _distribution(outputs)}
    return summary | {"gates": gates, "points": earned, "tokens": tokens, "lengths": lengths}


def _distribution(values: list[int]) -> dict[str, float | None]:
    percentiles = {f"P{rank}": _percentile(values, rank) for rank in (10, 25, 50, 75, 90, 99)}
    return {"mean": _ratio(sum(values), len(values)), **percentiles, "max": max(values, default=None)}


def _percentile(values: list[Any], rank: int) -> float | None:
    return float(np.percentile(values, rank)) if values else None


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
