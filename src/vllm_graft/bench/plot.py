"""One run, or two over each other, as a picture."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, PercentFormatter

from vllm_graft.bench.run import Run
from vllm_graft.bench.score import GATES

_GATE_LINE: dict[str, Any] = {"color": "0.3", "linestyle": ":", "linewidth": 1.2}


def plot(runs: list[Run], path: Path) -> None:
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    (ttft, speed), (cache, score) = figure.subplots(2, 2)
    for number, run in enumerate(runs):
        served, colour, name = [each for each in run.results if not each.error], f"C{number}", run.path.stem
        prompts, cached, reusable, outputs, waits, seconds = (
            np.array([getattr(each, field) for each in served])
            for field in ("prompt_tokens", "cached_tokens", "reusable_tokens", "output_tokens", "wait", "seconds")
        )
        dots = {"s": 12, "alpha": 0.6, "color": colour, "linewidths": 0, "label": name}
        ttft.scatter(np.maximum(prompts - cached, 1), waits, **dots)
        speed.scatter(prompts, outputs / seconds, **dots)
        for tokens, style, kind in ((cached, "-", "cached"), (reusable, "--", "reusable")):
            shares = tokens.cumsum() / np.maximum(prompts.cumsum(), 1)
            cache.plot([each.number for each in served], shares, style, color=colour, label=f"{name}: {kind}")
        points, width = run.summary["points"], 0.8 / len(runs)
        places = np.arange(len(points)) + (number - (len(runs) - 1) / 2) * width
        bars = score.bar(places, list(points.values()), width, color=colour)
        bars.set_label(f"{name}: {run.summary['score']:,.0f}")
        score.bar_label(bars, [f"{value:,.0f}" for value in points.values()])

    ttft.axhline(GATES["ttft_p90"][1], label="gate for P90", **_GATE_LINE)
    ttft.set(title="Time to first token", xlabel="Uncached prompt tokens", ylabel="Seconds", xscale="log", yscale="log")
    speed.axhline(GATES["speed_p10"][1], label="gate for P10", **_GATE_LINE)
    speed.set(title="Speed of a request, TTFT included", xlabel="Prompt tokens", ylabel="Output tok/s", xscale="log")
    speed.set_ylim(bottom=0)
    for axis in (ttft.xaxis, speed.xaxis, ttft.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 3)))
        axis.set_major_formatter("{x:g}" if axis is ttft.yaxis else EngFormatter(sep=""))
        axis.set_minor_formatter(NullFormatter())
    cache.axhline(GATES["cached_share"][1], label="gate", **_GATE_LINE)
    cache.set(title="Prefix cache", xlabel="Request", ylabel="Share of the prompt tokens so far", ylim=(0, 1))
    cache.yaxis.set_major_formatter(PercentFormatter(1))
    score.set_xticks(range(len(points)), [f"{kind} tokens" for kind in points])
    score.set(title="Where the score comes from", ylabel="Points", ymargin=0.25)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(fontsize="small")
    figure.savefig(path, dpi=110)
