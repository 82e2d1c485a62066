"""Draws the README's plot from `results/serving-whole.json`."""

import json
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
PANELS = {
    "decode at 4,096, tok/s": "One stream, no drafts",
    "16 streams at 4,096, tok/s": "16 streams",
    "prefill 8,192, tok/s": "Prefill of 8,192 tokens",
}


def main():
    results = json.loads((ROOT / "benchmarks/results/serving-whole.json").read_text())
    figure = Figure(figsize=(9, 2.1), layout="constrained")
    figure.suptitle("Qwen3.6-35B-A3B's shape on one H100, in tokens a second", fontsize=11)
    for axes, (name, title) in zip(figure.subplots(1, len(PANELS), sharey=True), PANELS.items()):
        speeds = [results[name] / results["floors"][name]["share"], results[name], results["Transformers"][name]]
        names, colours = ["The card's limit", "vllm-graft, over HTTP", "Transformers"], ["0.85", "tab:blue", "0.5"]
        labels = [f"about {float(f'{speeds[0]:.2g}'):,.0f}", *(f"{speed:,.0f}" for speed in speeds[1:])]
        axes.bar_label(axes.barh(names, speeds, color=colours), labels, padding=3)
        axes.set_title(title, fontsize=10, loc="left")
        axes.set(xticks=[], xlim=(0, 1.7 * speeds[0]))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(ROOT / "docs/speed.png", dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    main()
