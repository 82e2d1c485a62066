"""The command's flags. Every command imports this, so it needs only the standard library."""

import argparse
import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

GENERATED = {"seed": 0, "count": 881, "scale": 1}  # the platform's replay


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--url", help="such as http://127.0.0.1:8000")
    add("--api-key", metavar="KEY", help="(default: $VLLM_API_KEY)")
    add("--model", metavar="NAME", help="(default: the first in /v1/models)")
    add("--timeout", type=_positive(float), default=1000, metavar="SECONDS", help="of silence (default: 1000)")
    add = parser.add_argument_group("generated workload").add_argument
    add("--seed", type=int, metavar="N", help="the same seed gives the same requests (default: %(default)s)")
    add("--count", type=_positive(int), metavar="N", help="requests (default: %(default)s, as on the platform)")
    add("--scale", type=_positive(float), metavar="X", help="multiplies prompt and output lengths")
    parser.set_defaults(**GENERATED)
    add = parser.add_argument_group("any workload").add_argument
    add("--requests", type=Path, metavar="FILE", help="replay these chat requests instead, one JSON object a line")
    add("--range", type=_range, default=slice(None), metavar="A:B", help="send requests A to B-1, counted from 0")
    add("--max-output", type=_positive(int), metavar="TOKENS", help="cap every output")
    add("--extra", type=_object, default={}, metavar="JSON", help="fields to set in every request")
    add = parser.add_argument_group("results").add_argument
    add("--out", type=Path, metavar="FILE", help="the JSON; the plot goes beside it (default: bench-DATE-TIME.json)")
    add("--compare", type=Path, nargs="+", default=[], metavar="FILE", help="an earlier run, or two without --url")


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return value

    return number


def _range(text: str) -> slice:
    if not (match := re.fullmatch(r"(\d*):(\d*)", text)):
        raise argparse.ArgumentTypeError(f"must be like 100:200, :200 or 100:, not {text!r}")
    return slice(*(int(end) if end else None for end in match.groups()))


def _object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (TypeError, ValueError):
        raise argparse.ArgumentTypeError(f'must be a JSON object like {{"temperature": 0}}, not {text!r}') from None
