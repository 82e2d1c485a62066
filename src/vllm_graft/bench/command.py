"""Chooses the requests, replays them and reports."""

import argparse
import contextlib
import hashlib
import importlib.util
import math
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from tqdm import tqdm

from vllm_graft.bench import calibration, recorded
from vllm_graft.bench.client import Body, Client, Measurement
from vllm_graft.bench.flags import GENERATED
from vllm_graft.bench.plan import plan
from vllm_graft.bench.report import report
from vllm_graft.bench.reuse import IdealCache
from vllm_graft.bench.run import Run
from vllm_graft.bench.workload import Writer
from vllm_graft.errors import GraftError

_INTERRUPTED = 130
_BUDGETS = ("max_tokens", "max_completion_tokens")


def bench(args: argparse.Namespace) -> int:
    """Fails if a request did. A gate that is missed is a result, not a failure."""
    if not 1 <= len(args.compare) + bool(args.url) <= 2:
        raise GraftError("pass --url URL, with at most one earlier run to --compare; or --compare A.json B.json")
    if args.requests and (changed := [name for name, default in GENERATED.items() if getattr(args, name) != default]):
        raise GraftError(f"--{changed[0]} shapes generated requests; with --requests, use --range and --max-output")
    runs = [Run.load(path) for path in args.compare]
    out = args.out or Path(time.strftime("bench-%Y%m%d-%H%M%S.json"))
    if out.is_dir() or not os.access(out.parent, os.W_OK):
        raise GraftError(f"cannot write {out}; pass --out a file in a folder that exists and is writable")
    if args.url and out.suffix == ".png":
        raise GraftError(f"--out names the JSON file, which the plot would overwrite; try {out.with_suffix('.json')}")
    status = 0
    if args.url:
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `timeout` keeps the results too
        try:
            run, status = _measure(args, out)
        except KeyboardInterrupt:
            _say("Stopped before any request was measured.")
            return _INTERRUPTED
        finally:
            signal.signal(signal.SIGTERM, before)
        run.save()
        _say(f"Wrote {out}")
        runs.append(run)
    print(f"\n{report(runs)}\n", flush=True)
    _plot(runs, out.with_suffix(".png"))
    return status


def _measure(args: argparse.Namespace, out: Path) -> tuple[Run, int]:
    lines = recorded.read(args.requests) if args.requests else []
    count = len(lines) or args.count
    if not (numbers := range(count)[args.range]):
        raise GraftError(f"--range selects none of the {count} requests, which are counted from 0")
    client = Client(args.url, args.api_key or os.environ.get("VLLM_API_KEY"), args.model, args.extra, args.timeout)
    _say(f"Sending {len(numbers)} of {count} requests to {client.model} at {client.url}")
    request, workload = _recorded(client, lines) if lines else _generated(client, args, numbers)
    workload |= {"first": numbers[0], "max_output": args.max_output, "extra": args.extra}

    results = _replay(client, lambda number: _capped(request(number), args.max_output), numbers)
    if not results:
        raise KeyboardInterrupt
    run = Run(out, {"url": client.url, "model": client.model}, workload, results)
    if left := numbers[len(results) :]:
        _say(f"Stopped; --range {left.start}:{left.stop} sends the rest.")
    return run, _INTERRUPTED if left else int(any(each.error for each in results))


def _recorded(client: Client, lines: list[str]) -> tuple[Callable[[int], Body], Body]:
    calibration.check(client)
    digest = hashlib.sha256()
    for line in lines:
        digest.update(line.encode())
    return lambda number: recorded.parse(lines[number]), {"sha256": digest.hexdigest()}


def _generated(client: Client, args: argparse.Namespace, numbers: range) -> tuple[Callable[[int], Body], Body]:
    turns, writer = plan(args.count, args.seed), Writer(args.seed, args.scale)
    lengths = [conversation.prompts[turn] for conversation, turn in map(turns.__getitem__, numbers)]
    if (context := client.context) and (over := sum(length * args.scale >= context for length in lengths)):
        fitting = math.floor(950 * context / max(lengths)) / 1000  # leaves a twentieth for the output
        _say(f"{over} prompts exceed the server's context of {context:,} and will fail; --scale {fitting} fits.")
    costs, holding, notes = calibration.calibrate(client, writer)
    for note in notes:
        _say(note)
    workload = {name: getattr(args, name) for name in GENERATED} | {"notes": notes}
    return lambda number: writer.request(*turns[number], costs) | holding, workload


def _capped(body: Body, most: int | None) -> Body:
    if most is None:
        return body
    given = {name: body[name] for name in (*_BUDGETS, "min_tokens") if body.get(name) is not None}
    limits = {name: value if value in range(most) else most for name, value in given.items()}
    return body | limits | ({} if limits.keys() & _BUDGETS else {"max_tokens": most})


def _replay(client: Client, request: Callable[[int], Body], numbers: range) -> list[Measurement]:
    """Ctrl-C ends it early."""
    results: list[Measurement] = []
    ideal, failed = IdealCache(), 0
    progress = tqdm(numbers, unit="request", smoothing=0, mininterval=0.1 if sys.stderr.isatty() else 30)
    with progress, contextlib.suppress(KeyboardInterrupt):
        for number in progress:
            result = client.send(body := request(number))
            result.number = number
            if result.error:
                failed += 1
                progress.set_postfix_str(f"{failed} failed, last: {result.error[:40]}", refresh=False)
            else:
                result.reusable_tokens = ideal.serve(body, result.prompt_tokens)
            results.append(result)
    return results


def _plot(runs: list[Run], path: Path) -> None:
    if not importlib.util.find_spec("matplotlib"):
        _say(
            "For a plot: pip install matplotlib, then vllm-graft bench --compare " + " ".join(str(r.path) for r in runs)
        )
    elif any(not each.error for run in runs for each in run.results):
        from vllm_graft.bench.plot import plot

        plot(runs, path)
        _say(f"Wrote {path}")


def _say(text: str) -> None:
    print(text, file=sys.stderr)
