"""One run, or two side by side, as text."""

import collections
import operator
from collections.abc import Iterator

from vllm_graft.bench.run import Run
from vllm_graft.bench.score import GATES

_FIGURES = {
    "score": ("Score", ",.0f"),
    "speed_p10": ("Output tok/s of a request, P10", ",.1f"),
    "ttft_p90": ("TTFT in s, P90", ",.3f"),
    "cached_share": ("Prompt tokens cached", ".1%"),
    "success": ("Requests that succeeded", ".1%"),
    "reusable_share": ("Prompt tokens reusable", ".1%"),
    "reused_share": ("Reusable tokens cached", ".1%"),
    "ttft_p50": ("TTFT in s, P50", ",.3f"),
    "prefill_speed": ("Prefill tok/s, uncached", ",.0f"),
    "decode_speed": ("Decode tok/s", ",.1f"),
    "requests": ("Requests", ","),
    "seconds": ("Seconds", ",.1f"),
}
_WARM = 0.05  # of the prompt tokens: more than the error of the reusable share


def report(runs: list[Run]) -> str:
    labels = [f"{run.path}: " if len(runs) > 1 else "" for run in runs]
    notes = [label + note for label, run in zip(labels, runs) for note in _notes(run)]
    if (runs[0].workload, len(runs[0].results)) != (runs[-1].workload, len(runs[-1].results)):
        notes.append("The two runs did not send the same requests.")
    parts = [_table(list(_figures(runs))), _table(list(_lengths(runs, labels))), "\n".join(notes)]
    return "\n\n".join(filter(None, parts))


def _figures(runs: list[Run]) -> Iterator[list[str]]:
    yield ["", "Gate", *(cell for run in runs for cell in (run.path.stem, "")), "Ratio" if len(runs) > 1 else ""]
    for name, (title, style) in _FIGURES.items():
        row, values = [title, ""], [run.summary[name] for run in runs]
        if name in GATES:
            holds, limit = GATES[name]
            row[1] = f"{'>=' if holds is operator.ge else '<='} {limit:{'.0%' if '%' in style else ','}}"
        for run, value in zip(runs, values):
            row += [_number(value, style), {True: "pass", False: "FAIL", None: ""}[run.summary["gates"].get(name)]]
        yield [*row, f"{values[1] / values[0]:.2f}x" if len(runs) > 1 and values[0] and None not in values else ""]


def _lengths(runs: list[Run], labels: list[str]) -> Iterator[list[str]]:
    yield ["Tokens, by the server's usage", *runs[0].summary["lengths"]["prompt"]]
    for label, run in zip(labels, runs):
        for kind, figures in run.summary["lengths"].items():
            yield [label + kind, *(_number(value, ",.0f") for value in figures.values())]


def _notes(run: Run) -> Iterator[str]:
    failed = [each for each in run.results if each.error]
    for error, count in collections.Counter(each.error for each in failed).most_common(3):
        yield f"{count} failed, first request {next(each.number for each in failed if each.error == error)}: {error}"
    if silent := sum(each.ttft is None and not each.error for each in run.results):
        yield f"{silent} replies had no text, so their whole time counts as TTFT."
    tokens = run.summary["tokens"]
    if tokens["cached"] - tokens["reused"] > _WARM * (tokens["cached"] + tokens["uncached"]):
        yield "More was cached than this run made reusable, which raises the score: the server had seen these prompts."
    if tokens["reusable"] and not tokens["cached"]:
        yield "The server reported no cached tokens in usage.prompt_tokens_details."


def _number(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def _table(rows: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows))
    return "\n".join("  ".join([title.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for title, *cells in rows)
