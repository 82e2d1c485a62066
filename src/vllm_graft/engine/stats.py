"""Collects what vLLM's loggers and /metrics report."""

import time
from collections import Counter, defaultdict
from typing import Any

from vllm.engine.metrics_types import Stats

from vllm_graft.engine.pool import Pool
from vllm_graft.engine.request import Choice, Request
from vllm_graft.engine.scheduler import Scheduler

_COUNTS = ["num_prompt_tokens_iter", "num_generation_tokens_iter"]
_LISTS = [
    "time_to_first_tokens_iter",
    "time_per_output_tokens_iter",
    "time_e2e_requests",
    "num_prompt_tokens_requests",
    "num_generation_tokens_requests",
    "n_requests",
    "finished_reason_requests",
]


class Tally:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._counts: Counter[str] = Counter()
        self._lists: dict[str, list[Any]] = defaultdict(list)
        self._preemptions = self._prompt_tokens = self._cached_tokens = self._drafted = self._accepted = 0

    def token(self, choice: Choice, now: float) -> None:
        metrics, sequence = choice.request.metrics, choice.sequence
        self._counts["num_generation_tokens_iter"] += 1
        if metrics.first_token_time is None:
            metrics.first_token_time = now
            self._lists["time_to_first_tokens_iter"].append(now - metrics.arrival_time)
            self._counts["num_prompt_tokens_iter"] += sequence.prompt_length
            self._prompt_tokens += sequence.prompt_length
            self._cached_tokens += sequence.cached or 0
        elif now > metrics.last_token_time:
            self._lists["time_per_output_tokens_iter"].append(now - metrics.last_token_time)
        metrics.last_token_time = now

    def finish(self, request: Request, now: float) -> None:
        self._lists["time_e2e_requests"].append(now - request.metrics.arrival_time)
        self._lists["num_prompt_tokens_requests"].append(len(request.prompt_tokens))
        self._lists["num_generation_tokens_requests"] += [len(choice.pieces) for choice in request.choices]
        self._lists["n_requests"].append(len(request.choices))
        self._lists["finished_reason_requests"] += [choice.finish_reason for choice in request.choices]

    def log_drafts(self, prometheus: Any) -> None:
        """Straight to the counters: vLLM's own way to them passes on one step in five seconds."""
        metrics, drafted, accepted = prometheus.metrics, self.scheduler.drafted, self.scheduler.accepted
        if drafted > self._drafted:
            prometheus._log_counter(metrics.counter_spec_decode_num_draft_tokens, drafted - self._drafted)
            prometheus._log_counter(metrics.counter_spec_decode_num_accepted_tokens, accepted - self._accepted)
            prometheus._log_gauge(metrics.gauge_spec_decode_draft_acceptance_rate, accepted / drafted)
            self._drafted, self._accepted = drafted, accepted

    def drain(self) -> Stats:
        """What has happened since the last call."""
        scheduler, counts, lists = self.scheduler, self._counts, self._lists
        self._counts, self._lists = Counter(), defaultdict(list)
        preemptions, self._preemptions = scheduler.preemptions - self._preemptions, scheduler.preemptions
        return Stats(
            now=time.time(),
            num_running_sys=len(scheduler.running),
            num_waiting_sys=len(scheduler.waiting),
            num_swapped_sys=0,
            gpu_cache_usage_sys=max(_held_share(scheduler.cache.kv.device), _held_share(scheduler.cache.states.device)),
            cpu_cache_usage_sys=len(scheduler.cache.kv.host.index) / max(1, scheduler.cache.kv.host.size),
            gpu_prefix_cache_hit_rate=self._cached_tokens / max(1, self._prompt_tokens),
            cpu_prefix_cache_hit_rate=-1.0,  # vLLM's mark for a figure that is not kept
            num_preemption_iter=preemptions,
            **{name: counts[name] for name in _COUNTS},
            **{name: lists[name] for name in _LISTS},
        )


def _held_share(pool: Pool) -> float:
    return (pool.size - pool.available) / max(1, pool.size)
